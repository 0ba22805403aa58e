// Has a warpgroup load tile after tile of one head's K or V, from any layout. Its cold paths are short
// and keep nothing in registers, because the waves that load also compute.
#pragma once

#include "hip/attention/token_rows.h"
#include "hip/tile/tile_loader.h"
#include "hopper/common/gather_tile.h"
#include "hopper/common/line_copy.h"

namespace hipattn::kernels {

// `Queries` is the workgroup's QueryTile.
template <class Tile, class Queries>
class KeyStream {
  static constexpr int kWaveLines = Tile::kRows / kGroupWaves;
  using Words = WordCopy<Tile, kWaveLines>;

 public:
  HIPATTN_DEVICE KeyStream(const AttentionArgs& args, const Queries& queries, bool is_values)
      : args_(args), queries_(queries), is_values_(is_values) {}

  // Whether tiles are [columns, keys], as memory is. Only a square tile can hold either.
  static HIPATTN_DEVICE bool transposes(const AttentionArgs& args, const HeadsView& view) {
    return Tile::kColumns == Tile::kRows && view.column_stride != 1 && view.position_stride == 1 &&
           !is_paged(args);
  }

  // What the usual tile needs: one that is whole, and comes in chunks.
  struct FastPath {
    ChunkShare<Tile> share;
    uint32_t key_bytes;
    int last_start;
  };

  HIPATTN_DEVICE FastPath fast_path() const {
    const Lines all = lines_from(0);
    const bool applies = has_lines() && ChunkShare<Tile>::takes(all);
    return {ChunkShare<Tile>(all), 2 * static_cast<uint32_t>(view().position_stride),
            applies ? queries_.sequence().keys.length - Tile::kRows : -1};
  }

  static HIPATTN_DEVICE void begin_fast(const FastPath& fast_path, const Tile& tile, int first,
                                        ThroughL1 hint) {
    fast_path.share.begin(tile, uint64_t{fast_path.key_bytes} * static_cast<uint32_t>(first), hint);
  }

  HIPATTN_DEVICE void begin(const Tile& tile, int first, ThroughL1 hint) const {
    if (has_lines()) {
      const Lines lines = lines_from(first);
      if (ChunkShare<Tile>::takes(lines)) return ChunkShare<Tile>(lines).begin(tile, 0, hint);
      return Words::begin(tile, lines, first_wave_line());
    }
    const auto source = TokenRows<Tile::kType, true>(args_.batch, view(), queries_.sequence().keys,
                                                     recomputed(queries_.key_head()), 0, size())
                            .source(first);
    if (source.has_whole_chunks(Tile::kColumns)) {
      TileLoader<Tile, kGroupThreads, ThroughL1>(hint).begin_chunks(tile, source);
    } else {
      gather_tile<kGroupThreads, 1>(tile, source);
    }
  }

  // After the copies have landed. A tile that took the fast path does not need it.
  HIPATTN_DEVICE void finish(const Tile& tile, int first) const {
    const Lines lines = lines_from(first);
    if (has_lines() && Words::leaves_ends(lines))
      Words::finish(tile, lines, first_wave_line(), Words::read_ends(lines, first_wave_line()));
  }

 private:
  static HIPATTN_DEVICE int first_wave_line() {
    return static_cast<int>(static_cast<unsigned>(recomputed(thread_index())) / kWaveSize % kGroupWaves) *
           kWaveLines;
  }
  static HIPATTN_DEVICE bool is_paged(const AttentionArgs& args) {
    return args.batch.block_table.data != nullptr;
  }
  HIPATTN_DEVICE const HeadsView& view() const { return is_values_ ? args_.v : args_.k; }
  HIPATTN_DEVICE int size() const { return is_values_ ? args_.value_size : args_.head_size; }

  HIPATTN_DEVICE bool has_lines() const {
    return transposes(args_, view()) || (view().column_stride == 1 && !is_paged(args_));
  }

  HIPATTN_DEVICE Lines lines_from(int first) const {
    const Tokens& keys = queries_.sequence().keys;
    const auto* data = static_cast<const uint16_t*>(view().data) +
                       view().offset(keys.batch, keys.first + first, queries_.key_head());
    if (transposes(args_, view())) return {data, view().column_stride, size(), keys.length - first};
    return {data, view().position_stride, keys.length - first, size()};
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  bool is_values_;
};

}  // namespace hipattn::kernels

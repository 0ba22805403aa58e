// What the masks and the window do to each tile that a workgroup streams.
//
// Each lane looks up four tiles, in the mask's map and the block mask, and keeps their flags in one VGPR. So
// a step's flags cost one instruction, where working them out would take as long as its products. The
// workgroup takes the runs of tiles that show it any key, and never loads the rest.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/attention/tile_flags.h"
#include "hip/attention/tile_range.h"

namespace hipattn::kernels {

// Whether the tile from `first_key` has keys from before the window of every query.
HIPATTN_DEVICE bool precedes_all_windows(const AttentionArgs& args, const Sequence& sequence, int first_key) {
  return args.counts_keys_from_start() && args.window_left < sequence.diagonal - first_key;
}

// Of a step's tile, and of the next one if it may need the mask.
struct StepFlags {
  TileFlags own, next;
};

// TileMap::for_each_tile for a kernel that has no other forms.
template <bool HasInteriorLoop = true, int Size, class Step>
HIPATTN_DEVICE void for_each_plain_or_edge(const TileRange<Size>& run, const Step& step) {
  run.template for_each_tile<HasInteriorLoop>([&](auto interior, int first, bool is_last) HIPATTN_LAMBDA {
    step(Choose<decltype(interior)::kValue, PlainStep, EdgeStep>{}, first, is_last);
  });
}

// Takes the place of a TileMap in a kernel without masks.
template <int Size>
struct NoTileMap {
  template <class Owned, class Visit>
  HIPATTN_DEVICE void for_each_run(const AttentionArgs& /*args*/, const Owned& /*owned*/, Range /*wave_rows*/,
                                   int /*head*/, const TileRange<Size>& range, const Visit& visit) {
    visit(range);
  }
  static HIPATTN_DEVICE TileFlags at(int /*first*/) { return {}; }
  template <class Form>
  static HIPATTN_DEVICE StepFlags of_step(int /*first*/, bool /*is_last*/) {
    return {};
  }
};

// Unless it `AlwaysLooks`, a call without masks has plain flags, whatever its window is.
template <int Size, bool AlwaysLooks = false>
class TileMap {
  static constexpr unsigned kTilesInLane = 4;
  static constexpr unsigned kSpan = kTilesInLane * kWaveSize;

 public:
  // Calls `visit(TileRange)` with each run of the tiles of `range`, which is not empty, in order. `owned` is
  // a QueryTile, or a KeyTile past which the queries of `head` stream. One map must take all the heads
  // of a group, in order. The whole wavefront must call it.
  template <class Owned, class Visit>
  HIPATTN_DEVICE void for_each_run(const AttentionArgs& args, const Owned& owned, Range wave_rows, int head,
                                   const TileRange<Size>& range, const Visit& visit) {
    const Range tiles = range.tiles();
    rules_ = args.rules;
    int tile = tiles.begin;
    HIPATTN_NO_UNROLL
    do {
      int first = tile, end = tiles.end;
      if (AlwaysLooks || HIPATTN_RARELY(reread(args).has_masks())) {
        end = min_of<int>(end, (tile / kSpan + 1) * kSpan);
        if ((tile == tiles.begin || tile % kSpan == 0) && !knows(reread(args), owned, head, tiles))
          look_up(reread(args), owned, wave_rows, head, {tile, end});
        first = find(tile, end, [](TileFlags flags) HIPATTN_LAMBDA { return flags.has(kShows); });
        span_end_ = end;
        end = find(first, end, [](TileFlags flags) HIPATTN_LAMBDA { return !flags.has(kShows); });
      }
      if (first < end) visit(range.part({first, end}));
      tile = end;
    } while (tile < tiles.end);
  }

  // The rest are for the run being visited.
  HIPATTN_DEVICE TileFlags at(int first) const {
    const unsigned tile = static_cast<unsigned>(first) / Size;
    return {(broadcast(flags_, tile % kWaveSize) >> shift_of(tile) & kTileByte) | rules_};
  }

  // The first position of the run after it, or `otherwise` if that has not been looked up.
  HIPATTN_DEVICE int next_run(const TileRange<Size>& run, int otherwise) const {
    const int tile =
        find(run.tiles().end, span_end_, [](TileFlags flags) HIPATTN_LAMBDA { return flags.has(kShows); });
    return tile < span_end_ ? tile * Size : otherwise;
  }

  // Begins a stretch of tiles with the same flags, and gives the tile after it, which is at most `end`.
  HIPATTN_DEVICE int begin_stretch(int tile, int end) {
    stretch_ = at(tile * Size);
    return find(tile, end, [&](TileFlags flags) HIPATTN_LAMBDA {
      return ((flags.bits ^ stretch_.bits) & kTileByte) != 0;
    });
  }
  HIPATTN_DEVICE TileFlags stretch() const { return stretch_; }

  template <class Form>
  HIPATTN_DEVICE StepFlags of_step(int first, bool is_last) const {
    if constexpr (Form::kValue) return {Form::known(stretch_), Form::known(stretch_).unless(is_last)};
    return {at(first), at(first + Size).unless(is_last)};
  }

  // Calls `step(StepForm, first position, is last)` in order. An interior step loads the `Ahead` tiles after
  // its own as far as the run has them, and all lie in the first `whole` positions. Ahead of tiles that don't
  // prefetch the mask, it calls `fetch(first position, flags)` for the tile after them.
  template <int Ahead = 1, class Step, class Fetch>
  HIPATTN_DEVICE void for_each_tile(const TileRange<Size>& run, int whole, const Step& step,
                                    const Fetch& fetch) {
    const Range tiles = run.tiles();
    const int interior_end = run.end() <= whole ? tiles.end : whole / Size - Ahead;
    int tile = tiles.begin;
    HIPATTN_NO_UNROLL
    do {
      const int first = tile;
      if (tile < interior_end) {
        const int end = begin_stretch(tile, interior_end);
        with_interior_form(stretch_, [&](auto form) HIPATTN_LAMBDA {
          if (!form.known(stretch_).has(kReadsMask))
            fetch(end * Size, at(end * Size).unless(end == tiles.end));
          await_all_loads();
          HIPATTN_NO_UNROLL
          do {
            step(form, tile * Size, tile + 1 == tiles.end);
          } while (++tile < end);
          // That may have prefetched a mask which the next tile doesn't read, and a later copy must land
          // last.
          if (form.known(stretch_).has(kReadsMask) && !at(tile * Size).has(kReadsMask)) wait_for_copies();
        });
      }
      if (tile > first) continue;
      step(EdgeStep{}, tile * Size, tile + 1 == tiles.end);
      ++tile;
    } while (tile < tiles.end);
  }

 private:
  static HIPATTN_DEVICE unsigned shift_of(unsigned tile) { return tile % kSpan / kWaveSize * 8; }

  // Whether the flags of the group's last head serve this one too.
  template <class Owned>
  static HIPATTN_DEVICE bool knows(const AttentionArgs& args, const Owned& owned, int head, Range tiles) {
    return Owned::kOwnsKeys && head > owned.key_head() * args.group.value &&
           tiles.begin / kSpan == (tiles.end - 1) / kSpan &&
           (args.mask_map.head_stride | args.block_mask.head_stride) == 0;
  }

  // The first tile from `tile` whose flags are wanted, or else `end`.
  template <class IsWanted>
  HIPATTN_DEVICE int find(unsigned tile, unsigned end, const IsWanted& is_wanted) const {
    HIPATTN_NO_UNROLL
    for (; tile < end; tile += kWaveSize - tile % kWaveSize) {
      const uint64_t lanes =
          lanes_where(is_wanted(TileFlags{whole_word(flags_ >> shift_of(tile))})) >> tile % kWaveSize;
      if (lanes != 0) return static_cast<int>(min_of(end, tile + lowest_lane(lanes)));
    }
    return static_cast<int>(end);
  }

  template <class Owned>
  HIPATTN_DEVICE void look_up(const AttentionArgs& args, const Owned& owned, Range wave_rows, int head,
                              Range tiles) {
    flags_ = 0;
    HIPATTN_NO_UNROLL
    for (int first = tiles.begin & -kWaveSize; first < tiles.end; first += kWaveSize) {
      const int tile = clamp_to(first + recomputed(lane_index()), tiles.begin, tiles.end - 1);
      flags_ |= flags_of(args, owned, wave_rows, head, tile * Size) << shift_of(first);
    }
  }

  template <class Owned>
  static HIPATTN_DEVICE uint32_t flags_of(const AttentionArgs& args, const Owned& owned, Range wave_rows,
                                          int head, int first) {
    const Sequence& sequence = owned.sequence();
    const int length = Owned::kOwnsKeys ? sequence.queries.length : sequence.keys.length;
    const Region region{Owned::kOwnsKeys,           sequence.index,
                        owned.heads(head),          owned.positions({0, Owned::kRows}),
                        owned.positions(wave_rows), {first, min_of(first + Size, length)}};
    Contents mask{kShowsKeys, kShowsKeys}, blocks = mask;
    if (args.mask_map.data != nullptr) {
      mask = region.contents(args.mask_map, [](uint32_t byte) HIPATTN_LAMBDA { return byte; });
    } else if (args.mask.data != nullptr) {
      mask = {kAnyContents, kAnyContents};
    }
    if (args.block_mask.data != nullptr) {
      blocks = region.contents(args.block_mask, [](uint32_t is_shown) HIPATTN_LAMBDA {
        return uint32_t{is_shown != 0 ? kShowsKeys : kHidesKeys};
      });
    }

    const auto flag_if = [](bool holds, uint32_t flag) HIPATTN_LAMBDA { return holds ? flag : 0; };
    uint32_t flags =
        (mask.workgroup & blocks.workgroup & kShowsKeys) | ((mask.workgroup | blocks.workgroup) & kHidesKeys);
    if constexpr (!Owned::kOwnsKeys) {
      // A mask may hide from the other rows what the window hides from these.
      flags |= flag_if(reread(args).has_masks()
                           ? !owned.visible_to_any(0, Owned::kRows).covers(first, region.streamed.size())
                           : precedes_all_windows(args, sequence, first),
                       kHides);
    }
    bool shows_wave = (mask.wave & blocks.wave & kShowsKeys) != 0;
    if constexpr (AlwaysLooks) {
      shows_wave &= owned.visible_to_any(wave_rows.begin, wave_rows.size()).meets(first, Size);
      flags |=
          flag_if(!owned.visible_to_all(wave_rows.begin, wave_rows.size()).covers(first, Size), kCutsWindow);
    }
    const int capacity = Owned::kOwnsKeys ? args.batch.query_capacity : args.batch.key_capacity;
    const bool gathers = !args.mask_has_pieces || first + Size > capacity;
    return flags | flag_if(shows_wave,
                           kShowsWave | flag_if((blocks.wave & kHidesKeys) != 0, kCutsBlocks) |
                               flag_if((mask.wave & (kHidesKeys | kBiasesKeys)) != 0,
                                       kReadsMask | flag_if(args.mask.dtype == DType::boolean, kReadsBools) |
                                           flag_if(gathers, kGathersMask)));
  }

  // BlockContents.
  struct Contents {
    uint32_t workgroup, wave;
  };

  // The positions of a tile's scores.
  struct Region {
    bool owns_keys;
    int batch;
    Range heads, owned, of_wave, streamed;

    template <class Decode>
    HIPATTN_DEVICE Contents contents(const BlockView& view, const Decode& decode) const {
      const auto blocks_of = [](const Divisor& size, Range positions) HIPATTN_LAMBDA {
        if (positions.size() == 0) return Range{0, 0};
        return Range{size.quotient(positions.begin), size.quotient(positions.end - 1) + 1};
      };
      const Divisor& owned_size = owns_keys ? view.keys : view.rows;
      const Range all = blocks_of(owned_size, owned), own = blocks_of(owned_size, of_wave);
      const Range others = blocks_of(owns_keys ? view.rows : view.keys, streamed);
      Contents found{0, 0};
      HIPATTN_NO_UNROLL
      for (int head = view.head_stride == 0 ? heads.end - 1 : heads.begin; head < heads.end; ++head) {
        HIPATTN_NO_UNROLL
        for (int block = all.begin; block < all.end; ++block) {
          uint32_t contents = 0;
          HIPATTN_NO_UNROLL
          for (int other = others.begin; other < others.end; ++other)
            contents |= decode(
                whole_word(view.at(batch, head, owns_keys ? other : block, owns_keys ? block : other)));
          found.workgroup |= contents;
          if (own.contains(block)) found.wave |= contents;
        }
      }
      return found;
    }
  };

  uint32_t flags_ = 0x01010101U * kPlainTile;
  uint32_t rules_ = 0;
  int span_end_ = 0;
  TileFlags stretch_;
};

}  // namespace hipattn::kernels

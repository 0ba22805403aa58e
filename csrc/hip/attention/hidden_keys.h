// Keeps NaN and infinity at hidden keys out of the products that sum over keys, where a weight of 0 would not
// cancel them. Threads look through the tile in LDS, and only one that finds such a value reads the mask.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/query_tile.h"
#include "hip/attention/tile_map.h"

namespace hipattn::kernels {

// Whether the tile from `first_key` may hold a key that none of `queries` sees, and that was read all the
// same. For the flags of a TileMap that does not always look.
template <int Rows>
HIPATTN_DEVICE bool may_hold_hidden_keys(const AttentionArgs& args, const QueryTile<Rows>& queries,
                                         int first_key, TileFlags flags) {
  return flags.has(kHides) || precedes_all_windows(args, queries.sequence(), first_key);
}

template <int Rows>
HIPATTN_DEVICE bool is_seen_by_any(const AttentionArgs& args, const QueryTile<Rows>& queries, int key) {
  if (!queries.visible_to_any(0, Rows).contains(key)) return false;
  if (!args.has_masks()) return true;
  const HeadsView& mask = args.mask;
  const BlockView& blocks = args.block_mask;
  const bool rows_are_alike =
      (mask.position_stride | mask.head_stride | blocks.row_stride | blocks.head_stride) == 0;
  const int rows = rows_are_alike ? 1 : min_of(Rows, queries.real_rows());
  HIPATTN_NO_UNROLL
  for (int row = 0; row < rows; ++row) {
    if (!rows_are_alike && !queries.visible_to_any(row, 1).contains(key)) continue;
    const QueryRow query = queries.at(row);
    if (blocks.data != nullptr &&
        whole_word(blocks.holding(queries.sequence().index, query.head, query.position, key)) == 0)
      continue;
    if (mask.data == nullptr) return true;
    const int64_t index =
        mask.offset(queries.sequence().index, query.position, query.head) + key * mask.column_stride;
    if (mask.dtype == DType::boolean ? whole_word(static_cast<const uint8_t*>(mask.data)[index]) != 0
                                     : unpaired(load_float(mask.data, mask.dtype, index)) != -kInfinity) {
      return true;
    }
  }
  return false;
}

// Adding 1 to an exponent of all ones carries into the sign.
template <DType Type>
HIPATTN_DEVICE bool holds_non_finite(const Chunk<Type>& chunk) {
  constexpr uint32_t kExponents = Type == DType::f32   ? 0x7f800000
                                  : Type == DType::f16 ? 0x7c007c00
                                                       : 0x7f807f80;
  constexpr uint32_t kOnes = kExponents & ~(kExponents << 1);
  uint32_t carries = 0;
  HIPATTN_UNROLL
  for (const uint32_t word : chunk.word) carries |= (word & kExponents) + kOnes;
  return (carries & (kExponents + kOnes)) != 0;
}

// Changes only the copy of the tile that `columns_from` reads. Needs a barrier before it, and ends with one.
template <int Threads, class Tile, int Rows>
HIPATTN_DEVICE void clear_hidden_keys(const AttentionArgs& args, const QueryTile<Rows>& queries,
                                      const Tile& tile, int first_key) {
  constexpr int kLength = kChunkLength<Tile::kType>;
  // A thread takes some of the chunks of one group of keys.
  constexpr int kGroupKeys = Tile::kTransposed ? kLength : 1;
  constexpr int kChunkColumns = kLength / kGroupKeys;
  constexpr int kGroups = Tile::kRows / kGroupKeys;
  static_assert(Threads % kGroups == 0);
  constexpr int kStep = Threads / kGroups * kChunkColumns;
  const auto thread = static_cast<unsigned>(recomputed(thread_index()));
  const int row = static_cast<int>(thread % kGroups) * kGroupKeys;
  const int first_column = static_cast<int>(thread / kGroups) * kChunkColumns;
  const auto at = [&](int key, int column) HIPATTN_LAMBDA {
    return Tile::kTransposed ? tile.transposed(key, column) : tile.row_major(key, column);
  };

  bool found = false;
  HIPATTN_UNROLL
  for (int skipped = 0; skipped < Tile::kColumns; skipped += kStep) {
    if (Tile::kColumns % kStep == 0 || first_column + skipped < Tile::kColumns)
      found |= holds_non_finite<Tile::kType>(Chunk<Tile::kType>::load(at(row, first_column + skipped)));
    if (skipped / kStep % 2 == 1) end_batch_of_loads();
  }
  if (HIPATTN_RARELY(found)) {
    HIPATTN_NO_UNROLL
    for (int key = row; key < row + kGroupKeys; ++key) {
      if (is_seen_by_any(args, queries, first_key + key)) continue;
      HIPATTN_NO_UNROLL
      for (int column = first_column; column < Tile::kColumns; column += kStep)
        Run<Tile::kType, kChunkColumns>{}.store(at(key, recomputed(column)));
    }
  }
  workgroup_sync();
}

// For a tile of any layout: sets to 0 each NaN and infinity among `count` elements for which
// `is_hidden(its index)`. `thread` counts up to `Threads`.
template <DType Type, int Threads, class IsHidden>
HIPATTN_DEVICE void clear_non_finite(Element<Type>* elements, int count, int thread,
                                     const IsHidden& is_hidden) {
  constexpr int kLength = kChunkLength<Type>;
  HIPATTN_NO_UNROLL
  for (int first = recomputed(thread) * kLength; first < count; first += Threads * kLength) {
    if (!HIPATTN_RARELY(holds_non_finite<Type>(Chunk<Type>::load(elements + first)))) continue;
    HIPATTN_NO_UNROLL
    for (int e = first; e < first + kLength; ++e) {
      if (!(magnitude(unpaired(to_float<Type>(elements[e]))) < kInfinity) && is_hidden(e)) elements[e] = 0;
    }
  }
}

}  // namespace hipattn::kernels

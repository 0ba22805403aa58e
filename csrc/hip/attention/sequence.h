// Finds a sequence's queries and keys in a dense, padded, packed or cached batch, and which of them see each
// other. Every number read from the device is clamped here, so none can lead outside a tensor.
#pragma once

#include "hip/attention/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

struct Range {
  int begin, end;

  HIPATTN_DEVICE int size() const { return end - begin; }
  // For `begin <= end`, in one comparison.
  HIPATTN_DEVICE bool contains(int index) const {
    return static_cast<unsigned>(index) - static_cast<unsigned>(begin) < static_cast<unsigned>(size());
  }
  // Whether it holds any, or all, of the `count` indices from `first`.
  HIPATTN_DEVICE bool meets(int first, int count) const {
    return max_of(begin, first) < min_of(end, first + count);
  }
  HIPATTN_DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
};

// The part of [begin, end) that lies in [0, count).
HIPATTN_DEVICE Range clip(int64_t begin, int64_t end, int count) {
  const int64_t first = clamp_to<int64_t>(begin, 0, count);
  return {static_cast<int>(first), static_cast<int>(clamp_to<int64_t>(end, first, count))};
}

// One side of a sequence: `span` positions from `first`, of which the first `length` are not padding.
struct Tokens {
  int batch, first, span, length;
};

struct Sequence {
  int index;
  Tokens queries, keys;
  int diagonal;  // query i stands at key i + diagonal
};

// Where packed sequence `index` starts. Sequences -1 and `count` hold what lies before and after all the
// others.
HIPATTN_DEVICE int packed_start(const TableView<int32_t>& offsets, int count, int capacity, int index) {
  if (index < 0) return 0;
  return index > count ? capacity : clamp_to(offsets.at(index), 0, capacity);
}

HIPATTN_DEVICE Tokens packed_tokens(const TableView<int32_t>& offsets, int count, int capacity, int index) {
  const int first = packed_start(offsets, count, capacity, index);
  const int span = max_of(0, packed_start(offsets, count, capacity, index + 1) - first);
  return {0, first, span, index >= 0 && index < count ? span : 0};
}

HIPATTN_DEVICE Sequence sequence_at(const AttentionArgs& args, int index) {
  const BatchArgs& batch = args.batch;
  Tokens queries{index, 0, batch.query_capacity, batch.query_capacity};
  Tokens keys{index, 0, batch.key_capacity, batch.key_capacity};
  if (batch.offsets_q.data != nullptr) {
    queries = packed_tokens(batch.offsets_q, batch.sequences, batch.query_capacity, index);
    keys = packed_tokens(batch.offsets_k, batch.sequences, batch.key_capacity, index);
    if (batch.block_table.data != nullptr && index >= 0 && index < batch.sequences) {
      const int64_t length = int64_t{batch.offsets_k.at(index + 1)} - batch.offsets_k.at(index);
      keys = {index, 0, batch.key_capacity, clip(0, length, batch.key_capacity).end};
    }
    index = clamp_to(index, 0, max_of(0, batch.sequences - 1));
  } else {
    if (batch.seqlens_q.data != nullptr)
      queries.length = clamp_to(batch.seqlens_q.at(index), 0, queries.span);
    if (batch.cache_index.data != nullptr) {
      keys.batch = clamp_to(batch.cache_index.at(index), 0, batch.key_batches - 1);
    }
    const int64_t end = batch.seqlens_k.data != nullptr
                            ? max_of<int64_t>(0, batch.seqlens_k.at(index)) + batch.appended_keys
                            : batch.key_capacity;
    const Range used =
        clip(batch.left_padding.data != nullptr ? batch.left_padding.at(index) : 0, end, batch.key_capacity);
    keys = {keys.batch, used.begin, batch.key_capacity - used.begin, used.size()};
  }
  return {index, queries, keys, args.top_left ? 0 : keys.length - queries.length};
}

struct TileOfSequence {
  int sequence, tile;
};

// Packed sequences need no longest length from the host. Each gets a tile more than its share of the rows, so
// that its first tile is a rising function of its start, which a block can search.
template <int TileRows>
HIPATTN_DEVICE TileOfSequence find_packed_tile(const TableView<int32_t>& offsets, int count, int capacity,
                                               int rows_per_position, int tile) {
  const auto first_tile = [&](int index) HIPATTN_LAMBDA {
    return packed_start(offsets, count, capacity, index) * rows_per_position / TileRows + index + 1;
  };
  int low = -1;
  for (int high = count; low < high;) {
    const int middle = high - (high - low) / 2;
    if (first_tile(middle) <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return {low, min_of(tile - first_tile(low), capacity * rows_per_position / TileRows + 1)};
}

// The keys that at least one of the queries from `first` to `last` sees. Swap the two for those that all see.
HIPATTN_DEVICE Range keys_seen_by(const AttentionArgs& args, const Sequence& sequence, int first, int last) {
  const int64_t diagonal = sequence.diagonal;
  return clip(diagonal + first - args.window_left, diagonal + last + args.window_right + 1,
              sequence.keys.length);
}

// The same from the keys' side.
HIPATTN_DEVICE Range queries_seeing(const AttentionArgs& args, const Sequence& sequence, int first,
                                    int last) {
  const int64_t diagonal = sequence.diagonal;
  return clip(first - diagonal - args.window_right, last - diagonal + args.window_left + 1,
              sequence.queries.length);
}

}  // namespace hipattn::kernels

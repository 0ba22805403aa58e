// Finds a sequence's queries and keys in a dense, padded, packed or cached batch, and which of them see each
// other. No number read from the device can lead outside a tensor, or to the keys of another sequence.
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

// What an fp8 cache's codes are multiplied by. It is NaN unless it is positive and finite.
HIPATTN_DEVICE float descale_of(const TableView<float>& descales, int sequence, int key_head) {
  const float descale = descales.data == nullptr ? 1 : descales.at(sequence, key_head);
  return descale > 0 && descale < kInfinity ? descale : kNaN;
}

HIPATTN_DEVICE bool has_bad_descale(const AttentionArgs& args, const Sequence& sequence, int key_head) {
  return !(descale_of(args.k_descale, sequence.index, key_head) +
               descale_of(args.v_descale, sequence.index, key_head) >
           0);
}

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

// The keys after the last one that a query sees count as padding, which is never read.
HIPATTN_DEVICE Sequence align_tokens(const AttentionArgs& args, int index, Tokens queries, Tokens keys,
                                     bool is_invalid) {
  if (is_invalid) keys.length = 0;
  if (!args.top_left) return {index, queries, keys, keys.length - queries.length, is_invalid};
  keys.length = min_of(keys.length - queries.length, args.window_right) + queries.length;
  return {index, queries, keys, 0, is_invalid};
}

// Of any batch but a packed one with pages, which work_list.h reads.
HIPATTN_DEVICE Sequence sequence_at(const AttentionArgs& args, int index) {
  const BatchArgs& batch = args.batch;
  Tokens queries{index, 0, batch.query_capacity, batch.query_capacity};
  Tokens keys{index, 0, batch.key_capacity, batch.key_capacity};
  bool is_invalid = false;
  if (batch.offsets_q.data != nullptr) {
    queries = packed_tokens(batch.offsets_q, batch.sequences, batch.query_capacity, index);
    keys = packed_tokens(batch.offsets_k, batch.sequences, batch.key_capacity, index);
    index = clamp_to(index, 0, max_of(0, batch.sequences - 1));
  } else {
    if (batch.seqlens_q.data != nullptr)
      queries.length = clamp_to(batch.seqlens_q.at(index), 0, queries.span);
    const int length = batch.seqlens_k.data != nullptr ? batch.seqlens_k.at(index) : batch.key_capacity;
    const int first = batch.left_padding.data != nullptr ? batch.left_padding.at(index) : 0;
    const int64_t end = int64_t{length} + batch.appended_keys;
    const Range used = clip(first, end, batch.key_capacity);
    is_invalid = batch.is_cache && (first < 0 || length < 0 || end > batch.key_capacity);
    if (batch.cache_index.data != nullptr) {
      const int row = batch.cache_index.at(index);
      keys.batch = clamp_to(row, 0, batch.key_batches - 1);
      is_invalid |= keys.batch != row && used.size() > 0;
    }
    keys = {keys.batch, used.begin, batch.key_capacity - used.begin, used.size()};
  }
  return align_tokens(args, index, queries, keys, is_invalid);
}

// Makes the sequence start at the first key that a query sees, so that no earlier key, nor its page, is read.
// Masks and dropout count keys from the true start, so their kernels use hidden_keys.h instead.
HIPATTN_DEVICE Sequence from_first_seen_key(const AttentionArgs& args, Sequence sequence) {
  if (args.counts_keys_from_start()) return sequence;
  Tokens& keys = sequence.keys;
  const int unseen = max_of(sequence.diagonal, args.window_left) - args.window_left;
  keys = {keys.batch, keys.first + unseen, keys.span - unseen, keys.length - unseen};
  sequence.diagonal -= unseen;
  return sequence;
}

struct TileOfSequence {
  int sequence, tile;
};

// Packed sequences need no longest length from the host. Each gets a tile more than its share of the rows, so
// that its first tile is a rising function of its start, which a workgroup can search.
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

// The part of [first - before, last + after] that lies in [0, count). No sum here leaves an `int`.
HIPATTN_DEVICE Range clip_window(int first, int before, int last, int after, int count) {
  const int begin = min_of(max_of(first, before) - before, count);
  return {begin, max_of(begin, min_of(last, count - 1 - after) + after + 1)};
}

// The keys that at least one of the queries from `first` to `last` sees. Swap the two for those that all see.
HIPATTN_DEVICE Range keys_seen_by(const AttentionArgs& args, const Sequence& sequence, int first, int last) {
  return clip_window(sequence.diagonal + first, args.window_left, sequence.diagonal + last, args.window_right,
                     sequence.keys.length);
}

// The same from the keys' side.
HIPATTN_DEVICE Range queries_seeing(const AttentionArgs& args, const Sequence& sequence, int first,
                                    int last) {
  return clip_window(first - sequence.diagonal, args.window_right, last - sequence.diagonal, args.window_left,
                     sequence.queries.length);
}

}  // namespace hipattn::kernels

// Turns a list's entries into the places of its keys, ahead of the loads that need them. Every few tiles,
// each thread locates one key and looks up its next. It publishes that key when its tile is due.
//
//   LDS    KeyEntry [tiles, keys]   a ring, from the tile in use to the one that is next to load
//          a flag                   set where a list names a key or a page that the cache lacks
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/sequence.h"
#include "hip/sparse/tiles.h"
#include "hip/sparse/unit.h"

namespace hipattn::kernels {

// KeyEntry::index of a key that is left out. Any other has its index, or with a block table its position.
inline constexpr int kSkipped = 0x7fffffff;

// It may be out of range.
HIPATTN_DEVICE int given_length(const KeyListArgs& list, int batch, int token) {
  return list.lengths.data == nullptr ? list.count : list.lengths.at(batch, token);
}

HIPATTN_DEVICE const int32_t* entries_of(const KeyListArgs& list, const Unit& unit) {
  return list.entries + unit.batch * list.batch_stride + unit.token * list.token_stride;
}

// Leaves out the negative indices at the end, as an early token's list has. The whole wavefront must call it.
HIPATTN_DEVICE Range without_padding(const KeyListArgs& list, const Unit& unit, Range positions) {
  constexpr int kLoads = 8;
  const int32_t* indices = entries_of(list, unit);
  const int lane = recomputed(lane_index());
  HIPATTN_NO_UNROLL
  for (; positions.size() > 0; positions.end -= kLoads * kWaveSize) {
    int index[kLoads];
    HIPATTN_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const int position = positions.end - 1 - load * kWaveSize - lane;
      index[load] = indices[max_of(position, positions.begin) * list.entry_stride];
    }
    HIPATTN_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const uint64_t lanes = lanes_where(index[load] >= 0);
      if (lanes != 0)
        return {positions.begin, positions.end - load * kWaveSize - static_cast<int>(lowest_lane(lanes))};
    }
  }
  return {positions.begin, positions.begin};
}

template <class Shape>
HIPATTN_DEVICE int& missing_key_flag(char* lds) {
  constexpr int kInLds = Shape::kTiles.missing_key_flag();
  return *reinterpret_cast<int*>(lds + kInLds);
}

template <class Shape>
class KeyEntries {
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kAhead = Shape::kAhead;
  static constexpr unsigned kTiles = Shape::kTiles.entry_tiles();
  static constexpr int kInLds = Shape::kTiles.entries();
  static constexpr unsigned kTilesInRound = Shape::kThreads / kKeys;
  static_assert(kAhead <= kTilesInRound);

 public:
  // Publishes the first kAhead tiles of `positions`, which is not empty. A barrier must follow.
  HIPATTN_DEVICE KeyEntries(const SparseArgs& args, const KeyListArgs& list, const Unit& unit,
                            Range positions, char* lds)
      : list_(list),
        entries_(entries_of(list, unit)),
        lds_(lds),
        ring_(reinterpret_cast<KeyEntry*>(lds + kInLds)),
        positions_(positions),
        first_offset_(list.k.offset(args.is_paged ? 0 : unit.batch, 0, unit.key_head)),
        has_block_table_(args.has_block_table) {
    const int thread = recomputed(thread_index());
    next_ = look_up(thread);
    locate_round(0);
    if (thread < kAhead * kKeys) ring_[thread] = own_;
  }

  // Publishes the tile that is kAhead after `tile`. A barrier must follow.
  HIPATTN_DEVICE void advance(int tile) {
    const unsigned due = tile + kAhead, thread = thread_index();
    if (HIPATTN_RARELY(due % kTilesInRound == 0)) locate_round(tile + kAhead);
    if (thread / kKeys == due % kTilesInRound) own_place_[due % kTiles * kKeys] = own_;
  }

  HIPATTN_DEVICE KeyEntry* of(int tile) const { return ring_ + static_cast<unsigned>(tile) % kTiles * kKeys; }

  // Whether each of a tile's indices is under `limit`. The whole wavefront must call it.
  HIPATTN_DEVICE bool are_under(int tile, int limit) const {
    return !any_lane(of(tile)[lane_index() % kKeys].index >= limit);
  }

 private:
  HIPATTN_DEVICE void locate_round(int first_tile) {
    const int key = first_tile * kKeys + recomputed(thread_index());
    own_ = locate(key, next_);
    next_ = look_up(key + Shape::kThreads);
  }

  HIPATTN_DEVICE int look_up(int key) const {
    const int position = min_of(positions_.begin + key, positions_.end - 1);
    const int entry = has_block_table_ ? list_.page_size.quotient(position) : position;
    return entries_[static_cast<unsigned>(entry) * list_.entry_stride];
  }

  HIPATTN_DEVICE KeyEntry locate(int key, int entry) {
    const int position = positions_.begin + key;
    const bool is_listed = position < positions_.end && (has_block_table_ || entry >= 0);
    const bool exists = static_cast<unsigned>(entry) < static_cast<unsigned>(list_.limit);
    if (is_listed && !exists) missing_key_flag<Shape>(lds_) = 1;
    if (!is_listed || !exists) return {0, 0, kSkipped};
    const int index = has_block_table_ ? position : entry;
    const int page = list_.page_size.quotient(index), slot = list_.page_size.remainder(index);
    return {first_offset_ + list_.k.offset(has_block_table_ ? entry : page, slot, 0),
            reads_records(Shape::kVariant) ? slot : 0, index};
  }

  HotArgument<KeyListArgs> list_;
  const int32_t* entries_;
  char* lds_;
  KeyEntry* ring_;
  KeyEntry* own_place_ = ring_ + static_cast<unsigned>(thread_index()) % kKeys;
  Range positions_;
  int64_t first_offset_;
  bool has_block_table_;
  int next_ = 0;
  KeyEntry own_{};
};

}  // namespace hipattn::kernels

// The producer warpgroup of Hopper's indexer. It finds the work, and writes the -inf that need no product.
// Its four waves all walk the same way and fill the slots in turn, so each can afford to wait for its own
// loads.
#pragma once

#include "hopper/indexer/slot.h"

namespace hipattn::kernels {

template <class Slot>
class IndexerLoader {
  using Stored = typename Slot::Stored;
  // For each wave. That keeps memory busy, and more made decode slower.
  static constexpr int kKeyBytesInFlight = 16 << 10;

 public:
  HIPATTN_DEVICE IndexerLoader(const HopperIndexerArgs& args, const typename Slot::Slots& slots,
                               char* staging)
      : args_(args), slots_(slots), wave_(wave_index()), staging_(staging + wave_ * kStagingBytes) {}

  // The rounds run back and forth across the workgroups, which evens out work items that grow.
  HIPATTN_DEVICE void run(unsigned workgroup) {
    HIPATTN_NO_UNROLL
    for (unsigned first = 0, place = workgroup; first + place < static_cast<unsigned>(args_.work_items);
         first += block_count(), place = block_count() - 1 - place) {
      auto index = static_cast<int>(first + place);
      const int in_section = args_.section_groups.take_from(index);
      const int split = args_.key_splits.take_from(index);
      load_work_item(index + in_section, split);
    }
    fill_in_turn([](const Slot& slot) HIPATTN_LAMBDA { slot.metadata().strips = 0; });
  }

 private:
  HIPATTN_DEVICE void load_work_item(int index, int split) {
    const int group = args_.token_groups.take_from(index);
    const int tokens = args_.workgroup_tokens + (group < args_.larger_groups ? 1 : 0);
    batch_ = index;
    first_token_ = group * args_.workgroup_tokens + min_of(group, args_.larger_groups);
    range_ = lane_index() < tokens ? args_.visibility.of(batch(), token(lane_index())) : IndexRange{};

    const int64_t step = int64_t{args_.key_splits.value} * args_.tile_keys;
    int64_t at = int64_t{split} * args_.tile_keys;
    HIPATTN_NO_UNROLL
    for (; any_lane(at < range_.end); at += step) load_tile(tokens, static_cast<int>(at));
    if (!args_.writes_hidden_tiles) return;
    // No token sees the other tiles. In a cache with room to grow those are most, so each wave walks its
    // own.
    HIPATTN_NO_UNROLL
    for (int t = wave_;; t += kGroupWaves) {
      HIPATTN_NO_UNROLL
      for (; t >= tokens; t -= tokens) at += step;
      if (at >= args_.out_keys) break;
      hide(t, static_cast<int>(at), IndexRange{});
    }
  }

  HIPATTN_DEVICE void load_tile(int tokens, int first) {
    const int end = first + keys_in_tile(first);
    const bool sees = range_.meets(first, end - first);
    const auto active_tokens = static_cast<uint32_t>(lanes_where(sees));
    IndexRange scored{};
    if (active_tokens != 0) {
      // The keys that any token sees, from a strip's start.
      const int start = max_of(first, least_in_wave(sees ? range_.start : end) & -kStripKeys);
      scored = {start, min_of(end, -least_in_wave(sees ? -range_.end : 0))};
      load_keys(start, scored.end - start);
      load_queries(active_tokens, start);
    }
    if (!args_.writes_hidden_tiles) return;
    if (scored.end - scored.start == end - first && !any_lane(lane_index() < tokens && !sees)) return;
    HIPATTN_NO_UNROLL
    for (int t = wave_; t < tokens; t += kGroupWaves)
      hide(t, first, (active_tokens >> t & 1) != 0 ? scored : IndexRange{});
  }

  HIPATTN_DEVICE void load_keys(int start, int count) {
    const KeyArgs& keys = args_.keys;
    const int strips = ceil_div(count, kStripKeys);
    HIPATTN_NO_UNROLL
    for (int first = 0; first < strips * kStripKeys; first += kSlotRows) {
      fill_in_turn([&](const Slot& slot) HIPATTN_LAMBDA {
        SlotMetadata& metadata = slot.metadata();
        metadata.strips = strips;
        // What the table holds for keys that no token sees means nothing.
        const int lowest = least_in_wave(range_.start < range_.end ? range_.start : start + count);
        KeyPlace places[kLaneRows];
        bool lacks_page = false;
        HIPATTN_UNROLL
        for (int r = 0; r < kLaneRows; ++r) {
          places[r] = keys.place_of(batch(), max_of(start + min_of(first + own_row(r), count - 1), lowest));
          lacks_page |= !keys.has_page(places[r].page);
        }
        // Then no key is read, and indexer/page_check.h invalidates the sequence.
        lacks_page = any_lane(lacks_page);
        HIPATTN_UNROLL
        for (int r = 0; r < kLaneRows; ++r) {
          const auto [page, place] = places[r];
          metadata.rows[own_row(r)] = keys.k.address<Stored>(page, place);
          if (keys.k_scale.data != nullptr) {
            copy_async<sizeof(float)>(&metadata.factors[own_row(r)], keys.k_scale.address<float>(page, place),
                                      !lacks_page);
          } else {
            metadata.factors[own_row(r)] = 1;
          }
        }
        wait_for_copy_groups<kKeyBytesInFlight / Slot::Tile::kBytes - 1>();
        slot.begin_copy({lacks_page ? 0 : count - first, args_.head_size, keys.k.stride[2], keys.k.access,
                         args_.k_copy_bytes},
                        staging_, CacheHint(args_.reads_keys_once));
        close_copy_group();
      });
    }
  }

  HIPATTN_DEVICE void load_queries(uint32_t active_tokens, int start) {
    bool is_first = true;
    HIPATTN_NO_UNROLL
    for (int head = 0; active_tokens != 0;) {
      const int t = lowest_set_bit(active_tokens);
      const int heads = args_.heads - head;
      const bool ends_token = heads <= kSlotRows;
      if (ends_token) active_tokens &= active_tokens - 1;
      fill_in_turn([&](const Slot& slot) HIPATTN_LAMBDA {
        SlotMetadata& metadata = slot.metadata();
        if (lane_index() == t) {
          metadata.out = out_row(t) + start;
          metadata.visible = {range_.start - start, range_.end - start};
          metadata.out_keys = args_.out_keys - start;
          metadata.ends_token = ends_token;
          metadata.ends_tile = active_tokens == 0;
        }
        load_heads(slot, token(t), head, heads);
        // In a consumer wave, this fence would wait for its stores. Those have none at a tile's first step,
        // which in decode is the only one.
        if (is_first) return;
        wait_for_copies();
        fence_async_proxy();
      });
      is_first = false;
      head = ends_token ? 0 : head + kSlotRows;
    }
  }

  HIPATTN_DEVICE void load_heads(const Slot& slot, int token, int head, int heads) const {
    const Strided<4>& q = args_.q;
    const Strided<3>& weights = args_.weights;
    const auto weight_at = [&](int r) HIPATTN_LAMBDA {
      return weights.offset(batch(), token) + (head + own_row(r)) * weights.stride[2];
    };
    float* factors = slot.metadata().factors;
    HIPATTN_UNROLL
    for (int r = 0; r < kLaneRows; ++r)
      slot.metadata().rows[own_row(r)] =
          q.address<Stored>(batch(), token) + (head + own_row(r)) * q.stride[2];
    slot.begin_copy({heads, args_.head_size, q.stride[3], q.access, args_.q_copy_bytes}, staging_,
                    NoCacheHint{});
    if (weights.dtype == DType::f32) {
      HIPATTN_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        copy_async<sizeof(float)>(&factors[own_row(r)],
                                  static_cast<const float*>(weights.data) + weight_at(r), own_row(r) < heads);
      }
    } else {
      HIPATTN_UNROLL
      for (int r = 0; r < kLaneRows; ++r)
        factors[own_row(r)] = own_row(r) < heads ? narrow_weight(weight_at(r)) : 0;
    }
  }

  HIPATTN_DEVICE float narrow_weight(int64_t index) const {
    const Strided<3>& weights = args_.weights;
    if (sizeof(Stored) == 1 && is_fp8(weights.dtype))
      return fp8_to_float(static_cast<const uint8_t*>(weights.data)[index], weights.dtype);
    return load_float(weights.data, weights.dtype, index);
  }

  // A token's scores in the tile from `first`, but for the strips that hold any `scored`.
  HIPATTN_DEVICE void hide(int t, int first, IndexRange scored) const {
    const int keys = keys_in_tile(first);
    float* row = out_row(t) + first + lane_index();
    HIPATTN_NO_UNROLL
    for (int strip = 0; strip < keys; strip += kStripKeys) {
      if (scored.holds(first + strip)) continue;
      HIPATTN_UNROLL
      for (int key = 0; key < kStripKeys; key += kWaveSize) {
        if (strip + key + lane_index() < keys) row[strip + key] = -kInfinity;
      }
    }
  }

  template <class Fill>
  HIPATTN_DEVICE void fill_in_turn(const Fill& fill) {
    if (turn_++ % kGroupWaves != wave_) return slots_.advance();
    slots_.fill([&](char* slot) HIPATTN_LAMBDA { fill(Slot(slot)); });
  }

  static constexpr int kLaneRows = kSlotRows / kWaveSize;
  static HIPATTN_DEVICE int own_row(int r) { return recomputed(lane_index()) + r * kWaveSize; }

  HIPATTN_DEVICE int keys_in_tile(int first) const { return min_of(args_.tile_keys, args_.out_keys - first); }
  HIPATTN_DEVICE int batch() const { return args_.rows.first_batch + batch_; }
  HIPATTN_DEVICE int token(int t) const { return args_.rows.first_token + first_token_ + t; }
  HIPATTN_DEVICE float* out_row(int t) const {
    return args_.out + batch_ * args_.out_batch_stride + (first_token_ + t) * args_.out_token_stride;
  }

  const HopperIndexerArgs& args_;
  typename Slot::Slots slots_;
  int wave_;
  char* staging_;
  unsigned turn_ = 0;
  int batch_ = 0, first_token_ = 0;  // from the window's corner
  IndexRange range_{};               // of the lane's token
};

}  // namespace hipattn::kernels

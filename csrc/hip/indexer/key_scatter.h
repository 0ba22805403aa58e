// Adds each listed entry's term to its key's f32 gradient, in an order that repeats, and with no atomics.
//
// A hash gives each key to one wavefront. Every workgroup reads all of the window's lists, 4,096 entries a
// step, and notes those that its wavefronts own. Each wavefront then adds its own, a lane to a column.
//
//   LDS   [16] a word of each wavefront, [6144] noted keys, [6144] their entries (gradient_tiles.h)
#pragma once

#include "hip/indexer/gradient_args.h"
#include "hip/indexer/gradient_tiles.h"
#include "hip/indexer/thread_sums.h"

namespace hipattn::kernels {

class KeyScatter {
  static constexpr int kWaves = kScatterThreads / kWaveSize;
  static constexpr int kLaneColumns = IndexerGradientTiles::kDepth / kWaveSize;

 public:
  using Args = IndexerKeyScatterArgs;
  static constexpr int kThreads = kScatterThreads;
  static constexpr int kWorkgroupsPerCu = 2;
  static constexpr int kLdsBytes = sizeof(ScatterLds);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    auto batch = static_cast<int>(workgroup);
    const int owner = args.owners.take_from(batch);
    const KeyScatter scatter(args, batch, owner, *reinterpret_cast<ScatterLds*>(lds));
    int noted = 0;
    HIPATTN_NO_UNROLL
    for (int first = 0; first < args.entries; first += kScatterStep) {
      noted += scatter.note_step(first, noted);
      if (noted + kScatterStep <= kScatterCapacity && first + kScatterStep < args.entries) continue;
      lds_sync();
      scatter.add_noted(noted);  // the next step passes a barrier before it notes any
      noted = 0;
    }
  }

 private:
  HIPATTN_DEVICE KeyScatter(const Args& args, int batch, int owner, ScatterLds& lds)
      : args_(args), batch_(batch), owner_(owner), lds_(lds) {}

  // Among all the wavefronts of a batch. The multiplier spreads keys that lie at even steps.
  HIPATTN_DEVICE int wave_of(int key) const {
    const uint32_t hash = static_cast<uint32_t>(key) * 0x9e3779b1U;
    return static_cast<int>(uint64_t{hash} * static_cast<uint32_t>(args_.owners.value * kWaves) >> 32);
  }

  // Returns how many it has noted.
  HIPATTN_DEVICE int note_step(int first, int noted) const {
    const Strided<3>& indices = args_.indices;
    first += thread_index();
    int keys[kScatterThreadEntries];
    HIPATTN_UNROLL
    for (int i = 0; i < kScatterThreadEntries; ++i) {
      int token = min_of(first + i * kThreads, args_.entries - 1);
      const int slot = args_.slots.take_from(token);
      keys[i] = indices.address<int32_t>(batch_, args_.first_token + token)[slot * indices.stride[2]];
    }
    uint32_t count = 0;
    HIPATTN_UNROLL
    for (int i = 0; i < kScatterThreadEntries; ++i) {
      const bool exists = first + i * kThreads < args_.entries && IndexRange{0, args_.keys}.holds(keys[i]);
      if (!exists || wave_of(keys[i]) / kWaves != owner_) keys[i] = -1;
      count += keys[i] >= 0 ? 1 : 0;
    }
    const auto sums = sum_over_threads(count, lds_.wave_words);
    int at = noted + static_cast<int>(sums.before);
    HIPATTN_UNROLL
    for (int i = 0; i < kScatterThreadEntries; ++i) {
      if (keys[i] < 0) continue;
      lds_.keys[at] = keys[i];
      lds_.entries[at++] = first + i * kThreads;
    }
    return static_cast<int>(sums.total);
  }

  HIPATTN_DEVICE void add_noted(int noted) const {
    const int own = owner_ * kWaves + wave_index();
    HIPATTN_NO_UNROLL
    for (int first = 0; first < noted; first += kWaveSize) {
      const int at = first + lane_index();
      HIPATTN_NO_UNROLL
      for (uint64_t lanes = lanes_where(at < noted && wave_of(lds_.keys[at]) == own); lanes != 0;
           lanes &= lanes - 1) {
        const int next = first + static_cast<int>(lowest_lane(lanes));
        add_term(lds_.keys[next], lds_.entries[next]);
      }
    }
  }

  // A sum is only ever touched by one lane, so it needs no fence.
  HIPATTN_DEVICE void add_term(int key, int entry) const {
    const int head_size = args_.head_size;
    const float* term = args_.terms + (int64_t{batch_} * args_.entries + entry) * head_size;
    float* sums = args_.sums + (int64_t{batch_} * args_.keys + key) * head_size;
    HIPATTN_NO_UNROLL
    for (int first = lane_index(); first < head_size; first += kLaneColumns * kWaveSize) {
      // Those past the end repeat the first one's loads, so that all are in flight at once.
      float added[kLaneColumns];
      HIPATTN_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) {
        const int column = first + c * kWaveSize < head_size ? first + c * kWaveSize : first;
        added[c] = sums[column] + term[column];
      }
      HIPATTN_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) {
        if (const int column = first + c * kWaveSize; column < head_size) sums[column] = added[c];
      }
    }
  }

  const Args& args_;
  int batch_, owner_;
  ScatterLds& lds_;
};

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerKeyScatter : KeyScatter {};

}  // namespace hipattn::kernels

// One wave of gfx950, which loads straight to LDS or reads it transposed.
#pragma once

#include "emulator/probes/args.h"
#include "hip/arch/bounded_buffer.h"
#include "hip/arch/transposing_read.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct LdsLoadProbe {
  using Args = probes::LdsLoadArgs;
  static constexpr int kThreads = kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static void run(const Args& args, unsigned /*workgroup*/, char* lds) {
    auto* words = reinterpret_cast<uint32_t*>(lds);
    constexpr int kWords = 2 * kLdsLoadBytes / 4;
    for (int index = lane_index(); index < kWords; index += kWaveSize) words[index] = 1;
    workgroup_sync();
    // The lanes read in reverse.
    const BoundedBuffer buffer{args.source, args.source_bytes};
    for (int first = 0; first <= kLdsLoadBytes; first += kLdsLoadBytes)
      buffer.load_to_lds(first + 16 * (kWaveSize - 1 - lane_index()), lds, first);
    if (args.pending == 0) await_lds_loads<0>();
    if (args.pending == 1) await_lds_loads<1>();
    workgroup_sync();
    for (int index = lane_index(); index < kWords; index += kWaveSize) args.seen[index] = words[index];
    if (args.waits_before_ending) await_lds_loads();
  }
};

// LDS holds each element's index, and lane l names the four from 8 l.
template <DType, KernelPath, int, int>
struct TransposeProbe {
  using Args = uint16_t*;
  static constexpr int kThreads = kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static void run(const Args& received, unsigned /*workgroup*/, char* lds) {
    auto* elements = reinterpret_cast<uint16_t*>(lds);
    for (int index = lane_index(); index < 8 * kWaveSize; index += kWaveSize) elements[index] = index;
    workgroup_sync();
    read_transposed<DType::f16>(elements + 8 * lane_index()).store(received + 4 * lane_index());
  }
};

}  // namespace hipattn::kernels

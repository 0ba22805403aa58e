// A kernel that makes the mistake that its arguments ask for.
#pragma once

#include "emulator/probes/args.h"
#include "hip/arch/lanes.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct ScenarioProbe {
  using Args = probes::ScenarioArgs;
  static constexpr int kThreads = probes::kScenarioThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static int descend(int depth) {
    volatile char frame[4096];
    frame[0] = 1;
    return depth == 0 ? 0 : descend(depth - 1) + frame[0];
  }

  // These mistakes are the emulator's to catch.
  [[gnu::no_sanitize("address", "undefined")]] static int play(const Args& args, int workgroup, int* lds) {
    using probes::Scenario;
    const int thread = thread_index(), parameter = args.parameter;
    switch (args.scenario) {
      case Scenario::report_position:
        return gridDim.x * 1000000 + workgroup * blockDim.x + thread;
      case Scenario::pass_between_waves:
      case Scenario::pass_between_waves_without_barrier:
        if (thread == parameter) *lds = 7;
        if (args.scenario == Scenario::pass_between_waves) __builtin_amdgcn_s_barrier();
        wave_sync();
        return *lds;
      case Scenario::pass_between_lanes:
      case Scenario::pass_between_lanes_without_barrier:
        if (lane_index() == parameter) lds[thread / kWaveSize] = 7;
        if (args.scenario == Scenario::pass_between_lanes) wave_sync();
        return lds[thread / kWaveSize];
      case Scenario::record_order:
        return ++*lds;
      case Scenario::read_lds:
      case Scenario::write_lds: {
        const int found = lds[parameter];
        __syncthreads();
        if (args.scenario == Scenario::write_lds) lds[parameter] = 0;
        return found;
      }
      case Scenario::wave_skips_barrier:
        if (thread >= kWaveSize) __syncthreads();
        return 0;
      case Scenario::lane_skips_barrier:
        if (thread != 70) __syncthreads();
        return 0;
      case Scenario::waves_at_different_barriers:
        if (thread < kWaveSize) __syncthreads();
        if (thread >= kWaveSize) __syncthreads();
        return 0;
      case Scenario::lane_skips_permute:
        return thread == 70 ? 0 : exchange<1>(thread);
      case Scenario::lanes_at_different_permutes:
        if (thread == 70) return __builtin_amdgcn_ds_bpermute(0, thread);
        return __builtin_amdgcn_ds_bpermute(4, thread);
      case Scenario::swizzle:
        return __builtin_amdgcn_ds_swizzle(thread, parameter);
      case Scenario::read_through_null: {
        int* volatile nowhere = nullptr;
        return nowhere[parameter];
      }
      case Scenario::read_misaligned_vector: {
        volatile Vector<int, 4> chunk = *reinterpret_cast<volatile Vector<int, 4>*>(lds + parameter);
        return chunk[0];
      }
      case Scenario::divide_by_zero:
        return (thread + 2) / parameter;
      case Scenario::overflow_stack:
        return descend(parameter);
      case Scenario::fail_from_workgroup:
        if (workgroup >= parameter) __builtin_trap();
        return 0;
    }
    return 0;
  }

  static void run(const Args& args, unsigned workgroup, char* lds) {
    args.results[workgroup * kThreads + threadIdx.x] = play(args, workgroup, reinterpret_cast<int*>(lds));
  }
};

}  // namespace hipattn::kernels

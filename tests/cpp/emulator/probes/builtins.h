// Calls one lane permute, or one builtin within a lane.
#pragma once

#include "emulator/probes/args.h"
#include "hip/arch/lanes.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct PermuteProbe {
  using Args = probes::PermuteArgs;
  static constexpr int kThreads = 2 * kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE uint64_t permute(probes::Permute which, int own, int other) {
    using probes::Permute;
    switch (which) {
      case Permute::readfirstlane:
        return __builtin_amdgcn_readfirstlane(other);
      case Permute::ballot_w64:
        return __builtin_amdgcn_ballot_w64(own % 3 == 0);
      case Permute::bpermute_reversed:
        return __builtin_amdgcn_ds_bpermute(4 * (kWaveSize - 1 - own), own);
      case Permute::bpermute_past_the_wave:
        return __builtin_amdgcn_ds_bpermute(4 * (own + 1), own);
      case Permute::swizzle_xor_5:
        return __builtin_amdgcn_ds_swizzle(own, 5 << 10 | 0x1f);
      case Permute::swizzle_and_or:
        return __builtin_amdgcn_ds_swizzle(own, 2 << 5 | 0x19);
#ifndef __GFX9__
      case Permute::ballot_w32:
        return __builtin_amdgcn_ballot_w32(own % 3 == 0);
      case Permute::permlanex16_reversed:
        return __builtin_amdgcn_permlanex16(other, own, 0x89abcdef, 0x01234567, false, false);
#endif
#ifdef __gfx950__
      case Permute::permlane16_swap:
        return bit_cast<uint64_t>(__builtin_amdgcn_permlane16_swap(own, other, false, false));
#endif
      default:
        return ~uint64_t{0};
    }
  }

  static HIPATTN_DEVICE void run(const Args& args, unsigned /*workgroup*/, char* /*lds*/) {
    __builtin_amdgcn_s_setprio(1);
    __builtin_amdgcn_sched_barrier(0);
    args.results[threadIdx.x] = permute(args.permute, lane_index(), 100 + lane_index());
  }
};

template <DType, KernelPath, int, int>
struct MathProbe {
  using Args = probes::MathArgs;
  static constexpr int kThreads = kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE float evaluate(const Args& args) {
    using probes::Math;
    using Halves = Vector<_Float16, 2>;
    const auto x = bit_cast<float>(args.x), y = bit_cast<float>(args.y), z = bit_cast<float>(args.z);
    switch (args.math) {
      case Math::exp2:
        return __builtin_amdgcn_exp2f(x);
      case Math::log2:
        return __builtin_amdgcn_logf(x);
      case Math::rcp:
        return __builtin_amdgcn_rcpf(x);
      case Math::dot2:
        return __builtin_amdgcn_fdot2(bit_cast<Halves>(args.x), bit_cast<Halves>(args.y), z, false);
      case Math::perm:
        return bit_cast<float>(__builtin_amdgcn_perm(args.x, args.y, args.z));
      case Math::fused:
        return __builtin_fmaf(x, y, z);
#if defined(__gfx942__) || defined(__gfx1201__)
      // Of the pair that `y` names, the one that `z` does.
      case Math::fp8_to_float:
        return __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(args.x), args.y != 0)[args.z];
      case Math::pack_toward_zero:
        return bit_cast<float>(__builtin_amdgcn_cvt_pkrtz(x, y));
#endif
#ifdef __gfx950__
      // The pair that `y` names, times `z`.
      case Math::fp8_to_halves:
        return bit_cast<float>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(args.x, z, args.y != 0));
      case Math::fp8_to_bfloats:
        return bit_cast<float>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(args.x, z, args.y != 0));
#endif
      default:
        return x * y + z;
    }
  }

  static HIPATTN_DEVICE void run(const Args& args, unsigned /*workgroup*/, char* /*lds*/) {
    *args.result = bit_cast<uint32_t>(evaluate(args));
  }
};

}  // namespace hipattn::kernels

// Calls the matrix builtin that its arguments name, if the target has it.
#pragma once

#include "emulator/probes/args.h"
#include "hip/arch/lanes.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct MatrixProbe {
  using Args = probes::MatrixArgs;
  static constexpr int kThreads = kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  template <class Operand, class Result, class Call>
  static auto call_if_declared(const Args& args, probes::MatrixLane& lane, Call call)
      -> decltype(void(call(Operand{}, Operand{}, Result{}))) {
    Operand a, b;
    Result accumulator;
    __builtin_memcpy(&a, lane.a, sizeof a);
    __builtin_memcpy(&b, lane.b, sizeof b);
    __builtin_memcpy(&accumulator, lane.accumulator, sizeof accumulator);
    accumulator = call(a, b, accumulator);
    __builtin_memcpy(lane.accumulator, &accumulator, sizeof accumulator);
    if (blockIdx.x == 0) *args.found = true;
  }

  template <class, class, class... Ignored>
  static void call_if_declared(const Ignored&...) {}

  template <int Count>
  using F16 = Vector<_Float16, Count>;
  template <int Count>
  using I16 = Vector<short, Count>;
  using Bf16x8 = Vector<__bf16, 8>;
  using I32x2 = Vector<int, 2>;

  static void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    probes::MatrixLane& lane = args.lanes[workgroup * kThreads + threadIdx.x];
#define OFFER(name, Operand, sums, ...)                                                            \
  if (__builtin_strcmp(args.builtin, #name) == 0) {                                                \
    call_if_declared<Operand, Vector<float, sums>>(                                                \
        args, lane, [](auto a, auto b, auto c) -> decltype(__builtin_amdgcn_##name(__VA_ARGS__)) { \
          return __builtin_amdgcn_##name(__VA_ARGS__);                                             \
        });                                                                                        \
  }
#define OFFER_MFMA(shape, Operand, sums) OFFER(mfma_f32_##shape, Operand, sums, a, b, c, 0, 0, 0)
#define OFFER_WMMA(kind, Operand) OFFER(wmma_f32_16x16x16_##kind, Operand, 8, a, b, c)
    OFFER_MFMA(16x16x4f32, float, 4);
    OFFER_MFMA(32x32x2f32, float, 16);
    OFFER_MFMA(16x16x16f16, F16<4>, 4);
    OFFER_MFMA(32x32x8f16, F16<4>, 16);
    OFFER_MFMA(16x16x16bf16_1k, I16<4>, 4);
    OFFER_MFMA(32x32x8bf16_1k, I16<4>, 16);
    OFFER_MFMA(16x16x32_fp8_fp8, long, 4);
    OFFER_MFMA(32x32x16_fp8_fp8, long, 16);
    OFFER_MFMA(16x16x32_f16, F16<8>, 4);
    OFFER_MFMA(32x32x16_f16, F16<8>, 16);
    OFFER_MFMA(16x16x32_bf16, Bf16x8, 4);
    OFFER_MFMA(32x32x16_bf16, Bf16x8, 16);
    OFFER_WMMA(f16_w32, F16<16>);
    OFFER_WMMA(bf16_w32, I16<16>);
    OFFER_WMMA(f16_w32_gfx12, F16<8>);
    OFFER_WMMA(bf16_w32_gfx12, I16<8>);
    OFFER_WMMA(fp8_fp8_w32_gfx12, I32x2);
  }
};

}  // namespace hipattn::kernels

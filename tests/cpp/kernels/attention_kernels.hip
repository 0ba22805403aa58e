#include "hip/attention/backward.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/forward.h"
#include "hip/attention/mask_gradient.h"
#include "hip/attention/merge.h"
#include "hip/attention/row_terms.h"
#include "hip/attention/sink_gradient.h"
#include "hip/runtime/kernel_set.h"

#if HIPATTN_NVIDIA
#include "hip/hopper/backward.h"
#include "hip/hopper/compact_forward.h"
#include "hip/hopper/forward.h"
#endif

namespace hipattn::kernels {
namespace {

template <DType Type, KernelPath Path, int Size>
struct Kernels {
  KernelSet<AttentionForward, Type, Path, Ints<Size>> forward{"AttentionForward"};
  KernelSet<AttentionBackward, Type, Path, Ints<Size>, Ints<kQuerySide, kKeySide>> backward{
      "AttentionBackward"};
};

// The path depends on whether the target has matrix units for the type.
template <DType Type, int Size>
struct BothPaths : Kernels<Type, KernelPath::matrix, Size>, Kernels<Type, KernelPath::scalar, Size> {};

const BothPaths<DType::bf16, 128> bf16;
const BothPaths<DType::bf16, kAnyHeadSize> bf16_in_pieces;
const BothPaths<DType::f16, 64> f16;
const BothPaths<DType::f32, 64> f32;
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<128>, Ints<kPlainForward>> plain(
    "AttentionForward");
const KernelSet<AttentionMerge, DType::bf16, KernelPath::scalar, Ints<0>> merge("AttentionMerge");

const KernelSet<AttentionRowTerms, DType::f16, KernelPath::scalar, Ints<0>, Ints<0, 1>> terms_f16(
    "AttentionRowTerms");
const KernelSet<AttentionRowTerms, DType::bf16, KernelPath::scalar, Ints<0>> terms_bf16("AttentionRowTerms");
const KernelSet<AttentionRowTerms, DType::f32, KernelPath::scalar, Ints<0>> terms_f32("AttentionRowTerms");
const KernelSet<AttentionExactDeltas, DType::f16, KernelPath::matrix, Ints<0>> deltas_matrix_f16(
    "AttentionExactDeltas");
const KernelSet<AttentionExactDeltas, DType::f16, KernelPath::scalar, Ints<0>> deltas_scalar_f16(
    "AttentionExactDeltas");
const KernelSet<AttentionExactDeltas, DType::bf16, KernelPath::matrix, Ints<0>> deltas_matrix_bf16(
    "AttentionExactDeltas");
const KernelSet<AttentionExactDeltas, DType::bf16, KernelPath::scalar, Ints<0>> deltas_scalar_bf16(
    "AttentionExactDeltas");
const KernelSet<AttentionMaskGradient, DType::f16, KernelPath::matrix, Ints<0>> mask("AttentionMaskGradient");
const KernelSet<AttentionMaskGradient, DType::f16, KernelPath::scalar, Ints<0>> mask_f16(
    "AttentionMaskGradient");
const KernelSet<AttentionMaskGradient, DType::f32, KernelPath::scalar, Ints<0>> mask_f32(
    "AttentionMaskGradient");
const KernelSet<AttentionMaskGradient, DType::f32, KernelPath::matrix, Ints<0>> mask_matrix_f32(
    "AttentionMaskGradient");
const KernelSet<AttentionSinkGradient, DType::f32, KernelPath::scalar, Ints<0>> sinks(
    "AttentionSinkGradient");

#if HIPATTN_NVIDIA
template <DType Type, int Size, int Groups>
struct HopperKernels {
  KernelSet<HopperAttentionForward, Type, KernelPath::matrix, Ints<Size>, Ints<Groups>> forward{
      "HopperAttentionForward"};
  KernelSet<HopperCompactForward, Type, KernelPath::matrix, Ints<Size>> compact{"HopperCompactForward"};
  KernelSet<HopperAttentionBackward, Type, KernelPath::matrix, Ints<Size>, Ints<kQuerySide, kKeySide>>
      backward{"HopperAttentionBackward"};
};

const HopperKernels<DType::bf16, 128, 2> hopper_bf16;
const HopperKernels<DType::f16, 64, 4> hopper_f16;
const KernelSet<HopperAttentionForward, DType::f16, KernelPath::matrix, Ints<32>, Ints<4, 4 | kMayTranspose>>
    hopper_narrow("HopperAttentionForward");
const KernelSet<HopperAttentionForward, DType::bf16, KernelPath::matrix, Ints<256>, Ints<2>> hopper_wide(
    "HopperAttentionForward");
#endif

}  // namespace
}  // namespace hipattn::kernels

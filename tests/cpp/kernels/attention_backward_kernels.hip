#include "hip/attention/backward.h"
#include "hip/attention/backward_pipeline.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/mask_gradient.h"
#include "hip/attention/row_terms.h"
#include "hip/attention/sink_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

using Sides = Ints<kQuerySide, kKeySide>;

template <DType Type, int Size>
struct BothPaths {
  KernelSet<AttentionBackward, Type, KernelPath::matrix, Ints<Size>, Sides> matrix{"AttentionBackward"};
  KernelSet<AttentionBackward, Type, KernelPath::scalar, Ints<Size>, Sides> scalar{"AttentionBackward"};
};

const BothPaths<DType::bf16, 128> bf16;
const BothPaths<DType::bf16, kAnyHeadSize> bf16_in_pieces;
const BothPaths<DType::f16, 64> f16;
const BothPaths<DType::f32, 64> f32;

const KernelSet<AttentionBackwardPipeline, DType::bf16, KernelPath::matrix, Ints<96, 128, 256, kAnyHeadSize>,
                Sides>
    pipeline_bf16("AttentionBackwardPipeline");
const KernelSet<AttentionBackwardPipeline, DType::f16, KernelPath::matrix, Ints<64>, Sides> pipeline_f16(
    "AttentionBackwardPipeline");
using ScoreModSides = Ints<kQuerySide + kWithScoreMods, kKeySide + kWithScoreMods>;
const KernelSet<AttentionBackwardPipeline, DType::bf16, KernelPath::matrix, Ints<128>, ScoreModSides>
    score_mod_bf16("AttentionBackwardPipeline");
const KernelSet<AttentionBackwardPipeline, DType::f16, KernelPath::matrix, Ints<64>, ScoreModSides>
    score_mod_f16("AttentionBackwardPipeline");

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

}  // namespace
}  // namespace hipattn::kernels

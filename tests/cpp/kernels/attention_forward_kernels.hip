// Apart from backward's kernels, so that the two compile side by side.
#include "hip/attention/forward.h"
#include "hip/attention/mask_map.h"
#include "hip/attention/merge.h"
#include "hip/attention/offset_check.h"
#include "hip/attention/tile_order.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

// The path depends on whether the target has matrix units for the type.
template <DType Type, int Size>
struct BothPaths {
  KernelSet<AttentionForward, Type, KernelPath::matrix, Ints<Size>> matrix{"AttentionForward"};
  KernelSet<AttentionForward, Type, KernelPath::scalar, Ints<Size>> scalar{"AttentionForward"};
};

const BothPaths<DType::bf16, 128> bf16;
const BothPaths<DType::bf16, kAnyHeadSize> bf16_in_pieces;
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<32, 96, 256>> general(
    "AttentionForward");
const BothPaths<DType::f16, 64> f16;
const BothPaths<DType::f32, 64> f32;
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<32, 96, 128, 256, kAnyHeadSize>,
                Ints<kPlainForward>>
    plain("AttentionForward");
const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<64>,
                Ints<kPlainForward, kAlternativeForward>>
    plain_f16("AttentionForward");
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<128>, Ints<kScoreModForward>>
    score_mod("AttentionForward");
const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<64>, Ints<kScoreModForward>>
    score_mod_f16("AttentionForward");
const KernelSet<AttentionMaskMap, DType::f32, KernelPath::scalar, Ints<0>> mask_map("AttentionMaskMap");
const KernelSet<AttentionTileOrder, DType::f32, KernelPath::scalar, Ints<0>> tile_order("AttentionTileOrder");
const KernelSet<AttentionMerge, DType::bf16, KernelPath::scalar, Ints<0>> merge("AttentionMerge");
const KernelSet<AttentionOffsetCheck, DType::f32, KernelPath::scalar, Ints<0>> offset_check(
    "AttentionOffsetCheck");

}  // namespace
}  // namespace hipattn::kernels

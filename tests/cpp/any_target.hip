// One small kernel on each path, and one with score mods. CI compiles them for the targets that no test runs
// on.
#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <KernelPath Path>
using Forward = KernelSet<AttentionForward, DType::bf16, Path, Ints<32>, Ints<kGeneralForward>>;

const Forward<KernelPath::matrix> matrix("AttentionForward");
const Forward<KernelPath::scalar> scalar("AttentionForward");
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<64>, Ints<kScoreModForward>>
    score_mods("AttentionForward");

}  // namespace
}  // namespace hipattn::kernels

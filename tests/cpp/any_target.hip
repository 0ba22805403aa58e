// One small kernel on each path. CI compiles it for the targets that no test runs on.
#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <KernelPath Path>
using Forward = KernelSet<AttentionForward, DType::bf16, Path, Ints<32>, Ints<kGeneralForward>>;

const Forward<KernelPath::matrix> matrix("AttentionForward");
const Forward<KernelPath::scalar> scalar("AttentionForward");

}  // namespace
}  // namespace hipattn::kernels

#include "hip/runtime/kernel_set.h"
#include "hopper/attention/forward.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct Kernels {
  template <class Sizes, class Variants>
  using Set = KernelSet<HopperAttentionForward, Type, KernelPath::matrix, Sizes, Variants>;
  Set<Ints<32, 64, 128>, Ints<2, 2 | kMayTranspose>> usual{"HopperAttentionForward"};
  Set<Ints<32, 64>, Ints<4, 4 | kMayTranspose>> tall{"HopperAttentionForward"};
  Set<Ints<192, 256>, Ints<2>> wide{"HopperAttentionForward"};
};

const Kernels<DType::f16> f16;
const Kernels<DType::bf16> bf16;

}  // namespace
}  // namespace hipattn::kernels

// Compiles a body for each size and variant, and tells GpuQueue of them:
//
//   const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<32, 64>> f16("AttentionForward");
#pragma once

#include "hip/arch/entry.h"

namespace hipattn::kernels {

void register_kernel(const char* body, DType dtype, KernelPath path, int size, int variant,
                     const void* function) noexcept;

template <int... Values>
struct Ints {};

template <template <DType, KernelPath, int, int> class Body, DType Type, KernelPath Path, class Sizes,
          class Variants = Ints<0>>
class KernelSet {
 public:
  explicit KernelSet(const char* body) noexcept { add_sizes(body, Sizes{}); }

 private:
  template <int... Size>
  static void add_sizes([[maybe_unused]] const char* body, Ints<Size...> /*sizes*/) {
    (add_variants<Size>(body, Variants{}), ...);
  }

  template <int Size, int... Variant>
  static void add_variants(const char* body, Ints<Variant...> /*variants*/) {
    (add<Size, Variant>(body), ...);
  }

  template <int Size, int Variant>
  static void add(const char* body) {
    // Only AMD's host pass serves several families, and so can't tell which kernels no plan will choose.
    if constexpr (!HIPATTN_NVIDIA || Path != KernelPath::matrix || Type != DType::f32) {
      using Kernel = Body<Type, Path, Size, Variant>;
      void (*const function)(typename Kernel::Args, unsigned) = entry<Kernel>;
      register_kernel(body, Type, Path, Size, Variant, reinterpret_cast<const void*>(function));
    }
  }
};

}  // namespace hipattn::kernels

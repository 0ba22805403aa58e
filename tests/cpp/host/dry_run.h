// Tensors and a queue for launches that run no kernel.
#pragma once

#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn::test {

// An aligned address, far from any that an earlier call gave. Nothing may read it.
inline void* new_address() {
  static uintptr_t last = 0;
  return reinterpret_cast<void*>(last += 1 << 20);
}

template <int Rank>
TensorView<Rank> unbacked(DType dtype, const std::array<int64_t, Rank>& size) {
  return dense_view<Rank>(new_address(), dtype, size);
}

struct DryQueue : Queue {
  const Device& device() const override { return gpu; }
  void launch(const Launch& launch, const void* /*args*/) override {
    launches += launch.workgroups > 0 ? 1 : 0;
  }

  Device gpu = describe_device("gfx942", 304);
  int launches = 0;
};

}  // namespace hipattn::test

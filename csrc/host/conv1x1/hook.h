// How a specialized kernel joins the convolution's plans: see host/common/specialization.h.
#pragma once

#include "host/common/specialization.h"
#include "host/conv1x1/gemm.h"

namespace hipattn::host {

// A function that takes a kernel or a launch gets only the hook's own.
class GemmHook {
 public:
  virtual ~GemmHook() = default;

  // None where a portable kernel must take the product.
  virtual std::optional<KernelId> kernel(const Gemm& gemm, const Device& device) const = 0;
  virtual kernels::GemmTiles tiles(const KernelId& kernel) const = 0;
  virtual Launch launch(const Gemm& gemm, const KernelId& kernel, const Device& device) const = 0;
  // Whether a launch that was planned for other strides or alignments suits these.
  virtual bool suits(const Gemm& gemm, const Launch& launch, const Device& device) const = 0;
  virtual void enqueue(const Gemm& gemm, const Launch& launch, const Device& device, Queue& queue) const = 0;
};

}  // namespace hipattn::host

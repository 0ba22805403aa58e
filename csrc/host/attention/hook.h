// How specialized kernels join attention's plans: see host/common/specialization.h.
#pragma once

#include "hip/attention/backward_tiles.h"
#include "hipattn/attention.h"
#include "host/common/specialization.h"

namespace hipattn::host {

using TensorPair = std::array<const TensorView<4>*, 2>;

// `rows` are those of one key head, and `work_tiles` those of the whole launch. A function that takes a
// kernel or a launch gets only the hook's own.
class AttentionHook {
 public:
  virtual ~AttentionHook() = default;

  // None where a portable kernel must take the call.
  virtual std::optional<KernelId> forward_kernel(const AttentionParams& params, const Device& device,
                                                 int64_t rows) const = 0;
  virtual kernels::ForwardTiles forward_tiles(const KernelId& kernel) const = 0;
  virtual Launch forward_launch(const KernelId& kernel, int64_t work_tiles, const Device& device) const = 0;
  virtual void enqueue_forward(const AttentionParams& params, const Launch& launch,
                               const kernels::ForwardArgs& args, Queue& queue) const = 0;
  // How much of K and V may be read again from L2.
  virtual int64_t reusable_kv_bytes() const = 0;

  virtual std::optional<KernelId> backward_kernel(const AttentionInputs& inputs, const Device& device,
                                                  int64_t rows, int side) const = 0;
  virtual kernels::BackwardTiles backward_tiles(const KernelId& kernel) const = 0;
  virtual Launch backward_launch(const KernelId& kernel, int64_t work_tiles, const Device& device) const = 0;
  virtual void enqueue_backward(const Launch& launch, const kernels::BackwardArgs& args,
                                const TensorPair& owned, const TensorPair& streamed, Queue& queue) const = 0;
};

}  // namespace hipattn::host

// How a specialized kernel joins the indexer's plans: see host/common/specialization.h.
#pragma once

#include "hip/indexer/args.h"
#include "hipattn/indexer.h"
#include "host/common/features.h"
#include "host/common/specialization.h"

namespace hipattn::host {

// All but `kernel` get only the hook's own kernels, and windows that have tokens and keys.
class IndexerHook {
 public:
  virtual ~IndexerHook() = default;

  // What replaces the portable kernel, if anything. It must not depend on the numbers of tokens and keys, so
  // that a score has the same bits in prefill and in decode.
  virtual std::optional<KernelId> kernel(const KernelId& portable, const IndexerInputs& inputs,
                                         const Needs& needs) const = 0;
  // Fills in the launch and its division of work. `plan` already has the kernel and the window.
  virtual void divide_work(IndexerPlan& plan, const IndexerInputs& inputs) const = 0;
  // `args` has the window's tokens and output.
  virtual void enqueue(const KernelId& kernel, const IndexerInputs& inputs, int64_t batches,
                       const kernels::IndexerScoresArgs& args, Queue& queue) const = 0;
};

}  // namespace hipattn::host

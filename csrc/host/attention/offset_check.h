// Plans and launches the kernel that gives NaN to packed sequences with bad offsets.
#pragma once

#include "hip/attention/offset_check_args.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// It has no workgroups unless the sequences are packed.
inline Launch offset_check_launch(const AttentionInputs& inputs) {
  const int64_t sequences = inputs.offsets_q && inputs.q.size[2] > 0 ? inputs.offsets_q->size[0] - 1 : 0;
  return {{"hip/attention/offset_check.h", "AttentionOffsetCheck", DType::f32, KernelPath::scalar, 0, 0},
          kernels::ceil_div<int64_t>(sequences, kernels::kOffsetCheckThreads),
          kernels::kOffsetCheckThreads,
          0};
}

class OffsetCheck {
 public:
  explicit OffsetCheck(const kernels::BatchArgs& batch) { args_.batch = batch; }

  void cover_queries(const kernels::HeadsView& view, int64_t heads, int64_t columns) {
    cover({view, static_cast<int>(heads), static_cast<int>(columns), false});
  }
  void cover_keys(const kernels::HeadsView& view, int64_t heads, int64_t columns) {
    cover({view, static_cast<int>(heads), static_cast<int>(columns), true});
  }

  void enqueue(const Launch& launch, Queue& queue) const { queue.launch(launch, &args_); }

 private:
  void cover(const kernels::PackedResult& result) {
    if (result.view.data != nullptr) args_.results[args_.result_count++] = result;
  }

  kernels::OffsetCheckArgs args_{};
};

}  // namespace hipattn::host

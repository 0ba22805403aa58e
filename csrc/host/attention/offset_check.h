// Plans and launches the kernel that gives NaN to packed sequences with bad offsets.
#pragma once

#include "hip/attention/offset_check_args.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// It has no workgroups unless the sequences are packed, with no pages.
inline Launch offset_check_launch(const AttentionInputs& inputs) {
  const int64_t sequences =
      inputs.offsets_q && !inputs.block_table && inputs.q.size[2] > 0 ? inputs.offsets_q->size[0] - 1 : 0;
  return {{"hip/attention/offset_check.h", "AttentionOffsetCheck"},
          kernels::ceil_div<int64_t>(sequences, kernels::kOffsetCheckThreads),
          kernels::kOffsetCheckThreads};
}

// Results whose data is null are left out.
inline void enqueue_offset_check(const Launch& launch, const kernels::BatchArgs& batch,
                                 std::initializer_list<kernels::PackedResult> results, Queue& queue) {
  kernels::OffsetCheckArgs args{batch};
  for (const kernels::PackedResult& result : results) {
    if (result.view.data != nullptr) args.results[args.result_count++] = result;
  }
  queue.launch(launch, &args);
}

}  // namespace hipattn::host

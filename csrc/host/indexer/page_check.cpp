#include "host/indexer/page_check.h"

#include <algorithm>
#include <limits>

#include "hip/indexer/tiles.h"
#include "host/common/checks.h"
#include "host/indexer/inputs.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;

// The parts of a sequence's table that hold the keys of a row of scores.
int table_parts(const IndexerInputs& inputs) {
  const int64_t keys = std::min(inputs.paged_keys, table_capacity(inputs));
  if (keys == 0) return 1;
  return static_cast<int>(ceil_div<int64_t>(ceil_div(keys, inputs.k.size[1]), kernels::kPageCheckEntries));
}

// The keys on which a result depends, if a token sees them. Without lengths, the table's end is the
// sequence's. A list would silently lack the keys past that end, even where a row of scores stops short of
// it.
int64_t keys_that_matter(const IndexerInputs& inputs, bool holds_lists) {
  if (!inputs.causal && !inputs.k_end) return std::min(inputs.paged_keys, table_capacity(inputs));
  return holds_lists ? std::numeric_limits<int>::max() : inputs.paged_keys;
}

}  // namespace

Launch plan_page_check(const IndexerInputs& inputs) {
  if (!inputs.block_table) return {};
  const Launch launch{{"hip/indexer/page_check.h", "IndexerPageCheck"},
                      inputs.q.size[0] * table_parts(inputs),
                      kernels::kPageCheckThreads,
                      /*lds_bytes=*/0,
                      /*starts_early=*/true};
  require_count("the number of workgroups", launch.workgroups);
  return launch;
}

void launch_page_check(const Launch& launch, const IndexerInputs& inputs, const TensorView<3>& out,
                       Queue& queue) {
  if (launch.workgroups == 0) return;
  const kernels::IndexerScoresArgs scores = indexer_args(inputs);
  const bool holds_lists = out.dtype == DType::i32;
  kernels::IndexerPageCheckArgs args{scores.keys,
                                     scores.visibility,
                                     table_capacity(inputs),
                                     scores.out_keys,
                                     static_cast<int>(out.size[1]),
                                     kernels::Divisor::of(table_parts(inputs)),
                                     static_cast<int32_t*>(out.data),
                                     out.stride[0],
                                     out.stride[1],
                                     static_cast<int>(out.size[2]),
                                     holds_lists};
  args.visibility.keys = static_cast<int>(keys_that_matter(inputs, holds_lists));
  queue.launch(launch, &args);
}

}  // namespace hipattn::host

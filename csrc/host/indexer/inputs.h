// Puts the indexer's checked inputs in the kernels' form.
#pragma once

#include <algorithm>

#include "hip/indexer/args.h"
#include "hipattn/indexer.h"
#include "host/common/plan_basis.h"

namespace hipattn::host {

template <int Rank>
kernels::Strided<Rank> strided(const TensorView<Rank>& view) {
  using kernels::Access;
  kernels::Strided<Rank> result{view.data, {}, view.dtype, Access::chunks};
  std::copy(view.stride.begin(), view.stride.end(), result.stride);
  if (!has_aligned_runs(view, Rank - 1)) {
    result.access =
        view.stride[Rank - 2] < view.stride[Rank - 1] ? Access::along_columns : Access::along_rows;
  }
  return result;
}

template <int Rank>
kernels::Strided<Rank> strided(const std::optional<TensorView<Rank>>& view) {
  return view ? strided(*view) : kernels::Strided<Rank>{};
}

// N, the length of a row of scores.
int64_t key_count(const IndexerInputs& inputs);

// The keys that a row of the block table has entries for.
int64_t table_capacity(const IndexerInputs& inputs);

// The number of heads, rounded up to whole steps.
int64_t padded_heads(const IndexerInputs& inputs);

// Holds a launch's inputs to those of its plan.
void compare_indexer_inputs(LaunchChecker& check, const IndexerInputs& planned, const IndexerInputs& params);

// Fills in all but the output, the window and the grid.
kernels::IndexerScoresArgs indexer_args(const IndexerInputs& inputs);

}  // namespace hipattn::host

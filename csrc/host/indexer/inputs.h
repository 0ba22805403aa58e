// Puts the indexer's checked inputs in the kernels' form.
#pragma once

#include "hip/indexer/args.h"
#include "hipattn/indexer.h"

namespace hipattn::host {

// N, the length of a row of scores.
int64_t key_count(const IndexerInputs& inputs);

// The keys that a row of the block table has entries for.
int64_t table_capacity(const IndexerInputs& inputs);

// The number of heads, rounded up to whole steps.
int64_t padded_heads(const IndexerInputs& inputs);

// Fills in all but the output, the window and the grid.
kernels::IndexerScoresArgs indexer_args(const IndexerInputs& inputs);

}  // namespace hipattn::host

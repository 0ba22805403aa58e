// Plans and launches top-k's selection from a window's rows of scores.
#pragma once

#include <vector>

#include "hip/indexer/args.h"
#include "hipattn/indexer.h"

namespace hipattn::host {

// How workgroups share each of `rows` rows, within the limit on the workspace.
detail::RowSharing plan_row_sharing(const IndexerTopkParams& params, int64_t rows, const Device& device);

// For the scores of `rows` rows, which come first, and for what their parts keep.
int64_t select_workspace_bytes(const IndexerTopkParams& params, detail::RowSharing sharing, int64_t rows);

// In order. The last has a workgroup for each row, and writes the lists.
std::vector<Launch> select_launches(const IndexerTopkParams& params, detail::RowSharing sharing,
                                    int64_t rows);

// `scores` is the window's, and `workspace` starts with its `rows` rows.
void launch_select(const IndexerTopkParams& params, detail::RowSharing sharing,
                   const kernels::IndexerScoresArgs& scores, int64_t rows, void* workspace, Queue& queue);

}  // namespace hipattn::host

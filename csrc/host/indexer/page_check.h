// Plans and launches the kernel that invalidates the results of sequences with keys that the cache lacks.
#pragma once

#include "hipattn/indexer.h"

namespace hipattn::host {

// Has no workgroups for dense keys.
Launch plan_page_check(const IndexerInputs& inputs);

// `out` holds scores or lists, by its type.
void launch_page_check(const Launch& launch, const IndexerInputs& inputs, const TensorView<3>& out,
                       Queue& queue);

}  // namespace hipattn::host

// Checks attention's inputs and puts them in the kernels' form. Forward and backward share this.
#pragma once

#include "hip/attention/args.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// Throws InvalidArgument.
void check_attention_inputs(const AttentionInputs& inputs);

int64_t sequence_count(const AttentionInputs& inputs);
int64_t key_capacity(const AttentionInputs& inputs);
int64_t group_size(const AttentionInputs& inputs);

// The tiles of `tile_rows` that cover each sequence's `rows`, or all of a packed batch's.
int64_t tiles_for(const AttentionInputs& inputs, int64_t rows, int tile_rows);

// Whether anything but the window changes a score, or keys come in pages.
bool needs_general_kernel(const AttentionInputs& inputs);

// The smallest kernel size on this path that takes both head sizes.
int head_size_bucket(const AttentionInputs& inputs, KernelPath path);

kernels::HeadsView heads_view(const TensorView<4>& view);
// For a tensor whose heads come before its positions.
kernels::HeadsView heads_first_view(const TensorView<4>& view);
kernels::HeadsView heads_first_view(const TensorView<3>& view);

template <class Value, int Rank>
kernels::TableView<Value> table_view(const std::optional<TensorView<Rank>>& view) {
  if (!view) return {};
  return {static_cast<const Value*>(view->data), view->stride[0], Rank > 1 ? view->stride[Rank - 1] : 0};
}

kernels::AttentionArgs attention_args(const AttentionInputs& inputs);

}  // namespace hipattn::host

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

// Whether Hopper's kernels take these inputs, with heads of up to `widest`, and have `rows` enough to pay.
bool suits_hopper(const AttentionInputs& inputs, const Device& device, KernelPath path, int widest,
                  int64_t rows);

// Whether tiles of `tile_rows` give at least `fewest_blocks`, and are not mostly empty. `rows` is for one key
// head.
bool fills_tiles(const AttentionInputs& inputs, int64_t rows, int tile_rows, int64_t fewest_blocks);

// Whether a kernel that streams these two tensors can use its inner loop.
bool has_interior_tiles(const AttentionInputs& inputs, const TensorView<4>& first,
                        const TensorView<4>& second);

// `resident_blocks` run on the device at a time.
kernels::BlockOrder block_order(const AttentionInputs& inputs, int64_t heads, int64_t tiles,
                                const Device& device, int blocks_per_unit);

// The first of `sizes` that takes both head sizes, or else kAnyHeadSize.
int head_size_bucket(const AttentionInputs& inputs, std::initializer_list<int> sizes);

// Throws InvalidArgument unless kernels can store runs in the tensor's rows.
void require_contiguous_rows(const char* name, const TensorView<4>& view);
// The same, unless they can index it by row.
void require_dense_state(const TensorView<4>& state);

kernels::HeadsView heads_view(const TensorView<4>& view);
// For a tensor whose heads come before its positions.
kernels::HeadsView heads_first_view(const TensorView<4>& view);
kernels::HeadsView heads_first_view(const TensorView<3>& view);
kernels::HeadsView heads_first_view(const TensorView<1>& view);

template <class Value, int Rank>
kernels::TableView<Value> table_view(const std::optional<TensorView<Rank>>& view) {
  if (!view) return {};
  return {static_cast<const Value*>(view->data), view->stride[0], Rank > 1 ? view->stride[Rank - 1] : 0};
}

kernels::AttentionArgs attention_args(const AttentionInputs& inputs);

}  // namespace hipattn::host

// What the forward and backward plans both derive from attention's inputs, and the kernels' form of them.
#pragma once

#include "hip/attention/args.h"
#include "hipattn/attention.h"
#include "host/common/plan_basis.h"

namespace hipattn::host {

float scale_of(const AttentionInputs& inputs);

// What a launch must share with its plan.
void compare_attention_inputs(LaunchChecker& check, const AttentionInputs& planned,
                              const AttentionInputs& inputs);

int64_t sequence_count(const AttentionInputs& inputs);
int64_t key_capacity(const AttentionInputs& inputs);  // the most keys that one sequence can have
int64_t group_size(const AttentionInputs& inputs);    // the query heads of one key head
int64_t packed_rows(const AttentionParams& params);   // of one key head, in a sequence or a packed batch

// The tiles of `tile_rows` that cover each sequence's `rows`, or all of a packed batch's.
int64_t tiles_for(const AttentionInputs& inputs, int64_t rows, int tile_rows);

// One for each such tile of every key head and sequence.
int64_t workgroup_count(const AttentionInputs& inputs, int64_t rows, int tile_rows);

// Whether the reference would keep the softmax in a finer type than q's, because of this bias.
template <int Rank>
bool is_finer_than_q(const AttentionInputs& inputs, const std::optional<TensorView<Rank>>& bias) {
  return bias && inputs.q.dtype != DType::f32 &&
         (bias->dtype == DType::f32 || (bias->dtype == DType::f16 && inputs.q.dtype == DType::bf16));
}
bool has_fine_bias(const AttentionInputs& inputs);

bool is_cache(const AttentionInputs& inputs);

// Whether tiles of `tile_rows` give at least `fewest_workgroups`, and are not mostly empty. `rows` is for one
// key head.
bool fills_tiles(const AttentionInputs& inputs, int64_t rows, int tile_rows, int64_t fewest_workgroups);

// Whether TileLoader::begin_whole can read it.
bool has_whole_chunks(const TensorView<4>& view);

// Whether the last tile has few of the `rows`, and no causal mask gives it more keys than the others.
bool has_short_last_tile(const AttentionInputs& inputs, int64_t rows, int tile_rows);

// `occupancy` is the number of workgroups that a compute unit runs at a time.
// `is_ordered` says that the tiles start from the heaviest (masks.h).
kernels::TileScheduler tile_scheduler(const AttentionInputs& inputs, int64_t heads, int64_t tiles,
                                      const Device& device, int occupancy, bool is_ordered);

// The first of `sizes` that takes both head sizes, or else kAnyHeadSize.
int head_size_bucket(const AttentionInputs& inputs, std::initializer_list<int> sizes);

// A tensor like `view` in the workspace, whose rows are padded to whole chunks.
TensorView<4> padded_like(const TensorView<4>& view, void* workspace);
inline int64_t padded_bytes(const TensorView<4>& view) {
  return view.size[0] * padded_like(view, nullptr).stride[0] * element_bytes(view.dtype);
}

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

kernels::BlockView block_view(const TensorView<4>& view, int64_t rows, int64_t keys);

// Says whether a MaskTile can prefetch, in a kernel whose tiles do or don't pack the heads of a group.
void set_mask_access(const AttentionInputs& inputs, kernels::AttentionArgs& args, bool packs_heads);

kernels::BatchArgs batch_args(const AttentionInputs& inputs);
kernels::AttentionArgs attention_args(const AttentionInputs& inputs);

}  // namespace hipattn::host

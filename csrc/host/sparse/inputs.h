// What the plans and launches of sparse attention's two passes share.
#pragma once

#include "hip/sparse/tiles.h"
#include "hipattn/sparse_attention.h"
#include "host/common/path_choice.h"
#include "host/common/plan_basis.h"

namespace hipattn::host {

PathObstacles sparse_obstacles(const SparseAttentionInputs& inputs, const Device& device);

// The size of the kernels that take these heads.
int sparse_size(const SparseAttentionInputs& inputs, int64_t value_size);

// The query rows that share a list and a key head, and how many lists there are.
int64_t unit_rows(const SparseAttentionInputs& inputs);
int64_t list_count(const SparseAttentionInputs& inputs);

// For `pieces` pieces in tiles of `rows` rows.
int64_t sparse_workgroups(const SparseAttentionInputs& inputs, const Device& device, int64_t pieces,
                          int rows);
kernels::SparseArgs sparse_args(const SparseAttentionInputs& inputs, const Device& device, int64_t value_size,
                                int64_t pieces, int rows);

// Whether 16-byte loads can read every part of a cache's records.
bool has_whole_records(const TensorView<4>& cache);

void compare_sparse_inputs(LaunchChecker& check, const SparseAttentionInputs& planned,
                           const SparseAttentionInputs& inputs);

// Checks the tensors that the forward keeps for backward, and that they lie as the kernels expect.
void check_saved_results(const TensorView<4>& out, const std::optional<TensorView<4>>& residual,
                         const std::optional<TensorView<4>>& state);
void check_saved_layouts(const TensorView<4>& out, const std::optional<TensorView<4>>& residual,
                         const std::optional<TensorView<4>>& state);

// Cuts a workspace into parts that start on 16-byte boundaries. With no memory, it only adds up their bytes.
class WorkspaceParts {
 public:
  explicit WorkspaceParts(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <class Value>
  Value* take(std::initializer_list<int64_t> sizes) {
    constexpr int64_t kMostBytes = int64_t{1} << 56;
    const int64_t bytes = product_of({product_of(sizes), sizeof(Value)});
    require_count("the workspace's number of bytes", bytes, kMostBytes);
    char* part = memory_ == nullptr || bytes == 0 ? nullptr : memory_ + bytes_;
    bytes_ += kernels::ceil_div<int64_t>(bytes, kernels::kChunkBytes) * kernels::kChunkBytes;
    return reinterpret_cast<Value*>(part);
  }
  int64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

}  // namespace hipattn::host

// The append kernel's arguments, for both ops that launch it.
#pragma once

#include "hip/kv_cache/args.h"
#include "host/attention/inputs.h"

namespace hipattn::host {

// `from` is [sequence, token, head, column].
inline kernels::RowCopy row_copy(const TensorView<4>& from, const TensorView<4>& to) {
  kernels::RowCopy copy{};
  if (from.numel() == 0) return copy;
  const auto& [batch, tokens, heads, columns] = from.size;
  require_count("the number of rows to append or rotate", product_of({batch, tokens, heads}));
  copy.from = heads_view(from);
  copy.to = heads_view(to);
  copy.heads = kernels::Divisor::of(static_cast<int>(heads));
  copy.tokens = kernels::Divisor::of(static_cast<int>(tokens));
  copy.rows = static_cast<int>(batch * tokens * heads);
  copy.columns = static_cast<int>(columns);
  copy.position_step = 1;
  while (kernels::kChunkBytes << copy.row_shift < columns * element_bytes(from.dtype)) ++copy.row_shift;
  return copy;
}

inline kernels::RowCopy cache_copy(const TensorView<4>& from, const TensorView<4>& cache,
                                   const std::optional<TensorView<2>>& descale) {
  kernels::RowCopy copy = row_copy(from, cache);
  copy.writes_cache = true;
  copy.descale = table_view<float>(descale);
  return copy;
}

// Gives each copy its first workgroup, and returns how many they have in all.
inline int64_t number_workgroups(kernels::AppendArgs& args) {
  int64_t workgroups = 0;
  for (kernels::RowCopy& copy : args.copies) {
    copy.first_workgroup = static_cast<unsigned>(workgroups);
    workgroups += copy.workgroups();
  }
  require_count("the number of workgroups", workgroups);
  return workgroups;
}

inline Launch append_launch(DType dtype, int64_t workgroups) {
  return {{"hip/kv_cache/append.h", "CacheAppend", dtype}, workgroups, kernels::kAppendThreads};
}

}  // namespace hipattn::host

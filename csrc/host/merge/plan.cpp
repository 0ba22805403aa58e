// Plans and launches the merge of two partial results.
#include "hipattn/merge.h"

#include <algorithm>

#include "hip/merge/args.h"
#include "host/common/overlap.h"
#include "host/common/path_choice.h"
#include "host/common/plan_basis.h"
#include "host/merge/checks.h"

namespace hipattn {
namespace {

using host::CppApi;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::MergedTensor;

void check_params(const MergeParams& params) {
  const auto out_a = CppApi::operand("out_a", params.out_a);
  host::check_merge_parts(out_a, CppApi::operand("lse_a", params.lse_a),
                          CppApi::operand("out_b", params.out_b), CppApi::operand("lse_b", params.lse_b));
  host::check_merged_out(CppApi::operand("out", params.out), out_a,
                         params.out_a.dtype == params.out_b.dtype ? params.out_a.dtype : DType::f32);
  host::check_lse_of(out_a, CppApi::operand("lse", params.lse));
}

void check_launch(const MergeParams& params, const MergePlan& plan, const Device& device) {
  const MergeParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  check.input("out_a", planned.out_a, params.out_a);
  check.input("lse_a", planned.lse_a, params.lse_a);
  check.input("out_b", planned.out_b, params.out_b);
  check.input("lse_b", planned.lse_b, params.lse_b);
  // Not as outputs, which may never start where an input does.
  check.input("out", planned.out, params.out);
  check.input("lse", planned.lse, params.lse);

  using host::footprint_of;
  host::require_own_memory({footprint_of("out", params.out), footprint_of("lse", params.lse)},
                           {host::footprint_unless_same("out_a", params.out_a, params.out),
                            host::footprint_unless_same("out_b", params.out_b, params.out),
                            footprint_of("lse_a", params.lse_a), footprint_of("lse_b", params.lse_b)});
}

MergedTensor merged_tensor(const TensorView<4>& out) {
  const auto& [batch, token, head, column] = out.stride;
  return {out.data, batch, token, head, column, out.dtype, host::has_aligned_runs(out, 3)};
}

MergedTensor merged_tensor(const TensorView<3>& lse) {
  const auto& [batch, head, token] = lse.stride;
  return {lse.data, batch, token, head, 0, lse.dtype, false};
}

// There must be a row.
kernels::MergePartsArgs merge_args(const MergeParams& params) {
  const auto& [batch, tokens, heads, columns] = params.out.size;
  // A row with no columns still has an lse.
  const auto threads =
      static_cast<int>(ceil_div<int64_t>(std::max<int64_t>(columns, 1), kernels::kMergePartsColumns));
  int row_shift = 0;
  while (1 << row_shift < std::min(threads, kernels::kMergePartsThreads)) ++row_shift;
  return {merged_tensor(params.out_a),
          merged_tensor(params.out_b),
          merged_tensor(params.out),
          merged_tensor(params.lse_a),
          merged_tensor(params.lse_b),
          merged_tensor(params.lse),
          static_cast<int>(batch * tokens * heads),
          static_cast<int>(columns),
          Divisor::of(static_cast<int>(heads)),
          Divisor::of(static_cast<int>(tokens)),
          row_shift,
          Divisor::of(ceil_div(threads, kernels::kMergePartsThreads))};
}

}  // namespace

MergePlan plan_merge(const MergeParams& params, const Device& device, KernelPath path) {
  check_params(params);
  MergePlan plan{
      .merge = {{"hip/merge/merge_parts.h", "MergeParts", params.out.dtype}, 0, kernels::kMergePartsThreads},
      .basis = {host::device_for_path(device, path), params}};
  if (host::has_zero(params.lse.size)) return plan;
  const kernels::MergePartsArgs args = merge_args(params);
  plan.merge.workgroups = int64_t{ceil_div(args.rows, args.rows_per_workgroup())} * args.row_pieces.value;
  host::require_count("the number of workgroups", plan.merge.workgroups);
  return plan;
}

Explanation explain_merge(const MergeParams& params, const Device& device, KernelPath path) {
  const char* const reason = "a merge multiplies no matrices";
  return host::explain_plan(path, KernelPath::scalar, {reason, reason}, 0,
                            {plan_merge(params, device, path).merge});
}

void launch_merge(const MergeParams& params, const MergePlan& plan, void* /*workspace*/, Queue& queue) {
  check_launch(params, plan, queue.device());
  if (plan.merge.workgroups == 0) return;
  const kernels::MergePartsArgs args = merge_args(params);
  queue.launch(plan.merge, &args);
}

}  // namespace hipattn

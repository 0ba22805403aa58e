// Plans and launches a rotary embedding.
#include "hipattn/rotary.h"

#include "hip/rotary/args.h"
#include "host/attention/inputs.h"
#include "host/common/overlap.h"
#include "host/common/path_choice.h"
#include "host/common/plan_basis.h"
#include "host/rotary/checks.h"
#include "host/rotary/tables.h"

namespace hipattn {
namespace {

using host::CppApi;
using kernels::ceil_div;
using kernels::Divisor;

void check_launch(const RotaryParams& params, const RotaryPlan& plan, const Device& device) {
  const RotaryParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  check.input("x", planned.x, params.x);
  check.input("cos", planned.cos, params.cos);
  check.input("sin", planned.sin, params.sin);
  check.input("first_positions", planned.first_positions, params.first_positions);
  check.input("offsets", planned.offsets, params.offsets);
  check.input("out", planned.out, params.out);  // not as an output, which may never start where an input does

  using host::footprint_of;
  host::require_own_memory(
      {footprint_of("out", params.out)},
      {host::footprint_unless_same("x", params.x, params.out), footprint_of("cos", params.cos),
       footprint_of("sin", params.sin), footprint_of("first_positions", params.first_positions),
       footprint_of("offsets", params.offsets)});
}

// x must have an element. In place, the columns that are not rotated get no threads.
kernels::RotationArgs rotation_args(const RotaryParams& params, bool is_in_place) {
  const auto& [batch, tokens, heads, columns] = params.x.size;
  const int64_t pairs = params.cos.size[1], chunk = kernels::kChunkBytes / element_bytes(params.x.dtype);
  kernels::RotationArgs args{};
  args.x = host::heads_view(params.x);
  args.out = host::heads_view(params.out);
  args.tables = host::rotary_tables(params.cos, params.sin, params.interleaved);
  if (const auto& firsts = params.first_positions)
    args.first_positions = {firsts->data, firsts->stride[0], firsts->dtype};
  args.offsets = host::table_view<int32_t>(params.offsets);
  args.sequences = static_cast<int>(params.offsets ? params.offsets->size[0] - 1 : batch);
  args.rows = static_cast<int>(batch * tokens * heads);
  args.columns = static_cast<int>(columns);
  args.pairs = static_cast<int>(pairs);
  args.heads = Divisor::of(static_cast<int>(heads));
  args.tokens = Divisor::of(static_cast<int>(tokens));
  args.rotating_threads = static_cast<int>(ceil_div(pairs, chunk));
  const int64_t copied = is_in_place && pairs > 0 ? 0 : columns - 2 * pairs;
  args.row_threads = Divisor::of(args.rotating_threads + static_cast<int>(ceil_div(copied, 2 * chunk)));
  args.has_whole_chunks = args.tables.is_aligned && host::has_aligned_runs(params.x, 3) &&
                          host::has_aligned_runs(params.out, 3) && pairs % chunk == 0;
  args.conjugate = params.conjugate;
  return args;
}

int64_t workgroups_for(const kernels::RotationArgs& args) {
  return ceil_div<int64_t>(int64_t{args.rows} * args.row_threads.value, kernels::kRotationThreads);
}

}  // namespace

RotaryPlan plan_rotary(const RotaryParams& params, const Device& device, KernelPath path) {
  host::check_rotary_inputs(CppApi(), params);
  host::require_tensor("out", params.out, params.x.dtype, params.x.size);
  RotaryPlan plan{
      .rotation = {{"hip/rotary/rotation.h", "Rotation", params.x.dtype}, 0, kernels::kRotationThreads},
      .basis = {host::device_for_path(device, path), params}};
  if (host::has_zero(params.x.size)) return plan;
  plan.rotation.workgroups = workgroups_for(rotation_args(params, /*is_in_place=*/false));
  host::require_count("the number of workgroups", plan.rotation.workgroups);
  return plan;
}

Explanation explain_rotary(const RotaryParams& params, const Device& device, KernelPath path) {
  const char* const reason = "a rotary embedding multiplies no matrices";
  return host::explain_plan(path, KernelPath::scalar, {reason, reason}, 0,
                            {plan_rotary(params, device, path).rotation});
}

void launch_rotary(const RotaryParams& params, const RotaryPlan& plan, void* /*workspace*/, Queue& queue) {
  check_launch(params, plan, queue.device());
  if (plan.rotation.workgroups == 0) return;
  const kernels::RotationArgs args = rotation_args(params, params.out.data == params.x.data);
  Launch launch = plan.rotation;
  launch.workgroups = workgroups_for(args);
  queue.launch(launch, &args);
}

}  // namespace hipattn

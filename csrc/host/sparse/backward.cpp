// Plans and launches sparse attention's backward pass. hip/sparse/backward_args.h describes its kernels.
#include <algorithm>

#include "hip/sparse/backward_args.h"
#include "host/attention/inputs.h"
#include "host/sparse/checks.h"
#include "host/sparse/inputs.h"

namespace hipattn {
namespace {

using kernels::ceil_div;
using kernels::SparseBackwardArgs;
using Params = SparseAttentionBackwardParams;
using Plan = SparseAttentionBackwardPlan;

int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }
int64_t topk_of(const Params& params) { return params.indices ? params.indices->size[2] : 0; }

// In elements. A tile of keys, or a chunk of columns, is written whole.
int64_t weights_pitch(const Params& params) { return round_up(topk_of(params), 32); }
int64_t first_value_term(const Params& params) { return round_up(params.q.size[3], 8); }
int64_t terms_pitch(const Params& params) {
  return first_value_term(params) + (params.grad_v ? round_up(params.out.size[3], 8) : 0);
}

bool sums_keys(const Params& params) {
  return params.grad_k && params.k.size[0] * params.k.size[1] * params.k.size[2] * terms_pitch(params) > 0;
}

void check_params(const Params& params) {
  const auto& [batch, tokens, heads, head_size] = params.q.size;
  const int64_t value_size = params.out.size[3];
  host::check_sparse_inputs(host::CppApi(), params, value_size);
  host::require(!params.is_paged && !params.lengths && !params.extra_k && !params.skips_past_end,
                "there is no backward pass with pages, lengths, extra_k or skips_past_end");
  host::require_tensor("out", params.out, params.q.dtype, {batch, tokens, heads, value_size});
  host::require_tensor("grad_out", params.grad_out, params.q.dtype, params.out.size);
  host::check_saved_results(params.out, params.out_residual, params.softmax_state);
  if (params.grad_lse) host::require_tensor("grad_lse", *params.grad_lse, DType::f32, {batch, heads, tokens});
  if (params.grad_q) host::require_tensor("grad_q", *params.grad_q, params.q.dtype, params.q.size);
  host::require(params.grad_v ? params.grad_k.has_value() : !(params.grad_k && params.v),
                "grad_k and grad_v come together, unless grad_k alone serves keys that hold the values");
  if (params.grad_k) host::require_tensor("grad_k", *params.grad_k, params.q.dtype, params.k.size);
  if (params.grad_v) {
    host::require_tensor("grad_v", *params.grad_v, params.q.dtype,
                         {batch, params.k.size[1], params.k.size[2], value_size});
  }
  host::require(params.sinks || !params.grad_sinks, "grad_sinks needs sinks, which is not given");
  if (params.sinks && params.grad_sinks)
    host::require_tensor("grad_sinks", *params.grad_sinks, params.sinks->dtype, {heads});
}

void check_launch(const Params& params, const Plan& plan, const Device& device) {
  const Params& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_sparse_inputs(check, planned, params);
  check.input("out", planned.out, params.out);
  check.input("softmax_state", planned.softmax_state, params.softmax_state);
  check.input("out_residual", planned.out_residual, params.out_residual);
  check.input("grad_out", planned.grad_out, params.grad_out);
  check.input("grad_lse", planned.grad_lse, params.grad_lse);
  check.output("grad_sinks", planned.grad_sinks, params.grad_sinks);
  const auto check_rows = [&](const char* name, const auto& as_planned, const auto& gradient) {
    check.output(name, as_planned, gradient);
    if (gradient) host::require_contiguous_rows(name, *gradient);
  };
  check_rows("grad_q", planned.grad_q, params.grad_q);
  check_rows("grad_k", planned.grad_k, params.grad_k);
  check_rows("grad_v", planned.grad_v, params.grad_v);
  host::check_saved_layouts(params.out, params.out_residual, params.softmax_state);
}

// Returns the bytes of what grows with a chunk of `lists` tokens.
int64_t place_chunk(const Params& params, int64_t lists, host::WorkspaceParts& parts,
                    SparseBackwardArgs& args) {
  const int64_t before = parts.bytes(), element = element_bytes(params.q.dtype);
  args.weights = parts.take<char>({lists, 2, params.q.size[2], weights_pitch(params), element});
  args.terms = parts.take<char>({lists, topk_of(params), params.k.size[2], terms_pitch(params),
                                 element_bytes(kernels::term_type(params.q.dtype))});
  args.uses = parts.take<kernels::KeyUse>({lists, params.k.size[1]});
  return parts.bytes() - before;
}

// Returns the workspace's bytes.
int64_t place_workspace(const Params& params, const Plan& plan, void* workspace, SparseBackwardArgs& args) {
  const auto& [batch, tokens, heads, head_size] = params.q.size;
  host::WorkspaceParts parts(workspace);
  if (params.grad_sinks) args.sink_terms = parts.take<float>({batch, tokens, heads});
  if (!sums_keys(params)) return parts.bytes();
  place_chunk(params, int64_t{plan.chunk_batches} * plan.chunk_tokens, parts, args);
  if (plan.chunk_tokens < tokens)
    args.key_sums = parts.take<float>({params.k.size[1], params.k.size[2], terms_pitch(params)});
  return parts.bytes();
}

// The chunks are as even as they can be.
void choose_chunks(const Params& params, Plan& plan) {
  const int64_t batch = params.q.size[0], tokens = params.q.size[1];
  int64_t most_lists = host::kMaxCount;
  if (sums_keys(params)) {
    host::WorkspaceParts parts(nullptr);
    SparseBackwardArgs unused{};
    most_lists = std::max<int64_t>(1, params.chunk_bytes / place_chunk(params, 1, parts, unused));
  }
  const auto even = [](int64_t count, int64_t most) {
    return static_cast<int>(count == 0 ? 0 : ceil_div(count, ceil_div(count, most)));
  };
  plan.chunk_tokens = even(tokens, most_lists);
  plan.chunk_batches = even(batch, std::max<int64_t>(1, most_lists / std::max<int64_t>(1, tokens)));
}

kernels::SparseTiles tiles_of(const Params& params, const Plan& plan) {
  return kernels::sparse_tiles({plan.basis.device.family, plan.path, params.q.dtype},
                               host::sparse_size(params, params.out.size[3]), kernels::kGradientTiles);
}

// For a chunk, in order. Any may have no workgroups.
std::array<Launch, 5> chunk_launches(const Params& params, const Plan& plan, int64_t batches,
                                     int64_t tokens) {
  using host::product_of;
  const Device& device = plan.basis.device;
  const DType dtype = params.q.dtype;
  const kernels::SparseTiles tiles = tiles_of(params, plan);
  const int64_t lists = batches * tokens, keys = params.k.size[1], key_heads = params.k.size[2];
  const Launch queries{{"hip/sparse/query_gradients.h", "SparseQueryGradients", dtype, plan.path, tiles.size},
                       host::sparse_workgroups(params, device, lists, tiles.weight_rows),
                       tiles.threads(),
                       tiles.lds_bytes()};
  if (!sums_keys(params)) return {queries};

  const kernels::KeyTermTiles term_tiles{tiles.kind};
  const Launch terms{{"hip/sparse/key_terms.h", "SparseKeyTerms", dtype, plan.path},
                     product_of({lists, key_heads, ceil_div<int64_t>(topk_of(params), term_tiles.keys())}),
                     term_tiles.threads(),
                     term_tiles.lds_bytes()};

  constexpr int64_t kThreads = kernels::kKeyUsesThreads;
  const auto uses = [](int variant, int64_t workgroups) {
    return Launch{{"hip/sparse/key_uses.h", "SparseKeyUses", DType::f32, KernelPath::scalar, 0, variant},
                  workgroups,
                  kThreads};
  };
  const int64_t lanes = wave_size(device.family);
  const int64_t waves =
      product_of({batches, keys, key_heads,
                  ceil_div(terms_pitch(params) * element_bytes(dtype), lanes * kernels::kChunkBytes)});
  host::require_count("the number of wavefronts that sum the keys' gradients", waves);
  const Launch sums{{"hip/sparse/key_gradients.h", "SparseKeyGradients", dtype},
                    ceil_div(waves, kernels::kKeyGradientsThreads / lanes),
                    kernels::kKeyGradientsThreads};
  const Launch clear = uses(0, ceil_div(lists * keys, kThreads));
  if (params.q.size[2] == 0) return {queries, {}, clear, {}, sums};  // no head uses a key
  return {queries, terms, clear, uses(1, lists * ceil_div(topk_of(params), kThreads)), sums};
}

Launch sink_launch(const Params& params) {
  return {{"hip/sparse/sink_gradient.h", "SparseSinkGradient"},
          params.grad_sinks ? params.q.size[2] : 0,
          kernels::kSparseSinkThreads,
          kernels::kSparseSinkLdsBytes};
}

bool has_whole_steps(const Params& params, int group) {
  const auto has_whole_heads = [](const TensorView<4>& view) {
    return host::has_whole_chunks(view) && view.stride[2] <= kernels::kMaxWholeRowStride;
  };
  return group % kernels::KeyTermTiles::kHeads == 0 && has_whole_heads(params.q) &&
         has_whole_heads(params.grad_out) && weights_pitch(params) <= kernels::kMaxWholeRowStride;
}

SparseBackwardArgs backward_args(const Params& params, const Plan& plan, void* workspace) {
  const auto view_of = [](const auto& view) { return view ? host::heads_view(*view) : kernels::HeadsView{}; };
  SparseBackwardArgs args{};
  args.inputs =
      host::sparse_args(params, plan.basis.device, params.out.size[3], 0, tiles_of(params, plan).weight_rows);
  args.out = host::heads_view(params.out);
  args.grad_out = host::heads_view(params.grad_out);
  if (params.grad_lse) args.grad_lse = host::heads_first_view(*params.grad_lse);
  args.out_residual = view_of(params.out_residual).data;
  args.softmax_state = static_cast<const kernels::SoftmaxState*>(params.softmax_state.data);
  args.grad_q = view_of(params.grad_q);
  args.grad_k = view_of(params.grad_k);
  args.grad_v = view_of(params.grad_v);
  if (params.grad_sinks) args.grad_sinks = host::heads_first_view(*params.grad_sinks);
  args.weights_pitch = static_cast<int>(weights_pitch(params));
  args.terms_pitch = static_cast<int>(terms_pitch(params));
  args.first_value_term = static_cast<int>(first_value_term(params));
  args.has_whole_steps = has_whole_steps(params, args.inputs.group.value);
  place_workspace(params, plan, workspace, args);
  return args;
}

}  // namespace

Plan plan_sparse_attention_backward(const Params& params, const Device& device, KernelPath path) {
  check_params(params);
  Plan plan{.basis = {host::device_for_path(device, path), params}};
  plan.path =
      host::choose_path("sparse_attention_backward", path, host::sparse_obstacles(params, device), device);
  choose_chunks(params, plan);
  SparseBackwardArgs unused{};
  plan.workspace_bytes = place_workspace(params, plan, nullptr, unused);
  for (const Launch& launch : chunk_launches(params, plan, plan.chunk_batches, plan.chunk_tokens))
    host::require_count("the number of workgroups", launch.workgroups);
  return plan;
}

Explanation explain_sparse_attention_backward(const Params& params, const Device& device, KernelPath path) {
  const Plan plan = plan_sparse_attention_backward(params, device, path);
  const auto [queries, terms, clear, enter, sums] =
      chunk_launches(params, plan, plan.chunk_batches, plan.chunk_tokens);
  Explanation explanation =
      host::explain_plan(path, plan.path, host::sparse_obstacles(params, device), plan.workspace_bytes,
                         {queries, terms, clear, enter, sums, sink_launch(params)});
  const kernels::SparseTiles tiles = tiles_of(params, plan);
  explanation.tiles = {{"rows", tiles.weight_rows},
                       {"keys", tiles.keys},
                       {"chunk_tokens", int64_t{plan.chunk_batches} * plan.chunk_tokens}};
  return explanation;
}

void launch_sparse_attention_backward(const Params& params, const Plan& plan, void* workspace, Queue& queue) {
  check_launch(params, plan, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  SparseBackwardArgs args = backward_args(params, plan, workspace);
  const auto run = [&](const Launch& launch) {
    if (launch.workgroups > 0) queue.launch(launch, &args);
  };
  kernels::TokenChunk& chunk = args.chunk;
  for (chunk.first_batch = 0; chunk.first_batch < args.inputs.batch; chunk.first_batch += chunk.batches) {
    chunk.batches = std::min(plan.chunk_batches, args.inputs.batch - chunk.first_batch);
    chunk.first_token = 0;
    do {  // with no tokens, the keys' gradients are still to be cleared
      chunk.tokens = std::min(plan.chunk_tokens, args.inputs.tokens - chunk.first_token);
      args.inputs.pieces = chunk.batches * chunk.tokens;
      for (const Launch& launch : chunk_launches(params, plan, chunk.batches, chunk.tokens)) run(launch);
      chunk.first_token += chunk.tokens;
    } while (chunk.first_token < args.inputs.tokens);
  }
  run(sink_launch(params));
}

}  // namespace hipattn

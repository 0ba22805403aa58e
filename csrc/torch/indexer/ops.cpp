// torch.ops.hipattn.indexer_scores. Paged keys have a composite of their own over the same private op.
#include "hipattn/indexer.h"

#include "host/indexer/checks.h"
#include "torch/common/call.h"
#include "torch/common/dispatch.h"
#include "torch/indexer/packed_cache.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::SymInt;
using OptionalCount = std::optional<SymInt>;
using OptionalType = std::optional<at::ScalarType>;

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor indexer_kernel(const Tensor& q, const Tensor& k, const Tensor& weights, double scale, bool causal,
                      SymInt pos0, int64_t ratio, const OptionalTensor& k_start, const OptionalTensor& k_end,
                      const OptionalTensor& k_scale, bool round_to_half, bool use_fast_accum,
                      const OptionalTensor& block_table, const OptionalTensor& positions, SymInt paged_keys,
                      OptionalType packed_dtype, OptionalCount topk, bool sorted, bool shuffled,
                      std::string_view path) {
  const Call call(topk ? "indexer_topk" : "indexer_scores", "q", q);
  IndexerInputs inputs;
  inputs.q = call.view<4>("q", q);
  if (packed_dtype) {
    check_packed_cache(TorchApi{"q", q}, k, k_scale);
    view_packed_cache(inputs, call, k, *packed_dtype);
  } else {
    inputs.k = call.view<3>("k", k);
    inputs.k_scale = call.view<2>("k_scale", k_scale);
  }
  inputs.weights = call.view<3>("weights", weights);
  inputs.scale = static_cast<float>(scale);
  inputs.round_to_half = round_to_half;
  inputs.use_fast_accum = use_fast_accum;
  inputs.causal = causal;
  inputs.pos0 = pos0.expect_int();
  inputs.ratio = ratio;
  inputs.positions = call.view<1>("positions", positions);
  inputs.k_start = call.view<2>("k_start", k_start);
  inputs.k_end = call.view<2>("k_end", k_end);
  inputs.block_table = call.view<2>("block_table", block_table);
  inputs.paged_keys = paged_keys.expect_int();
  inputs.is_shuffled = shuffled;

  const int64_t keys = block_table ? inputs.paged_keys : k.size(1);
  Tensor out =
      call.output({q.size(0), q.size(1), topk ? topk->expect_int() : keys}, topk ? at::kInt : at::kFloat);
  if (topk) {
    IndexerTopkParams params{inputs, call.view<3>("out", out)};
    params.sorted = sorted;
    call.run(params, path_named(path), plan_indexer_topk, explain_indexer_topk, launch_indexer_topk);
  } else {
    call.run(IndexerScoresParams{inputs, call.view<3>("out", out)}, path_named(path), plan_indexer_scores,
             explain_indexer_scores, launch_indexer_scores);
  }
  return out;
}

const auto& private_op() {
  static const auto op = find_op<decltype(indexer_kernel)>("hipattn::_indexer_scores");
  return op;
}

// With `topk`, it serves hipattn.indexer_topk.
Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights, double scale, bool causal,
                      SymInt pos0, int64_t ratio, const OptionalTensor& k_start, const OptionalTensor& k_end,
                      const OptionalTensor& k_scale, bool round_to_half, bool use_fast_accum,
                      OptionalCount topk, bool sorted, OptionalPath path) {
  const TorchApi api{"q", q};
  const auto queries = api.operand("q", q);
  host::check_indexer_queries(queries, api.operand("weights", weights));
  host::check_indexer_keys(api.operand("k", k), api.operand("k_scale", k_scale), queries, /*is_paged=*/false);
  host::check_key_bounds(api.operand("k_start", k_start), queries);
  host::check_key_bounds(api.operand("k_end", k_end), queries);
  host::check_indexer_numbers(scale, ratio, host::known(pos0));
  if (topk) host::check_row_length("topk", "topk", *topk);
  return private_op().call(q, k, weights, scale, causal, std::move(pos0), ratio, k_start, k_end, k_scale,
                           round_to_half, use_fast_accum, std::nullopt, std::nullopt, 0, std::nullopt, topk,
                           sorted, /*shuffled=*/false, resolve_path(path));
}

Tensor paged_indexer(const Tensor& q, const Tensor& k_cache, const Tensor& weights, const Tensor& block_table,
                     const Tensor& seqlens_k, OptionalCount topk, double scale, const OptionalTensor& k_scale,
                     OptionalCount max_keys, bool round_to_half, bool use_fast_accum, bool shuffled,
                     bool sorted, OptionalPath path) {
  const TorchApi api{"q", q};
  const auto queries = api.operand("q", q);
  host::check_indexer_queries(queries, api.operand("weights", weights));
  const auto cache = api.operand("k_cache", k_cache);
  OptionalType packed_dtype;
  if (k_cache.dim() == 4) {
    check_packed_cache(api, k_cache, k_scale);
    packed_dtype = (k_cache.scalar_type() == at::kByte ? q : k_cache).scalar_type();
  } else {
    host::require(k_cache.scalar_type() != at::kByte,
                  "a uint8 k_cache must be packed, as [pages, page size, 1, head size + 4], but has shape ",
                  k_cache.sym_sizes());
    host::check_indexer_keys(cache, api.operand("k_scale", k_scale), queries, /*is_paged=*/true);
  }
  if (shuffled) host::check_shuffled_keys(cache, queries);
  host::check_indexer_table(api.operand("block_table", block_table), cache, queries);
  const auto lengths = api.operand("seqlens_k", seqlens_k);
  host::check_key_bounds(lengths, queries, /*per_token=*/lengths.rank() > 1);
  host::check_indexer_numbers(scale, /*ratio=*/1, /*pos0=*/0);
  if (topk) host::check_row_length("topk", "topk", *topk);
  const SymInt keys = max_keys.value_or(block_table.sym_size(1) * k_cache.sym_size(1));
  host::check_row_length("max_keys", "the number of keys", keys);

  // With one length for each sequence, its tokens stand at its end, and are causal.
  const bool causal = seqlens_k.dim() == 1;
  const OptionalTensor none;
  return private_op().call(q, k_cache, weights, scale, causal, -q.sym_size(1), 1, none,
                           causal ? none : seqlens_k, k_scale, round_to_half, use_fast_accum, block_table,
                           causal ? seqlens_k : none, keys, packed_dtype, topk, sorted, shuffled,
                           resolve_path(path));
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  define_op(library,
            "indexer_scores(Tensor q, Tensor k, Tensor weights, float scale=1.0, bool causal=False, "
            "SymInt pos0=0, int ratio=1, Tensor? k_start=None, Tensor? k_end=None, Tensor? k_scale=None, "
            "bool round_to_half=False, bool use_fast_accum=False, *, SymInt? _topk=None, "
            "bool _sorted=True, str? _path=None) -> Tensor");
  library.impl("indexer_scores", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(indexer_scores));
  define_op(
      library,
      "_paged_indexer(Tensor q, Tensor k_cache, Tensor weights, Tensor block_table, Tensor seqlens_k, "
      "SymInt? topk, float scale, Tensor? k_scale, SymInt? max_keys, bool round_to_half, "
      "bool use_fast_accum=False, bool shuffled=False, bool sorted=True, *, str? _path=None) -> Tensor");
  library.impl("_paged_indexer", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(paged_indexer));
  // Autocast leaves the weights as they are: the kernels keep them in fp32.
  for (const char* name : {"indexer_scores", "_paged_indexer"}) register_autocast(library, name, 2);

  define_op(
      library,
      "_indexer_scores(Tensor q, Tensor k, Tensor weights, float scale, bool causal, SymInt pos0, int ratio, "
      "Tensor? k_start, Tensor? k_end, Tensor? k_scale, bool round_to_half, bool use_fast_accum, "
      "Tensor? block_table, Tensor? positions, SymInt paged_keys, ScalarType? packed_dtype, SymInt? topk, "
      "bool sorted, bool shuffled, str path) -> Tensor");
  library.impl("_indexer_scores", c10::DispatchKey::CUDA, TORCH_FN(indexer_kernel));
  register_autograd_shortcut(library, "_indexer_scores");
}

}  // namespace hipattn::ops

// The ops below hipattn.sparse_indexer_scores, and the backward of both kinds of scores.
// `_sparse_indexer_scores` has the part of a public op, and calls `_listed_scores`.
#include "hipattn/indexer_training.h"

#include <tuple>

#include "host/indexer/checks.h"
#include "torch/common/call.h"
#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

IndexerInputs trained_inputs(const Call& call, const Tensor& q, const Tensor& k, const Tensor& weights,
                             double scale, const OptionalTensor& k_scale) {
  return {call.view<4>("q", q), call.view<3>("k", k), call.view<3>("weights", weights),
          call.view<2>("k_scale", k_scale), static_cast<float>(scale)};
}

Tensor listed_scores_kernel(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& indices,
                            double scale, const OptionalTensor& k_scale, std::string_view path) {
  const Call call("sparse_indexer_scores", "q", q);
  SparseIndexerParams params{
      trained_inputs(call, q, k, weights, scale, k_scale), call.view<3>("indices", indices), {}};
  Tensor out = call.output(indices.sizes(), at::kFloat);
  params.out = call.view<3>("out", out);
  call.run(params, path_named(path), plan_sparse_indexer_scores, explain_sparse_indexer_scores,
           launch_sparse_indexer_scores);
  return out;
}

Tensor sparse_indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& indices,
                             double scale, const OptionalTensor& k_scale, OptionalPath path) {
  const TorchApi api{"q", q};
  const auto queries = api.operand("q", q);
  host::check_indexer_queries(queries, api.operand("weights", weights));
  host::check_indexer_lists(api.operand("indices", indices), queries);
  host::check_indexer_keys(api.operand("k", k), api.operand("k_scale", k_scale), queries, /*is_paged=*/false);
  host::check_indexer_numbers(scale, /*ratio=*/1, /*pos0=*/0);
  static const auto op = find_op<decltype(listed_scores_kernel)>("hipattn::_listed_scores");
  return op.call(q, k, weights, indices, scale, k_scale, resolve_path(path));
}

// A gradient that is not wanted has the shape [0].
std::tuple<Tensor, Tensor, Tensor> indexer_backward_kernel(
    const Tensor& grad, const OptionalTensor& indices, std::array<bool, 3> wanted, const Tensor& q,
    const Tensor& k, const Tensor& weights, double scale, bool causal, int64_t pos0, int64_t ratio,
    const OptionalTensor& k_start, const OptionalTensor& k_end, const OptionalTensor& k_scale,
    std::string_view path) {
  const Call call("indexer_backward", "q", q);
  IndexerBackwardParams params{trained_inputs(call, q, k, weights, scale, k_scale),
                               call.view<3>("indices", indices), call.view<3>("grad_out", grad)};
  params.causal = causal;
  params.pos0 = pos0;
  params.ratio = ratio;
  params.k_start = call.view<2>("k_start", k_start);
  params.k_end = call.view<2>("k_end", k_end);
  const auto gradient_of = [&](const Tensor& input, bool is_wanted) {
    return is_wanted ? call.output(input.sizes(), input.scalar_type())
                     : call.output({0}, input.scalar_type());
  };
  Tensor grad_q = gradient_of(q, wanted[0]);
  Tensor grad_k = gradient_of(k, wanted[1]);
  Tensor grad_weights = gradient_of(weights, wanted[2]);
  if (wanted[0]) params.grad_q = call.view<4>("grad_q", grad_q);
  if (wanted[1]) params.grad_k = call.view<3>("grad_k", grad_k);
  if (wanted[2]) params.grad_weights = call.view<3>("grad_weights", grad_weights);
  call.run(params, path_named(path), plan_indexer_backward, explain_indexer_backward,
           launch_indexer_backward);
  return {std::move(grad_q), std::move(grad_k), std::move(grad_weights)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const char* const listed =
      "(Tensor q, Tensor k, Tensor weights, Tensor indices, float scale, Tensor? k_scale, ";
  define_op(library, host::join("_sparse_indexer_scores", listed, "*, str? _path=None) -> Tensor"));
  library.impl("_sparse_indexer_scores", c10::DispatchKey::CompositeImplicitAutograd,
               TORCH_FN(sparse_indexer_scores));
  register_autocast(library, "_sparse_indexer_scores", 2);

  define_op(library, host::join("_listed_scores", listed, "str path) -> Tensor"));
  library.impl("_listed_scores", c10::DispatchKey::CUDA, TORCH_FN(listed_scores_kernel));
  register_autograd_shortcut(library, "_listed_scores");

  define_op(
      library,
      "_indexer_backward(Tensor grad, Tensor? indices, bool[3] wanted, Tensor q, Tensor k, Tensor weights, "
      "float scale, bool causal, SymInt pos0, int ratio, Tensor? k_start, Tensor? k_end, Tensor? k_scale, "
      "str path) -> (Tensor, Tensor, Tensor)");
  library.impl("_indexer_backward", c10::DispatchKey::CUDA, TORCH_FN(indexer_backward_kernel));
  register_autograd_shortcut(library, "_indexer_backward");
}

}  // namespace hipattn::ops

// The ops below hipattn.merge_attention. `_merge_attention` and `_merge_attention_out` have the part of
// public ops, and call `_merge_parts` and `_merge_parts_into`. Those that write `out` return only lse, as
// torch.compile takes no custom op that returns an input.
#include "hipattn/merge.h"

#include <tuple>

#include "host/merge/checks.h"
#include "torch/common/call.h"
#include "torch/common/dispatch.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

at::ScalarType merged_type(const Tensor& out_a, const Tensor& out_b) {
  return c10::promoteTypes(out_a.scalar_type(), out_b.scalar_type());
}

// Returns lse. Packed sequences are one batch.
Tensor run_merge(const Call& call, const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                 const Tensor& lse_b, const Tensor& out, std::string_view path) {
  const std::array<int64_t, 4> size{out_a.dim() == 4 ? out_a.size(0) : 1, out_a.size(-3), out_a.size(-2),
                                    out_a.size(-1)};
  const std::array<int64_t, 3> lse_size{size[0], size[2], size[1]};
  Tensor lse = call.output(lse_a.sizes(), at::kFloat);
  const MergeParams params{
      call.broadcast_view<4>("out_a", out_a, size),     call.broadcast_view<4>("out_b", out_b, size),
      call.broadcast_view<3>("lse_a", lse_a, lse_size), call.broadcast_view<3>("lse_b", lse_b, lse_size),
      call.broadcast_view<4>("out", out, size),         call.broadcast_view<3>("lse", lse, lse_size)};
  call.run(params, path_named(path), plan_merge, explain_merge, launch_merge);
  return lse;
}

std::tuple<Tensor, Tensor> merge_kernel(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                                        const Tensor& lse_b, std::string_view path) {
  const Call call("merge_attention", "out_a", out_a);
  Tensor out = call.output(out_a.sizes(), merged_type(out_a, out_b));
  Tensor lse = run_merge(call, out_a, lse_a, out_b, lse_b, out, path);
  return {std::move(out), std::move(lse)};
}

Tensor merge_into_kernel(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b, const Tensor& lse_b,
                         const Tensor& out, std::string_view path) {
  const Call call("merge_attention", "out_a", out_a);
  // A tensor that shares its memory until it is written gets its own here.
  out.mutable_data_ptr();
  return run_merge(call, out_a, lse_a, out_b, lse_b, out, path);
}

// Returns out_a as an operand.
host::Operand<TorchApi> check_parts(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                                    const Tensor& lse_b) {
  const TorchApi api{"out_a", out_a};
  const auto first = api.operand("out_a", out_a);
  host::check_merge_parts(first, api.operand("lse_a", lse_a), api.operand("out_b", out_b),
                          api.operand("lse_b", lse_b));
  return first;
}

std::tuple<Tensor, Tensor> merge_attention(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                                           const Tensor& lse_b, OptionalPath path) {
  check_parts(out_a, lse_a, out_b, lse_b);
  static const auto op = find_op<decltype(merge_kernel)>("hipattn::_merge_parts");
  return op.call(out_a, lse_a, out_b, lse_b, resolve_path(path));
}

Tensor merge_attention_out(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b, const Tensor& lse_b,
                           const Tensor& out, OptionalPath path) {
  const auto first = check_parts(out_a, lse_a, out_b, lse_b);
  host::check_merged_out(TorchApi{"out_a", out_a}.operand("out", out), first,
                         TypeName(merged_type(out_a, out_b)));
  static const auto op = find_op<decltype(merge_into_kernel)>("hipattn::_merge_parts_into");
  Tensor lse = op.call(out_a, lse_a, out_b, lse_b, out, resolve_path(path));
  note_written(out);
  return lse;
}

void refuse_out_with_gradients(const BoxedCall& call) {
  for (const char* name : {"out", "out_a", "lse_a", "out_b", "lse_b"}) {
    host::require(!call.argument(name).toTensor().requires_grad(), "a call with out= has no gradient, but ",
                  name, " requires grad. Leave out out=, or use torch.no_grad().");
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const char* const parts = "(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, ";
  const auto composite = c10::DispatchKey::CompositeImplicitAutograd;
  define_op(library,
            host::join("_merge_attention", parts, "*, str? _path=None) -> (Tensor out, Tensor lse)"));
  library.impl("_merge_attention", composite, TORCH_FN(merge_attention));
  define_op(library,
            host::join("_merge_attention_out", parts, "Tensor(out!) out, *, str? _path=None) -> Tensor"));
  library.impl("_merge_attention_out", composite, TORCH_FN(merge_attention_out));

  define_op(library, host::join("_merge_parts", parts, "str path) -> (Tensor out, Tensor lse)"));
  library.impl("_merge_parts", c10::DispatchKey::CUDA, TORCH_FN(merge_kernel));
  register_autograd_shortcut(library, "_merge_parts");
  define_op(library, host::join("_merge_parts_into", parts, "Tensor(out!) out, str path) -> Tensor"));
  library.impl("_merge_parts_into", c10::DispatchKey::CUDA, TORCH_FN(merge_into_kernel));
  register_autograd(library, "_merge_parts_into", refuse_out_with_gradients);
}

}  // namespace hipattn::ops

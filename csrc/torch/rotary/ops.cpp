// The ops below hipattn.apply_rotary. `_apply_rotary` and `_apply_rotary_` have the part of public ops, and
// call `_rotate` and `_rotate_`.
#include "hipattn/rotary.h"

#include <tuple>

#include "host/rotary/checks.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

struct RotaryArguments : ArgumentStruct {
  Tensor x, cos, sin;
  OptionalTensor first_positions, offsets;
  bool interleaved = false, conjugate = false;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("x", x);
    visit("cos", cos);
    visit("sin", sin);
    visit("seqlen_offsets", first_positions);
    visit("cu_seqlens", offsets);
    visit("interleaved", interleaved);
    visit("conjugate", conjugate);
  }
};

void run_rotation(const Call& call, const RotaryArguments& inputs, const Tensor& out,
                  const std::string& path) {
  const Tensor& x = inputs.x;
  const std::array<int64_t, 4> size{x.dim() == 4 ? x.size(0) : 1, x.size(-3), x.size(-2), x.size(-1)};
  const RotaryParams params{call.broadcast_view<4>("x", x, size),
                            call.view<2>("cos", inputs.cos),
                            call.view<2>("sin", inputs.sin),
                            inputs.interleaved,
                            inputs.conjugate,
                            call.view<1>("seqlen_offsets", inputs.first_positions),
                            call.view<1>("cu_seqlens", inputs.offsets),
                            call.broadcast_view<4>("out", out, size)};
  call.run(params, path_named(path), plan_rotary, explain_rotary, launch_rotary);
}

std::tuple<Tensor> rotate(const RotaryArguments& inputs, const std::string& path) {
  const Call call("apply_rotary", "x", inputs.x);
  Tensor out = call.output(inputs.x.sizes(), inputs.x.scalar_type());
  run_rotation(call, inputs, out, path);
  return {std::move(out)};
}

std::tuple<> rotate_in_place(const RotaryArguments& inputs, const std::string& path) {
  const Call call("apply_rotary", "x", inputs.x);
  inputs.x.mutable_data_ptr();  // one that shares its memory until it is written gets its own here
  run_rotation(call, inputs, inputs.x, path);
  return {};
}

std::tuple<Tensor> apply_rotary(RotaryArguments&& inputs, const std::optional<std::string>& path) {
  static const c10::OperatorHandle op = find_op("hipattn::_rotate");
  host::check_rotary_inputs(TorchApi{"x", inputs.x}, inputs);
  return {call_op(op, std::move(inputs), resolve_path(path))[0].toTensor()};
}

std::tuple<> apply_rotary_in_place(RotaryArguments&& inputs, const std::optional<std::string>& path) {
  static const c10::OperatorHandle op = find_op("hipattn::_rotate_");
  const Tensor x = inputs.x;
  host::check_rotary_inputs(TorchApi{"x", x}, inputs);
  call_op(op, std::move(inputs), resolve_path(path));
  note_written(x);
  return {};
}

void refuse_gradient_in_place(const BoxedCall& /*call*/) {
  host::refuse(
      "a rotation in place has no gradient, but an input requires grad. Leave out inplace=, or use "
      "torch.no_grad().");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  const std::string read = "(" + schema_of<RotaryArguments>(),
                    written = "(" + schema_of<RotaryArguments>({"", "", {"x"}});
  define_op(library, "_apply_rotary" + read + ", *, str? _path=None) -> Tensor");
  register_kernel(library, "_apply_rotary", kComposite, apply_rotary);
  define_op(library, "_apply_rotary_" + written + ", *, str? _path=None) -> ()");
  register_kernel(library, "_apply_rotary_", kComposite, apply_rotary_in_place);

  define_op(library, "_rotate" + read + ", str path) -> Tensor");
  register_kernel(library, "_rotate", c10::DispatchKey::CUDA, rotate);
  register_autograd_shortcut(library, "_rotate");
  define_op(library, "_rotate_" + written + ", str path) -> ()");
  register_kernel(library, "_rotate_", c10::DispatchKey::CUDA, rotate_in_place);
  register_autograd(library, "_rotate_", refuse_gradient_in_place);
}

}  // namespace hipattn::ops

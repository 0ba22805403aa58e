// Attention against the double reference. attention_*_kernels.hip list the kernels that these shapes reach.
#include <algorithm>
#include <cmath>
#include <utility>

#include "hipattn/attention_backward.h"
#include "host/common/tuning.h"
#include "kernels/attention_reference.h"
#include "support/support.h"

namespace hipattn::test {
namespace {

// 16-bit results are rounded once, and so is each term of their sums. fp32 also sees the sums' own error.
Tolerance tolerance_for(DType dtype, const Values& expected) {
  return {(dtype == DType::f32 ? 16 : 1) * epsilon(dtype) * largest_magnitude(expected), 0};
}

class AttentionRun {
 public:
  explicit AttentionRun(const AttentionCase& shape) : AttentionRun(shape, random_attention_values(shape)) {}

  // Plans for a device of one compute unit, so that the kernels chosen are the same on every device.
  AttentionRun(const AttentionCase& shape, AttentionValues values)
      : shape_(shape), values_(std::move(values)), expected_(reference_attention(shape, values_)) {
    device_.compute_units = 1;
    device_.is_specialized = false;
    const int64_t batch = shape.batch;
    inputs_.q = filled<4>(shape.dtype, {batch, shape.queries, shape.heads, shape.head_size}, values_.q);
    inputs_.k = filled<4>(shape.dtype, {batch, shape.keys, shape.key_heads, shape.head_size}, values_.k);
    inputs_.v = filled<4>(shape.dtype, {batch, shape.keys, shape.key_heads, shape.value_size}, values_.v);
    inputs_.scale = static_cast<float>(shape.scale);
    inputs_.window_left = shape.window_left;
    inputs_.window_right = shape.window_right;
    inputs_.softcap = static_cast<float>(shape.softcap);
    if (shape.dropout > 0) {
      inputs_.dropout = static_cast<float>(shape.dropout);
      inputs_.dropout_seed =
          filled<1>(DType::i64, {2}, {1.0 * shape.dropout_key, 1.0 * shape.dropout_stream});
    }
    if (!shape.key_lengths.empty()) {
      inputs_.seqlens_k =
          filled<1>(DType::i32, {batch}, Values(shape.key_lengths.begin(), shape.key_lengths.end()));
    }
    if (!shape.bias.empty()) {
      inputs_.mask =
          over_batch(filled<4>(DType::f32, {1, shape.heads, shape.queries, shape.keys}, shape.bias));
    }
    if (!shape.slopes.empty())
      inputs_.alibi_slopes = over_batch(filled<2>(DType::f32, {1, shape.heads}, shape.slopes));
    if (!shape.sinks.empty()) inputs_.sinks = filled<1>(DType::f32, {shape.heads}, shape.sinks);
  }

  // Has Hopper's own kernels take the next checks, if the device has them.
  bool turn_to_hopper() { return device_.is_specialized = test_queue().device().is_specialized; }

  void tune(const host::NamedChoices& choices) { device_ = host::with_choices(device_, choices); }

  void lay_along_positions() {
    inputs_.q = along_positions(inputs_.q.size, values_.q);
    inputs_.k = along_positions(inputs_.k.size, values_.k);
    inputs_.v = along_positions(inputs_.v.size, values_.v);
  }

  // The kernels find NaN at this key of every sequence, and the reference does not.
  void spoil_key(int key) {
    for (const auto& [view, clean] : {std::pair(&inputs_.k, &values_.k), {&inputs_.v, &values_.v}}) {
      const int64_t row = view->size[2] * view->size[3];
      for (int64_t batch = 0; batch < shape_.batch; ++batch)
        std::fill_n(clean->begin() + (batch * shape_.keys + key) * row, row, NAN);
      *view = filled<4>(shape_.dtype, view->size, *clean);
    }
  }

  // Makes the batch of one a packed sequence whose keys reach past their tensor.
  void pack_with_bad_offsets() {
    inputs_.offsets_q = filled<1>(DType::i32, {2}, {0, 1.0 * shape_.queries});
    inputs_.offsets_k = filled<1>(DType::i32, {2}, {0, shape_.keys + 1.0});
    for (Values* result :
         {&expected_.out, &expected_.lse, &expected_.grad_q, &expected_.grad_k, &expected_.grad_v})
      std::fill(result->begin(), result->end(), NAN);
  }

  AttentionPlan check_forward(int key_splits = 1) {
    static_cast<AttentionInputs&>(forward_) = inputs_;
    forward_.key_splits = key_splits;
    forward_.out =
        unwritten<4>(shape_.dtype, {shape_.batch, shape_.queries, shape_.heads, shape_.value_size});
    forward_.lse = unwritten<3>(DType::f32, {shape_.batch, shape_.heads, shape_.queries});
    forward_.softmax_state = unwritten<4>(DType::f32, {shape_.batch, shape_.heads, shape_.queries, 2});
    if (shape_.dtype != DType::f32) forward_.out_residual = unwritten<4>(shape_.dtype, forward_.out.size);
    const AttentionPlan plan = plan_attention(forward_, device_);
    launch_attention(forward_, plan, Buffer::workspace(plan.workspace_bytes).data(), test_queue());
    CHECK_CLOSE(download(forward_.out.data), expected_.out, tolerance_for(shape_.dtype, expected_.out));
    CHECK_CLOSE(download(forward_.lse.data), expected_.lse, tolerance_for(DType::f32, expected_.lse));
    return plan;
  }

  // After check_forward. The mask's own gradient takes a kernel that only some types have here.
  AttentionBackwardPlan check_backward(bool with_mask_gradient = true) {
    AttentionBackwardParams params;
    static_cast<AttentionInputs&>(params) = inputs_;
    params.out = forward_.out;
    params.out_residual = forward_.out_residual;
    params.softmax_state = forward_.softmax_state.value_or(TensorView<4>{});
    params.grad_out = filled<4>(shape_.dtype, forward_.out.size, values_.grad_out);
    params.grad_lse = filled<3>(DType::f32, forward_.lse.size, values_.grad_lse);
    std::vector<std::pair<const void*, const Values*>> gradients;
    const auto expect = [&](const auto& view, const Values& expected) {
      gradients.emplace_back(view.data, &expected);
      return view;
    };
    params.grad_q = expect(unwritten<4>(shape_.dtype, inputs_.q.size), expected_.grad_q);
    params.grad_k = expect(unwritten<4>(shape_.dtype, inputs_.k.size), expected_.grad_k);
    params.grad_v = expect(unwritten<4>(shape_.dtype, inputs_.v.size), expected_.grad_v);
    if (inputs_.mask && with_mask_gradient)
      params.grad_mask = expect(unwritten<4>(DType::f32, {1, shape_.heads, shape_.queries, shape_.keys}),
                                expected_.grad_bias);
    if (inputs_.sinks)
      params.grad_sinks = expect(unwritten<1>(DType::f32, {shape_.heads}), expected_.grad_sinks);

    AttentionBackwardPlan plan = plan_attention_backward(params, device_);
    launch_attention_backward(params, plan, Buffer::workspace(plan.workspace_bytes).data(), test_queue());
    for (const auto& gradient : gradients) {
      CHECK_CLOSE(download(gradient.first), *gradient.second, tolerance_for(shape_.dtype, *gradient.second));
    }
    return plan;
  }

 private:
  template <int Rank>
  TensorView<Rank> unwritten(DType dtype, const std::array<int64_t, Rank>& size) {
    return buffers_.emplace_back(dtype, dense_view<Rank>(nullptr, dtype, size).numel())
        .template view<Rank>(size);
  }

  template <int Rank>
  TensorView<Rank> filled(DType dtype, const std::array<int64_t, Rank>& size, const Values& values) {
    return buffers_.emplace_back(dtype, values).template view<Rank>(size);
  }

  TensorView<4> along_positions(const std::array<int64_t, 4>& size, const Values& values) {
    const int64_t positions = size[1], lines = size[2] * size[3];
    Values moved(values.size());
    for (int64_t i = 0; i < size[0] * positions * lines; ++i)
      moved[(i / (positions * lines) * lines + i % lines) * positions + i / lines % positions] = values[i];
    TensorView<4> view = filled<4>(shape_.dtype, size, moved);
    view.stride = {lines * positions, 1, size[3] * positions, positions};
    return view;
  }

  template <int Rank>
  TensorView<Rank> over_batch(TensorView<Rank> view) const {
    view.size[0] = shape_.batch;
    view.stride[0] = 0;
    return view;
  }

  Values download(const void* data) const {
    for (const Buffer& buffer : buffers_) {
      if (buffer.data() == data) return buffer.download();
    }
    return {};
  }

  AttentionCase shape_;
  AttentionValues values_;
  AttentionResults expected_;
  Device device_ = test_queue().device();
  std::vector<Buffer> buffers_;
  AttentionInputs inputs_;
  AttentionParams forward_;
};

AttentionCase shaped(DType dtype, int batch, int heads, int key_heads, int queries, int keys, int head_size,
                     int value_size) {
  AttentionCase shape;
  shape.dtype = dtype;
  shape.batch = batch;
  shape.heads = heads;
  shape.key_heads = key_heads;
  shape.queries = queries;
  shape.keys = keys;
  shape.head_size = head_size;
  shape.value_size = value_size;
  return shape;
}

TEST_CASE("attention: tall causal tiles with packed heads, through the inner loop") {
  AttentionCase shape = shaped(DType::bf16, 1, 2, 1, 125, 270, 128, 128);
  shape.window_right = 0;
  AttentionRun run(shape);
  const AttentionPlan plan = run.check_forward();
  CHECK(plan.forward.kernel.variant == (plan.path == KernelPath::matrix ? 1 : 0));
  run.check_backward();
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward().forward.kernel) == "HopperAttentionForward<bf16, matrix, 128, 2>");
  run.check_backward();
}

TEST_CASE("attention: CDNA's pipeline in each shape of workgroup, with ragged keys and any layout") {
  if (!is_cdna(test_queue().device().family)) return;
  const auto check = [](AttentionCase shape, double scale, bool also_transposed) {
    shape.scale = scale;
    AttentionRun run(shape);
    CHECK(run.check_forward().forward.kernel.variant == 1);
    if (!also_transposed) return;
    run.lay_along_positions();
    run.check_forward();
  };
  AttentionCase windowed = shaped(DType::bf16, 1, 2, 1, 90, 150, 128, 120);
  windowed.window_left = 70;
  windowed.window_right = 0;
  check(windowed, 0.1, false);
  // These scales raise the softmax often.
  check(shaped(DType::f16, 1, 1, 1, 100, 141, 56, 64), 1, true);
  check(shaped(DType::bf16, 1, 1, 1, 81, 130, 32, 24), 1, false);
  check(shaped(DType::bf16, 1, 1, 1, 81, 130, 256, 200), 0.5, false);
}

TEST_CASE("attention: tall tiles with unaligned rows and a short last tile of keys") {
  for (const AttentionCase& shape :
       {shaped(DType::f16, 1, 3, 3, 100, 197, 59, 37), shaped(DType::bf16, 1, 1, 1, 120, 40, 256, 200)}) {
    const AttentionPlan plan = AttentionRun(shape).check_forward();
    CHECK(plan.forward.kernel.variant == (plan.path == KernelPath::matrix ? 1 : 0));
  }
}

TEST_CASE("attention: the plain and the alternative tiles, through the inner loop and from aligned columns") {
  if (!has_matrix_product(test_queue().device().family, DType::f16)) return;
  for (const auto& [candidate, variant] : {std::pair("default", 1), {"alternative", 2}}) {
    AttentionRun run(shaped(DType::f16, 1, 1, 1, 100, 200, 56, 64));
    run.tune({{"forward-64-f16", candidate}});
    CHECK(run.check_forward().forward.kernel.variant == variant);
    run.lay_along_positions();
    run.check_forward();
  }
}

TEST_CASE("attention: the narrowest heads rescale lazily under a bias") {
  if (!has_matrix_product(test_queue().device().family, DType::bf16)) return;
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 9, 150, 27, 32);
  for (int query = 0; query < 9; ++query) {
    for (int key = 0; key < 150; ++key) shape.bias.push_back(query * (key - 150) / 64.0);
  }
  CHECK(name_of(AttentionRun(shape).check_forward().forward.kernel) ==
        "AttentionForward<bf16, matrix, 32, 0>");
}

TEST_CASE("attention: a single query with split keys and a padded batch") {
  AttentionCase shape = shaped(DType::bf16, 2, 8, 2, 1, 200, 128, 128);
  shape.key_lengths = {200, 3};
  AttentionRun run(shape);
  CHECK(run.check_forward(3).merge.workgroups > 0);
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward(3).forward.kernel) == "HopperCompactForward<bf16, matrix, 128, 0>");
}

TEST_CASE("attention: odd head sizes, and rows that see no key") {
  AttentionCase shape = shaped(DType::f16, 1, 1, 1, 41, 35, 59, 37);
  shape.window_right = 0;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward().forward.kernel) == "HopperCompactForward<f16, matrix, 64, 0>");

  AttentionRun tall(shaped(DType::f16, 1, 3, 3, 250, 230, 59, 37));
  tall.turn_to_hopper();
  CHECK(name_of(tall.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 64, 4>");
  tall.check_backward();
}

TEST_CASE("attention: Hopper's narrowest and widest heads, whose stages differ from the others'") {
  if (!test_queue().device().is_specialized) return;
  // The last tile of queries leaves groups idle. Transposed, the keys come by the copy engine, and then in
  // words.
  for (const int keys : {456, 457}) {
    AttentionRun narrow(shaped(DType::f16, 1, 2, 2, 520, keys, 24, 24));
    narrow.turn_to_hopper();
    CHECK(name_of(narrow.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 32, 4>");
    narrow.lay_along_positions();
    CHECK(name_of(narrow.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 32, 5>");
  }

  AttentionRun wide(shaped(DType::bf16, 1, 2, 2, 250, 200, 256, 256));
  wide.turn_to_hopper();
  CHECK(name_of(wide.check_forward().forward.kernel) == "HopperAttentionForward<bf16, matrix, 256, 2>");
}

// The odd head size has unaligned rows. The others take inner tiles and edges.
TEST_CASE("attention: backward's pipeline") {
  AttentionCase shape;
  SUBCASE("at 64") {
    shape = shaped(DType::f16, 1, 1, 1, 161, 175, 59, 64);
    shape.window_right = 0;
  }
  SUBCASE("at 96") { shape = shaped(DType::bf16, 1, 2, 1, 81, 125, 72, 96); }
  SUBCASE("at 128") { shape = shaped(DType::bf16, 1, 2, 1, 81, 125, 128, 120); }
  SUBCASE("at 256") { shape = shaped(DType::bf16, 1, 1, 1, 66, 70, 256, 200); }
  SUBCASE("at 256 with options") {
    shape = shaped(DType::bf16, 1, 1, 1, 20, 40, 256, 200);
    shape.softcap = 1.5;
    shape.slopes = {0.0625};
    shape.dropout = 0.25;
  }
  AttentionRun run(shape);
  run.check_forward();
  const AttentionBackwardPlan plan = run.check_backward();
  if (plan.path != KernelPath::matrix) return;
  for (const Launch& side : {plan.queries, plan.keys})
    CHECK(std::string(side.kernel.body) == "AttentionBackwardPipeline");
}

TEST_CASE("attention: every option at once") {
  for (const DType dtype : {DType::f16, DType::f32}) {
    AttentionCase shape = shaped(dtype, 2, 2, 1, 9, 70, 40, 40);
    shape.window_left = 50;
    shape.window_right = 2;
    shape.softcap = 1.5;
    shape.bias = random_values(DType::f32, int64_t{2} * 9 * 70, 6);
    shape.slopes = {0.0625, 0.25};
    shape.sinks = {-1, 3};
    AttentionRun run(shape);
    run.check_forward();
    run.check_backward();
  }
}

TEST_CASE("attention: both passes drop the same weights") {
  AttentionCase shape = shaped(DType::bf16, 2, 2, 1, 35, 70, 128, 128);
  shape.dropout = 0.25;
  shape.dropout_key = 20240611;
  shape.dropout_stream = 5;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
}

// A Buffer writes NaN with every bit of its fraction set, which rounding up would carry into a zero.
TEST_CASE("attention: a float32 NaN reaches the bfloat16 gradients") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 5, 7, 128, 128);
  AttentionValues values = random_attention_values(shape);
  SUBCASE("from a sink") { shape.sinks = {NAN}; }
  SUBCASE("from a mask") {
    shape.bias = Values(size_t{5} * 7);
    shape.bias[9] = NAN;
  }
  SUBCASE("from the gradient of lse") { values.grad_lse[2] = -NAN; }
  AttentionRun run(shape, values);
  run.check_forward();
  run.check_backward(false);
}

TEST_CASE("attention: NaN at a key that the window or a mask hides has no effect") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 5, 45, 128, 128);
  shape.window_left = 37;
  SUBCASE("the window") {}
  SUBCASE("a mask") {
    SUBCASE("in the tiled backward") {}
    SUBCASE("in backward's pipeline") {
      shape.head_size = shape.value_size = 256;
      if (!has_matrix_product(test_queue().device().family, shape.dtype)) return;
    }
    shape.bias = Values(size_t{5} * 45);
    for (int query = 0; query < 5; ++query) shape.bias[query * 45 + 20] = -INFINITY;
  }
  AttentionRun run(shape);
  run.spoil_key(2);
  if (!shape.bias.empty()) run.spoil_key(20);
  run.check_forward();
  run.check_backward(false);
}

TEST_CASE("attention: packed offsets past the end give NaN") {
  AttentionRun run(shaped(DType::f16, 1, 2, 1, 3, 5, 40, 40));
  run.pack_with_bad_offsets();
  run.check_forward();
  run.check_backward();
}

TEST_CASE("attention: heads that pass through in slices") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 35, 40, 264, 272);
  shape.scale = 0.0625;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
}

}  // namespace
}  // namespace hipattn::test

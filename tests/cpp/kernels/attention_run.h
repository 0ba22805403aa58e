// Runs one case of attention through both passes, and checks it against the double reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "hipattn/attention_backward.h"
#include "host/common/tuning.h"
#include "kernels/attention_reference.h"
#include "support/support.h"

namespace hipattn::test {

// 16-bit results are rounded once, and so is each term of their sums. fp32 also sees the sums' own error.
inline Tolerance tolerance_for(DType dtype, const Values& expected) {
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

  // Passes the case's bias in another type. A bool shows the keys whose bias is finite.
  void give_bias_as(DType dtype) {
    Values values = shape_.bias;
    if (dtype == DType::boolean) std::transform(values.begin(), values.end(), values.begin(), is_shown);
    inputs_.mask = over_batch(filled<4>(dtype, {1, shape_.heads, shape_.queries, shape_.keys}, values));
  }

  // For a bias of 0 or -inf that is the same throughout each block.
  void give_bias_as_blocks(int rows, int keys) {
    Values shown;
    for (int64_t head = 0; head < shape_.heads; ++head) {
      for (int query = 0; query < shape_.queries; query += rows) {
        for (int key = 0; key < shape_.keys; key += keys)
          shown.push_back(is_shown(shape_.bias[(head * shape_.queries + query) * shape_.keys + key]));
      }
    }
    inputs_.mask.reset();
    inputs_.block_mask = over_batch(filled<4>(
        DType::boolean,
        {1, shape_.heads, (shape_.queries + rows - 1) / rows, (shape_.keys + keys - 1) / keys}, shown));
    inputs_.block_rows = rows;
    inputs_.block_keys = keys;
  }

  // Makes the batch of one a packed sequence whose keys reach past their tensor.
  void pack_with_bad_offsets() {
    inputs_.offsets_q = filled<1>(DType::i32, {2}, {0, 1.0 * shape_.queries});
    inputs_.offsets_k = filled<1>(DType::i32, {2}, {0, shape_.keys + 1.0});
    for (Values* result :
         {&expected_.out, &expected_.lse, &expected_.grad_q, &expected_.grad_k, &expected_.grad_v})
      std::fill(result->begin(), result->end(), NAN);
  }

  void start_backward_from_lse() { starts_from_lse_ = true; }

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
    if (starts_from_lse_) {
      params.out_residual.reset();
      params.softmax_state = {};
      params.lse = forward_.lse;
    }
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
  static double is_shown(double bias) { return std::isfinite(bias) ? 1 : 0; }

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
  bool starts_from_lse_ = false;
};

inline AttentionCase shaped(DType dtype, int batch, int heads, int key_heads, int queries, int keys,
                            int head_size, int value_size) {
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

}  // namespace hipattn::test

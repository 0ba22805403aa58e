#include "torch/patch/calls.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/TracerMode.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_nested_view_from_buffer.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "hipattn/attention.h"
#include "torch/attention/layout.h"
#include "torch/attention/options.h"
#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::SymIntArrayRef;

using Operands = std::initializer_list<const Tensor*>;  // null or undefined if absent

constexpr const char* kUnsupported =
    "the arguments do not fit together, or torch has rules of its own for them";
constexpr const char* kNested = "the tensors are nested or not strided";

const Tensor* given(const OptionalTensor& tensor) { return tensor && tensor->defined() ? &*tensor : nullptr; }

bool in_functorch_or_forward_ad() {
  constexpr c10::DispatchKeySet kTransforms(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kTransforms) ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

// The first operand decides the device.
const char* why_not_tensors(Routing routing, Operands operands, bool may_be_nested = false) {
  constexpr c10::DispatchKeySet kUsual =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  const Tensor& first = **operands.begin();
  if (!first.defined()) return kUnsupported;
  const bool is_emulated = first.is_cpu() && (routing & kEmulating) != 0;
  if (!first.is_cuda() && !is_emulated) return "the tensors are not on a GPU";
  if (in_functorch_or_forward_ad()) return "inside torch.func or forward-mode autograd";
  if (at::tracer::impl::is_dispatch_enabled()) return "inside torch.jit.trace";
  for (const Tensor* tensor : operands) {
    if (tensor == nullptr) continue;
    if (!tensor->defined() || tensor->device() != first.device()) return kUnsupported;
    const DispatchKey key = (tensor->key_set() - kUsual).highestPriorityTypeId();
    if (tensor->is_nested() || tensor->layout() != at::kStrided) {
      const bool is_strided = key == DispatchKey::NestedTensorCUDA || key == DispatchKey::NestedTensorCPU;
      if (!may_be_nested || !is_strided || tensor != &first) return kNested;
    } else if (key != DispatchKey::CUDA && key != DispatchKey::CPU && !is_tracing_tensor(*tensor)) {
      return "an argument is not a plain tensor";
    }
    if (tensor->sym_numel().maybe_as_int() == 0) return "a tensor is empty";
  }
  return nullptr;
}

const char* why_not_types(Operands operands) {
  const at::ScalarType type = (*operands.begin())->scalar_type();
  if (type != at::kHalf && type != at::kBFloat16 && type != at::kFloat) {
    return "the type is not float16, bfloat16 or float32";
  }
  const auto differs = [&](const Tensor* each) { return each != nullptr && each->scalar_type() != type; };
  return std::any_of(operands.begin(), operands.end(), differs) ? kUnsupported : nullptr;
}

// cuDNN's switch is left out: ROCm has no such back end, and many programs turn it off only to avoid it.
const char* why_not_attention(Routing routing, const c10::SymInt& head_size) {
  if ((routing & kFlashOff) != 0 || (routing & (kEfficientOff | kAsFlash)) == kEfficientOff) {
    return "sdpa_kernel or torch.backends.cuda has chosen among torch's kernels";
  }
  return head_size > kMaxAttentionHeadSize ? "the head size is over 512" : nullptr;
}

// Export sees a call before autocast does, and CUDA's autocast does not see a named padding.
Tensor autocast(const Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

OptionalTensor autocast(const OptionalTensor& tensor) {
  return given(tensor) != nullptr ? OptionalTensor(autocast(*tensor)) : std::nullopt;
}

// Spelt out, so that an exported program keeps it.
OptionalPath forced_path() {
  const KernelPath path = thread_state().path;
  return path == KernelPath::automatic ? std::nullopt : OptionalPath(name_of(path));
}

// A public op checks hipattn's limits before it does anything.
template <class Function>
Outcome within_limits(Function call) {
  try {
    return call();
  } catch (const InvalidArgument&) {
    return "a size or the scale is beyond hipattn's limits";
  }
}

// Tensors are [..., H, S, D]. `order` lists the output's dimensions but the last, outermost first.
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask, double dropout_p,
              bool is_causal, std::optional<double> scale, at::IntArrayRef order) {
  static const c10::OperatorHandle op = find_op("hipattn::flash_attn");
  AttentionOptions options;
  options.mask = mask;
  options.scale = scale;
  options.causal = options.top_left = is_causal;
  options.dropout = dropout_p;
  return call_op(op, q, k, v, std::move(options), /*heads_first=*/true, order, forced_path(),
                 /*block_mask=*/OptionalTensor(), /*block_size=*/c10::IValue())[0]
      .toTensor();
}

at::DimVector contiguous_order(int64_t rank) {
  at::DimVector order(rank - 1);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

at::DimVector order_of_empty_like(const Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return memory_order(tensor);
  const std::vector<int64_t> strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  at::DimVector order = contiguous_order(tensor.dim());
  std::stable_sort(order.begin(), order.end(), [&](int64_t outer, int64_t inner) {
    return std::pair(strides[outer], tensor.size(outer)) > std::pair(strides[inner], tensor.size(inner));
  });
  return order;
}

// Each of torch's back ends lays its output out in its own way.
at::DimVector order_from(at::SDPBackend backend, const Tensor& query) {
  if (backend == at::SDPBackend::math) return contiguous_order(query.dim());
  if (backend == at::SDPBackend::efficient_attention) return {0, 2, 1};
  if (backend != at::SDPBackend::flash_attention || !query.is_cuda()) return order_of_empty_like(query);
  // The GPU's flash back end pads other head sizes in a contiguous copy, and sees the query as [B, S, H, D].
  if (query.sym_size(-1) % 8 != 0) return contiguous_order(query.dim());
  at::DimVector order = order_of_empty_like(query.transpose(1, 2));
  for (int64_t& dim : order) dim = dim == 0 ? 0 : 3 - dim;
  return order;
}

c10::SymInt size_from_end(const Tensor& tensor, int64_t from_end) {
  return from_end <= tensor.dim() ? tensor.sym_size(-from_end) : 1;
}

// Grows `size` to take `other`, if the two broadcast.
bool broadcasts(c10::SymInt& size, const c10::SymInt& other) {
  if (size == other || other == 1) return true;
  return std::exchange(size, other) == 1;
}

struct Broadcast {
  c10::SymDimVector batch;  // with one dimension or more
  c10::SymInt heads, key_heads;

  Tensor expanded(const Tensor& tensor, const c10::SymInt& count) const {
    c10::SymDimVector size = batch;
    size.append({count, tensor.sym_size(-2), tensor.sym_size(-1)});
    return tensor.sym_sizes() == SymIntArrayRef(size) ? tensor : tensor.expand_symint(size);
  }
};

// By the rules of torch's math back end, in which a mask can't enlarge the product of query and key.
std::optional<Broadcast> broadcast(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor* mask,
                                   bool enable_gqa) {
  if (std::min({q.dim(), k.dim(), v.dim()}) < (enable_gqa ? 3 : 2) || q.sym_size(-1) != k.sym_size(-1) ||
      k.sym_size(-2) != v.sym_size(-2) || (mask != nullptr && mask->dim() > std::max(q.dim(), k.dim()))) {
    return std::nullopt;
  }
  const auto mask_fits = [&](int64_t from_end, const c10::SymInt& size) {
    return mask == nullptr || size_from_end(*mask, from_end) == size || size_from_end(*mask, from_end) == 1;
  };
  if (!mask_fits(1, k.sym_size(-2)) || !mask_fits(2, q.sym_size(-2))) return std::nullopt;

  Broadcast result{{}, 1, size_from_end(k, 3)};
  if (!broadcasts(result.key_heads, size_from_end(v, 3))) return std::nullopt;
  for (int64_t from_end = std::max<int64_t>({q.dim(), k.dim(), v.dim(), 4}); from_end >= 3; --from_end) {
    c10::SymInt size = size_from_end(q, from_end);
    const bool fits = from_end == 3 && enable_gqa
                          ? size % result.key_heads == 0 && mask_fits(from_end, size)
                          : broadcasts(size, size_from_end(k, from_end)) && mask_fits(from_end, size) &&
                                broadcasts(size, size_from_end(v, from_end));
    if (!fits) return std::nullopt;
    result.batch.push_back(std::move(size));
  }
  result.heads = result.batch.pop_back_val();
  return result;
}

// Outside autograd the result is no view, as a view made there could not be changed in place later.
Tensor with_rank(const Tensor& tensor, int64_t rank) {
  if (tensor.dim() == rank) return tensor;
  const SymIntArrayRef size = tensor.sym_sizes().slice(tensor.dim() - rank);
  return tensor.requires_grad() ? tensor.view_symint(size) : at::_unsafe_view_symint(tensor, size);
}

// A copy, in which a broadcast dimension stays one.
Tensor snapshot(const Tensor& tensor) {
  if (tensor.requires_grad()) return tensor.clone();
  Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.sym_stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.clone().expand_symint(tensor.sym_sizes());
}

bool is_pair_of(SymIntArrayRef numbers, bool (*holds)(const c10::SymInt&)) {
  return (numbers.size() == 1 || numbers.size() == 2) && std::all_of(numbers.begin(), numbers.end(), holds);
}

// It depends on the library that torch would call: MIOpen, for one, may give a contiguous output anyway.
bool gives_channels_last(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         SymIntArrayRef stride, SymIntArrayRef dilation) {
  constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;
  const Tensor x = input.dim() == 3 ? input.unsqueeze(0) : input;
  if (x.suggest_memory_format() != kChannelsLast && weight.suggest_memory_format() != kChannelsLast)
    return false;
  const c10::SymInt zero = 0;
  const at::native::ConvBackend backend =
      at::native::select_conv_backend(x, weight, bias, stride, zero, dilation, false, zero, 1, std::nullopt);
  return at::native::_determine_backend_memory_format(x, weight, backend) == kChannelsLast;
}

// `qkv` is [B, S, 3, H, D]. torch's fast path hides a key wherever `mask` is not 0, and gives NaN for a row
// that sees none.
Tensor attend_dense(const Tensor& qkv, const Tensor* mask) {
  const Tensor heads_first = qkv.permute({2, 0, 3, 1, 4});
  OptionalTensor seen;
  if (mask != nullptr) seen = (mask->dim() == 2 ? mask->unsqueeze(1).unsqueeze(1) : *mask).logical_not();
  Tensor out =
      attend(heads_first[0], heads_first[1], heads_first[2], seen, 0, false, std::nullopt, {0, 2, 1});
  if (seen) out.masked_fill_(seen->any(-1, true).logical_not(), NAN);
  return out.transpose(1, 2).flatten(2);
}

// `qkv` is [tokens, 3, H, D], and `lengths` is on the CPU.
Tensor attend_packed(const Tensor& qkv, const Tensor& lengths) {
  static const c10::OperatorHandle op = find_op("hipattn::_flash_attn_varlen");
  const Tensor offsets = at::constant_pad_nd(lengths.cumsum(0, at::kInt), {1, 0})
                             .to(qkv.device(), at::kInt, /*non_blocking=*/true);
  VarlenArguments inputs{{{}, qkv.select(1, 0), qkv.select(1, 1), qkv.select(1, 2)}};
  inputs.offsets_q = inputs.offsets_k = offsets;
  return call_op(op, std::move(inputs), forced_path())[0].toTensor().flatten(1);
}

// Whether `x` is a dense [B, S, embed_dim], or such sequences of several lengths, end to end.
bool is_batch_of_sequences(const Tensor& x, int64_t embed_dim) {
  if (x.dim() != 3) return false;
  if (!x.is_nested()) return x.sym_size(2) == embed_dim;
  return x.is_contiguous() && x._nested_tensor_size().select(1, 1).eq(embed_dim).all().item<bool>();
}

// The modules make two types of mask: 1 is [B, S], and 2 is [B, H, S, S].
bool is_fast_path_mask(const Tensor& mask, std::optional<int64_t> type, const Tensor& x, int64_t heads) {
  if (x.is_nested()) return false;
  const c10::SymInt batch = x.sym_size(0), length = x.sym_size(1);
  return (type == 1 && mask.sym_sizes() == SymIntArrayRef{batch, length}) ||
         (type == 2 && mask.sym_sizes() == SymIntArrayRef{batch, heads, length, length});
}

}  // namespace

Outcome try_attention(Routing routing, const Tensor& query, const Tensor& key, const Tensor& value,
                      const OptionalTensor& mask, double dropout_p, bool is_causal,
                      std::optional<double> scale, bool enable_gqa) {
  if (const char* reason = why_not_tensors(routing, {&query, &key, &value, given(mask)})) return reason;
  const std::optional<Broadcast> sizes = broadcast(query, key, value, given(mask), enable_gqa);
  const bool is_probability = dropout_p >= 0 && dropout_p < 1;
  if (!sizes || !is_probability || (is_causal && given(mask) != nullptr)) return kUnsupported;
  for (const Tensor* each : {&query, &value}) {
    if (const char* reason = why_not_attention(routing, each->sym_size(-1))) return reason;
  }
  Tensor q = autocast(query), k = autocast(key), v = autocast(value);
  OptionalTensor bias = autocast(mask);
  if (const char* reason = why_not_types({&q, &k, &v})) return reason;
  const bool has_other_type =
      bias && bias->scalar_type() != at::kBool && bias->scalar_type() != q.scalar_type();
  if (has_other_type && bias->scalar_type() != at::kFloat) return kUnsupported;

  // Straight to the device's kernel, as torch's own call goes: no mode sees it, and fake tensors get the
  // answer of real ones.
  const auto backend = static_cast<at::SDPBackend>(at::_ops::_fused_sdp_choice::redispatch(
      c10::DispatchKeySet(q.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU), q, k, v, bias, dropout_p,
      is_causal, scale, enable_gqa));
  if (has_other_type && backend == at::SDPBackend::efficient_attention) return kUnsupported;
  // torch saves neither a bool mask nor the inputs of its math back end, but what it has computed from them.
  // So a program may change those before backward, or have made them in inference mode.
  if (c10::GradMode::is_enabled() &&
      (q.requires_grad() || k.requires_grad() || v.requires_grad() || (bias && bias->requires_grad()))) {
    const bool is_math = backend == at::SDPBackend::math;
    if (bias && (is_math || bias->scalar_type() == at::kBool)) bias = snapshot(*bias);
    if (is_math) std::tie(q, k, v) = std::tuple(snapshot(q), snapshot(k), snapshot(v));
  }
  const int64_t rank = std::max({q.dim(), k.dim(), v.dim()});
  return within_limits([&] {
    const Tensor rows = sizes->expanded(q, sizes->heads);
    const Tensor out =
        attend(rows, sizes->expanded(k, sizes->key_heads), sizes->expanded(v, sizes->key_heads), bias,
               dropout_p, is_causal, scale, order_from(backend, rows));
    return with_rank(out, rank);
  });
}

Outcome try_convolution(Routing routing, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, SymIntArrayRef stride, SymIntArrayRef padding,
                        SymIntArrayRef dilation, const c10::SymInt& groups) {
  static const auto op = find_op<Tensor(const Tensor&, const Tensor&, const OptionalTensor&, at::IntArrayRef,
                                        std::optional<bool>, OptionalPath)>("hipattn::conv1x1");
  if (const char* reason = why_not_tensors(routing, {&input, &weight, given(bias)})) return reason;
  if (weight.dim() != 4) return kUnsupported;
  if (weight.sym_size(2) != 1 || weight.sym_size(3) != 1) return "the kernel is not 1x1";
  if (groups != 1) return "it has several groups";
  if (!is_pair_of(padding, [](const c10::SymInt& side) { return side == 0; })) return "it has padding";
  const auto is_positive = [](const c10::SymInt& step) { return step > 0; };
  if (!is_pair_of(stride, is_positive) || !is_pair_of(dilation, is_positive) ||
      (input.dim() != 3 && input.dim() != 4) || input.sym_size(-3) != weight.sym_size(1) ||
      (given(bias) != nullptr && bias->sym_sizes() != weight.sym_sizes().slice(0, 1))) {
    return kUnsupported;
  }
  const Tensor x = autocast(input), w = autocast(weight);
  const OptionalTensor b = autocast(bias);
  if (const char* reason = why_not_types({&x, &w, given(b)})) return reason;
  const std::array<int64_t, 2> steps{stride.front().guard_int(__FILE__, __LINE__),
                                     stride.back().guard_int(__FILE__, __LINE__)};
  return within_limits(
      [&] { return op.call(x, w, b, steps, gives_channels_last(x, w, b, stride, dilation), forced_path()); });
}

Outcome try_named_padding(Routing routing, const Tensor& input, const Tensor& weight,
                          const OptionalTensor& bias, SymIntArrayRef stride, std::string_view padding,
                          SymIntArrayRef dilation, const c10::SymInt& groups) {
  const bool has_no_stride = is_pair_of(stride, [](const c10::SymInt& step) { return step == 1; });
  if (padding != "valid" && (padding != "same" || !has_no_stride)) return kUnsupported;
  return try_convolution(routing, input, weight, bias, stride, c10::SymInt(0), dilation, groups);
}

Outcome try_multi_head(Routing routing, const Tensor& query, const Tensor& key, const Tensor& value,
                       int64_t embed_dim, int64_t heads, const Tensor& qkv_weight, const Tensor& qkv_bias,
                       const Tensor& out_weight, const Tensor& out_bias, const OptionalTensor& mask,
                       bool need_weights, bool /*average_weights*/, std::optional<int64_t> mask_type) {
  if (need_weights) return kNeedsWeights;
  const Operands tensors{&query, &qkv_weight, &qkv_bias, &out_weight, &out_bias, given(mask)};
  if (const char* reason = why_not_tensors(routing, tensors, true)) return reason;
  if (const char* reason = why_not_types({&query, &qkv_weight, &qkv_bias, &out_weight, &out_bias}))
    return reason;
  const auto has_size = [](const Tensor& tensor, at::IntArrayRef size) {
    return tensor.sym_sizes() == c10::fromIntArrayRefSlow(size);
  };
  if (!query.is_same(key) || !query.is_same(value) || heads <= 0 || embed_dim % heads != 0 ||
      !has_size(qkv_weight, {3 * embed_dim, embed_dim}) || !has_size(qkv_bias, {3 * embed_dim}) ||
      !has_size(out_weight, {embed_dim, embed_dim}) || !has_size(out_bias, {embed_dim}) ||
      !is_batch_of_sequences(query, embed_dim) ||
      (given(mask) != nullptr && !is_fast_path_mask(*mask, mask_type, query, heads))) {
    return kUnsupported;
  }
  if (const char* reason = why_not_attention(routing, embed_dim / heads)) return reason;

  return within_limits([&] {
    const Tensor tokens =
        query.is_nested() ? query.values().narrow(0, 0, query.numel()).view({-1, embed_dim}) : query;
    const Tensor qkv = at::linear(tokens, qkv_weight, qkv_bias).unflatten(-1, {3, heads, embed_dim / heads});
    if (!query.is_nested()) return at::linear(attend_dense(qkv, given(mask)), out_weight, out_bias);
    const Tensor sizes = query._nested_tensor_size();
    const Tensor out = at::linear(attend_packed(qkv, sizes.select(1, 0)), out_weight, out_bias);
    return at::_nested_view_from_buffer(out.flatten(), sizes, query._nested_tensor_strides(),
                                        query._nested_tensor_storage_offsets());
  });
}

Outcome try_encoder_layer(Routing routing, const Tensor& x, int64_t embed_dim, int64_t heads,
                          const Tensor& qkv_weight, const Tensor& qkv_bias, const Tensor& out_weight,
                          const Tensor& out_bias, bool use_gelu, bool norm_first, double eps,
                          const Tensor& norm1_weight, const Tensor& norm1_bias, const Tensor& norm2_weight,
                          const Tensor& norm2_bias, const Tensor& up_weight, const Tensor& up_bias,
                          const Tensor& down_weight, const Tensor& down_bias, const OptionalTensor& mask,
                          std::optional<int64_t> mask_type) {
  if (const char* reason = why_not_tensors(routing, {&x})) return reason;
  const auto first_norm = [&](const Tensor& each) {
    return at::layer_norm(each, embed_dim, norm1_weight, norm1_bias, eps);
  };
  const auto second_norm = [&](const Tensor& each) {
    return at::layer_norm(each, embed_dim, norm2_weight, norm2_bias, eps);
  };
  const auto feed_forward = [&](const Tensor& each) {
    const Tensor hidden = at::_addmm_activation(up_bias, each.flatten(0, 1), up_weight.t(), 1, 1, use_gelu);
    return at::linear(hidden, down_weight, down_bias).view_as(each);
  };
  const Tensor tokens = norm_first ? first_norm(x) : x;
  Outcome attended = try_multi_head(routing, tokens, tokens, tokens, embed_dim, heads, qkv_weight, qkv_bias,
                                    out_weight, out_bias, mask, false, true, mask_type);
  if (!attended.result.defined()) return attended;
  const Tensor sum = attended.result.add(x);
  if (norm_first) return feed_forward(second_norm(sum)).add(sum);
  const Tensor normed = first_norm(sum);
  return second_norm(feed_forward(normed).add(normed));
}

}  // namespace hipattn::ops

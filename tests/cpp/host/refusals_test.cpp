// What only a C++ caller can get wrong. Nothing may be launched.
#include <doctest/doctest.h>

#include "hipattn/attention_backward.h"
#include "hipattn/conv1x1.h"
#include "hipattn/indexer.h"
#include "hipattn/indexer_training.h"
#include "hipattn/kv_cache.h"
#include "hipattn/merge.h"
#include "hipattn/rotary.h"
#include "host/dry_run.h"

namespace hipattn::test {
namespace {

using doctest::Contains;

constexpr DType kF16 = DType::f16, kF32 = DType::f32, kI32 = DType::i32;

// An op with parameters that are right. Each check spoils a copy of them.
template <class Params, class Plan>
class Op {
 public:
  using Planner = Plan (*)(const Params&, const Device&, KernelPath);
  using Launcher = void (*)(const Params&, const Plan&, void*, Queue&);

  Op(Params params, Planner planner, Launcher launcher)
      : params_(params), planner_(planner), launcher_(launcher), plan_(plan_for(params_, DryQueue().gpu)) {}

  template <class Change>
  void accepts(const Change& change) const {
    DryQueue queue;
    launcher_(changed(change), plan_, new_address(), queue);
    CHECK(queue.launches > 0);
  }

  template <class Change>
  void launch_refuses(const std::string& words, const Change& change) const {
    refuses(words, changed(change), plan_, new_address());
  }

  template <class Change>
  void plan_refuses(const char* words, const Change& change) const {
    CHECK_THROWS_WITH_AS(plan_for(changed(change), DryQueue().gpu), Contains(words), InvalidArgument);
  }

  template <class Member>
  void holds_to_option(const std::string& name, Member member) const {
    launch_refuses("the plan was made for " + name + " = ",
                   [&](Params& params) { params.*member = params.*member == 0; });
  }

  template <class Member>
  void holds_to_input(const std::string& name, Member member) const {
    const auto refused = [&](const std::string& words, const auto& spoil) {
      launch_refuses(words, [&](Params& params) { spoil(view_of(params.*member)); });
    };
    const Params negative = changed([&](Params& params) { view_of(params.*member).size.back() = -1; });
    CHECK_THROWS_AS(plan_for(negative, DryQueue().gpu), InvalidArgument);
    const std::string other = "the plan was made for " + name + " as ";
    refused(other,
            [](auto& view) { view.dtype = view.dtype == DType::e4m3fn ? DType::e4m3fnuz : DType::e4m3fn; });
    refused(other, [](auto& view) { ++view.size.front(); });
    refused(other, [](auto& view) { view.size.back() = 0; });
    refused(name + " has elements, but its data is null", [](auto& view) { view.data = nullptr; });
    Params given = params_;
    if (element_bytes(view_of(given.*member).dtype) > 1) {
      refused(name + " must start on a multiple",
              [](auto& view) { view.data = static_cast<char*>(view.data) + 1; });
    }
    refused(name + " must have no negative stride", [](auto& view) { view.stride[0] = -1; });
  }

  template <class Member, class Input>
  void holds_to_output(const std::string& name, Member member, Input input) const {
    holds_to_input(name, member);
    launch_refuses(name + " is written, so it can't be broadcast",
                   [&](Params& params) { view_of(params.*member).stride[0] = 0; });
    launch_refuses(name + " is written, so it can't be the same memory as ",
                   [&](Params& params) { view_of(params.*member).data = (params.*input).data; });
  }

  template <class Member>
  void holds_to_absence(const std::string& name, Member member) const {
    launch_refuses("the plan was made without " + name, [&](Params& params) { (params.*member).emplace(); });
  }

  void holds_to_device() const {
    refuses("the plan is empty", params_, Plan{}, new_address());
    refuses("the plan was made for gfx1201, but the queue's device is gfx942", params_,
            plan_for(params_, describe_device("gfx1201", 304)), new_address());
    Device other = DryQueue().gpu;
    other.has_rocwmma = true;
    refuses("that the queue's gfx942 lacks", params_, plan_for(params_, other), new_address());
    CHECK_THROWS_WITH_AS(plan_for(params_, describe_device("gfx942", 0)), Contains("compute_units"),
                         InvalidArgument);
    CHECK_THROWS_WITH_AS(plan_for(params_, Device{}), Contains("no target"), InvalidArgument);
  }

  void needs_workspace() const {
    refuses("bytes of workspace", params_, plan_, nullptr);
    refuses("aligned to 16 bytes", params_, plan_, static_cast<char*>(new_address()) + 8);
  }

 private:
  template <int Rank>
  static TensorView<Rank>& view_of(TensorView<Rank>& view) {
    return view;
  }

  template <int Rank>
  static TensorView<Rank>& view_of(std::optional<TensorView<Rank>>& view) {
    return view.value();
  }

  template <class Change>
  Params changed(const Change& change) const {
    Params params = params_;
    change(params);
    return params;
  }

  Plan plan_for(const Params& params, const Device& device) const {
    return planner_(params, device, KernelPath::automatic);
  }

  void refuses(const std::string& words, const Params& params, const Plan& plan, void* workspace) const {
    DryQueue queue;
    CHECK_THROWS_WITH_AS(launcher_(params, plan, workspace, queue), Contains(words.c_str()), InvalidArgument);
    CHECK(queue.launches == 0);
  }

  Params params_;
  Planner planner_;
  Launcher launcher_;
  Plan plan_;
};

TensorView<4> rows() { return unbacked<4>(kF16, {2, 16, 2, 8}); }
TensorView<4> scores() { return unbacked<4>(kF32, {2, 2, 16, 16}); }
TensorView<3> lse() { return unbacked<3>(kF32, {2, 2, 16}); }
TensorView<4> state() { return unbacked<4>(kF32, {2, 2, 16, 2}); }

template <class Params>
Params attention() {
  Params params;
  params.q = rows();
  params.k = rows();
  params.v = rows();
  params.out = rows();
  params.mask = scores();
  params.block_mask = unbacked<4>(DType::boolean, {2, 2, 1, 1});
  params.block_rows = params.block_keys = 64;
  params.alibi_slopes = unbacked<2>(kF32, {2, 2});
  params.sinks = unbacked<1>(kF32, {2});
  params.dropout = 0.5;
  params.dropout_seed = unbacked<1>(DType::i64, {2});
  params.seqlens_k = unbacked<1>(kI32, {2});
  return params;
}

template <class Params, class Plan>
void check_attention_inputs(const Op<Params, Plan>& op) {
  op.holds_to_device();
  op.needs_workspace();
  op.accepts([](Params& params) { params.q = rows(); });
  op.accepts([](Params& params) { params.q.stride = {0, 100, 3, 7}; });
  op.holds_to_input("q", &Params::q);
  op.holds_to_input("k", &Params::k);
  op.holds_to_input("v", &Params::v);
  op.holds_to_input("mask", &Params::mask);
  op.holds_to_input("block_mask", &Params::block_mask);
  op.launch_refuses("block_rows", [](Params& params) { params.block_rows = 128; });
  op.launch_refuses("block_keys", [](Params& params) { params.block_keys = 128; });
  op.holds_to_input("alibi_slopes", &Params::alibi_slopes);
  op.holds_to_input("sinks", &Params::sinks);
  op.holds_to_input("dropout_seed", &Params::dropout_seed);
  op.holds_to_input("seqlens_k", &Params::seqlens_k);
  op.launch_refuses("the plan was made with mask", [](Params& params) { params.mask.reset(); });
  op.holds_to_absence("seqlens_q", &Params::seqlens_q);
  op.holds_to_absence("offsets_q", &Params::offsets_q);
  op.holds_to_absence("offsets_k", &Params::offsets_k);
  op.holds_to_absence("cache_index", &Params::cache_index);
  op.holds_to_absence("left_padding", &Params::left_padding);
  op.holds_to_absence("block_table", &Params::block_table);
  op.holds_to_absence("k_descale", &Params::k_descale);
  op.holds_to_absence("v_descale", &Params::v_descale);
  op.holds_to_option("scale", &Params::scale);
  op.holds_to_option("window_left", &Params::window_left);
  op.holds_to_option("window_right", &Params::window_right);
  op.holds_to_option("top_left", &Params::top_left);
  op.holds_to_option("softcap", &Params::softcap);
  op.holds_to_option("dropout", &Params::dropout);
  op.holds_to_option("dropout_first_sequence", &Params::dropout_first_sequence);
  op.holds_to_option("dropout_sequence_step", &Params::dropout_sequence_step);
  op.holds_to_option("batch_slices", &Params::batch_slices);
  op.holds_to_option("appended_keys", &Params::appended_keys);
}

TEST_CASE("refusals: attention") {
  using Params = AttentionParams;
  auto params = attention<Params>();
  params.lse = lse();
  params.out_residual = rows();
  params.softmax_state = state();
  params.key_splits = 2;
  const Op op(params, plan_attention, launch_attention);
  check_attention_inputs(op);
  op.holds_to_option("key_splits", &Params::key_splits);
  op.holds_to_output("out", &Params::out, &Params::q);
  op.holds_to_output("lse", &Params::lse, &Params::out);
  op.holds_to_output("out_residual", &Params::out_residual, &Params::out);
  op.holds_to_output("softmax_state", &Params::softmax_state, &Params::lse);
  op.launch_refuses("the last stride of out must be 1", [](Params& p) { p.out.stride[3] = 2; });
  for (const int dim : {0, 1, 2, 3}) {
    op.launch_refuses("softmax_state must be dense",
                      [&](Params& p) { p.softmax_state->stride[dim] += dim == 0 ? 1 : 2; });
  }
  op.plan_refuses("k has a negative size", [](Params& p) { p.k.size[1] = p.v.size[1] = -3; });
  op.plan_refuses("v has a negative size",
                  [](Params& p) { p.v.size[3] = p.out.size[3] = p.out_residual->size[3] = -1; });
  op.plan_refuses("batch_slices must be positive", [](Params& p) { p.batch_slices = 0; });
  // Their product wraps to 0.
  op.plan_refuses("the number of keys that block_table reaches", [](Params& p) {
    p.k.size[1] = p.v.size[1] = int64_t{1} << 30;
    p.block_table = unbacked<2>(kI32, {2, int64_t{1} << 34});
  });
}

TEST_CASE("refusals: attention's backward") {
  using Params = AttentionBackwardParams;
  auto params = attention<Params>();
  params.out_residual = rows();
  params.softmax_state = state();
  params.grad_out = rows();
  params.grad_lse = lse();
  params.grad_q = rows();
  params.grad_k = rows();
  params.grad_v = rows();
  params.grad_mask = scores();
  params.grad_sinks = unbacked<1>(kF32, {2});
  const Op op(params, plan_attention_backward, launch_attention_backward);
  check_attention_inputs(op);
  op.holds_to_input("out", &Params::out);
  op.holds_to_input("out_residual", &Params::out_residual);
  op.holds_to_input("softmax_state", &Params::softmax_state);
  op.holds_to_input("grad_out", &Params::grad_out);
  op.holds_to_input("grad_lse", &Params::grad_lse);
  op.holds_to_output("grad_q", &Params::grad_q, &Params::grad_out);
  op.holds_to_output("grad_k", &Params::grad_k, &Params::k);
  op.holds_to_output("grad_v", &Params::grad_v, &Params::v);
  op.holds_to_output("grad_mask", &Params::grad_mask, &Params::q);
  op.holds_to_output("grad_sinks", &Params::grad_sinks, &Params::q);
}

TEST_CASE("refusals: attention's backward from lse") {
  using Params = AttentionBackwardParams;
  auto params = attention<Params>();
  params.sinks.reset();
  params.lse = lse();
  params.grad_out = rows();
  params.delta = lse();
  const Op op(params, plan_attention_backward, launch_attention_backward);
  op.holds_to_input("lse", &Params::lse);
  op.holds_to_output("delta", &Params::delta, &Params::q);
  op.plan_refuses("lse stands in place", [](Params& p) { p.softmax_state = state(); });
  op.plan_refuses("lse stands in place", [](Params& p) { p.out_residual = rows(); });
  op.plan_refuses("with sinks or grad_mask", [](Params& p) { p.grad_mask = scores(); });
}

TEST_CASE("refusals: a KV cache, before the append") {
  using Params = KvCacheParams;
  auto params = attention<Params>();
  params.lse = lse();
  params.new_k = rows();
  params.new_v = rows();
  params.rotary_cos = unbacked<2>(kF32, {16, 4});
  params.rotary_sin = unbacked<2>(kF32, {16, 4});
  const Op op(params, plan_kv_cache, launch_kv_cache);
  check_attention_inputs(op);
  op.holds_to_input("new_k", &Params::new_k);
  op.holds_to_input("new_v", &Params::new_v);
  op.holds_to_input("rotary_cos", &Params::rotary_cos);
  op.holds_to_input("rotary_sin", &Params::rotary_sin);
  op.holds_to_option("rotary_interleaved", &Params::rotary_interleaved);
  op.holds_to_output("out", &Params::out, &Params::k);
  op.holds_to_output("lse", &Params::lse, &Params::v);
  op.plan_refuses("rotary_cos has a negative size",
                  [](Params& p) { p.rotary_cos->size[1] = p.rotary_sin->size[1] = -4; });
}

TensorView<4> pages(DType dtype = DType::e4m3fn) { return unbacked<4>(dtype, {9, 3, 2, 8}); }

// Both ops take two rows of descales.
template <class Params, class Plan>
void check_fp8_pages(const Op<Params, Plan>& op) {
  op.holds_to_device();
  op.holds_to_input("k", &Params::k);
  op.holds_to_input("v", &Params::v);
  op.holds_to_input("k_descale", &Params::k_descale);
  op.holds_to_input("v_descale", &Params::v_descale);
  op.launch_refuses("the plan was made with k_descale", [](Params& p) { p.k_descale.reset(); });
  op.plan_refuses("v must have k's type, e4m3fn, but is e4m3fnuz",
                  [](Params& p) { p.v.dtype = DType::e4m3fnuz; });
  op.plan_refuses("or be e4m3fn or e4m3fnuz, but is bf16",
                  [](Params& p) { p.k.dtype = p.v.dtype = DType::bf16; });
  op.plan_refuses("k_descale is for an fp8 cache, but k is f16",
                  [](Params& p) { p.k.dtype = p.v.dtype = kF16; });
  op.plan_refuses("v_descale must be f32", [](Params& p) { p.v_descale->dtype = kF16; });
  op.plan_refuses("k_descale must have shape", [](Params& p) { p.k_descale->size[0] = 1; });
  op.plan_refuses("v_descale must have shape", [](Params& p) { p.v_descale->size[1] = 3; });
  op.plan_refuses("page size must be at least 1", [](Params& p) { p.k.size[1] = p.v.size[1] = 0; });
  op.plan_refuses("v must have the pages, page size and heads of k", [](Params& p) { ++p.v.size[1]; });
}

template <class Params>
Params packed_step() {
  Params params;
  params.q = unbacked<4>(kF16, {1, 16, 2, 8});
  params.out = unbacked<4>(kF16, params.q.size);
  params.k = pages();
  params.v = pages();
  params.k_descale = unbacked<2>(kF32, {2, 2});
  params.v_descale = unbacked<2>(kF32, {2, 2});
  params.offsets_q = unbacked<1>(kI32, {3});
  params.seqlens_k = unbacked<1>(kI32, {2});
  params.block_table = unbacked<2>(kI32, {2, 4});
  return params;
}

TEST_CASE("refusals: packed sequences in an fp8 cache") {
  using Params = AttentionParams;
  auto params = packed_step<Params>();
  params.lse = unbacked<3>(kF32, {1, 2, 16});
  const Op op(params, plan_attention, launch_attention);
  check_fp8_pages(op);
  op.needs_workspace();
  op.holds_to_input("seqlens_k", &Params::seqlens_k);
  op.plan_refuses("q must be f16 or bf16 beside an fp8 cache",
                  [](Params& p) { p.q.dtype = p.out.dtype = kF32; });
  op.plan_refuses("offsets_q needs offsets_k, or seqlens_k", [](Params& p) { p.seqlens_k.reset(); });
  op.plan_refuses("seqlens_k needs block_table", [](Params& p) { p.block_table.reset(); });
  op.plan_refuses("offsets_k", [](Params& p) { p.offsets_k = p.offsets_q; });
  op.plan_refuses("seqlens_k must have shape [sequences]", [](Params& p) { p.seqlens_k->size[0] = 1; });
}

TEST_CASE("refusals: fp8 keys outside a cache, or in a backward pass") {
  auto params = packed_step<AttentionBackwardParams>();
  params.grad_out = params.out_residual.emplace(params.out);
  params.softmax_state = unbacked<4>(kF32, {1, 2, 16, 2});
  params.grad_q = params.q;
  CHECK_THROWS_WITH_AS(plan_attention_backward(params, DryQueue().gpu),
                       Contains("a key cache has no backward"), InvalidArgument);

  auto dense = attention<AttentionParams>();
  dense.lse = lse();
  Op(dense, plan_attention, launch_attention).plan_refuses("k must have q's type", [](AttentionParams& p) {
    p.k.dtype = p.v.dtype = DType::e4m3fn;
  });
}

TEST_CASE("refusals: an append by slot") {
  using Params = SlotAppendParams;
  const Op op(Params{unbacked<3>(kF16, {5, 2, 8}), unbacked<3>(kF16, {5, 2, 8}), pages(), pages(),
                     unbacked<1>(DType::i64, {2}), unbacked<2>(kF32, {2, 2}), unbacked<2>(kF32, {2, 2})},
              plan_slot_append, launch_slot_append);
  check_fp8_pages(op);
  op.holds_to_input("new_k", &Params::new_k);
  op.holds_to_input("new_v", &Params::new_v);
  op.holds_to_input("slots", &Params::slots);
  op.plan_refuses("slots must be i32 or i64", [](Params& p) { p.slots.dtype = kF32; });
  op.plan_refuses("for at most new_k's 5 tokens", [](Params& p) { p.slots.size[0] = 6; });
  op.plan_refuses("new_v must have shape", [](Params& p) { p.new_v.size[2] = 4; });
  op.plan_refuses("new_v must have new_k's type", [](Params& p) { p.new_v.dtype = DType::bf16; });
  op.plan_refuses("new_k must be f16 or bf16 beside an fp8 cache",
                  [](Params& p) { p.new_k.dtype = p.new_v.dtype = kF32; });
  op.plan_refuses("the number of the cache's slots", [](Params& p) { p.k.size[0] = p.v.size[0] = 1 << 30; });
  op.launch_refuses("is written", [](Params& p) { p.v.stride[0] = 0; });
  op.launch_refuses("written", [](Params& p) { p.v.data = p.k.data; });
  op.launch_refuses("shares memory with k_cache", [](Params& p) { p.slots.data = p.k.data; });
  op.launch_refuses("v_descale shares memory with v_cache", [](Params& p) { p.v_descale->data = p.v.data; });
}

Conv1x1Inputs convolution() { return {unbacked<4>(kF16, {2, 8, 4, 4}), unbacked<2>(kF16, {8, 8})}; }

template <class Params, class Plan>
void check_convolution_inputs(const Op<Params, Plan>& op) {
  op.holds_to_device();
  op.accepts([](Params& params) { params.x.data = new_address(); });
  op.holds_to_input("x", &Params::x);
  op.holds_to_input("weight", &Params::weight);
  op.launch_refuses("stride[0] = 1, but it is 2", [](Params& params) { params.stride[0] = 2; });
  op.launch_refuses("stride[1] = 1, but it is 2", [](Params& params) { params.stride[1] = 2; });
  op.launch_refuses("other strides or alignments", [](Params& params) { params.x.stride[1] += 1; });
}

TEST_CASE("refusals: the convolution") {
  using Params = Conv1x1Params;
  const Op op(Params{convolution(), unbacked<1>(kF16, {8}), convolution().x}, plan_conv1x1, launch_conv1x1);
  check_convolution_inputs(op);
  op.holds_to_input("bias", &Params::bias);
  op.holds_to_output("out", &Params::out, &Params::x);
}

TEST_CASE("refusals: the convolution's backward") {
  using Params = Conv1x1BackwardParams;
  const Op op(
      Params{convolution(), convolution().x, convolution().x, convolution().weight, unbacked<1>(kF16, {8})},
      plan_conv1x1_backward, launch_conv1x1_backward);
  check_convolution_inputs(op);
  op.needs_workspace();
  op.holds_to_input("grad_out", &Params::grad_out);
  op.holds_to_output("grad_x", &Params::grad_x, &Params::grad_out);
  op.holds_to_output("grad_weight", &Params::grad_weight, &Params::weight);
  op.holds_to_output("grad_bias", &Params::grad_bias, &Params::x);
}

TEST_CASE("refusals: the merge") {
  using Params = MergeParams;
  const Op op(Params{rows(), rows(), lse(), lse(), rows(), lse()}, plan_merge, launch_merge);
  op.holds_to_device();
  op.holds_to_input("out_a", &Params::out_a);
  op.holds_to_input("out_b", &Params::out_b);
  op.holds_to_input("lse_a", &Params::lse_a);
  op.holds_to_input("lse_b", &Params::lse_b);
  op.holds_to_input("out", &Params::out);
  op.holds_to_input("lse", &Params::lse);
  op.accepts([](Params& params) { params.out = params.out_b; });
  op.launch_refuses("lse_a shares memory with lse", [](Params& params) { params.lse = params.lse_a; });
  op.launch_refuses("out and lse are written", [](Params& params) { params.lse.data = params.out.data; });
}

TEST_CASE("refusals: the rotary embedding") {
  using Params = RotaryParams;
  Params params;
  params.x = rows();
  params.cos = unbacked<2>(kF32, {16, 4});
  params.sin = unbacked<2>(kF32, {16, 4});
  params.first_positions = unbacked<1>(kI32, {params.x.size[0]});
  params.out = rows();
  const Op op(params, plan_rotary, launch_rotary);
  op.holds_to_device();
  op.holds_to_input("x", &Params::x);
  op.holds_to_input("cos", &Params::cos);
  op.holds_to_input("sin", &Params::sin);
  op.holds_to_input("first_positions", &Params::first_positions);
  op.holds_to_input("out", &Params::out);
  op.accepts([](Params& p) { p.out = p.x; });
  op.launch_refuses("cos shares memory with out", [](Params& p) { p.out.data = p.cos.data; });
}

IndexerInputs indexer() {
  IndexerInputs inputs;
  inputs.q = rows();
  inputs.k = unbacked<3>(kF16, {2, 5, 8});
  inputs.weights = unbacked<3>(kF32, {2, 16, 2});
  inputs.k_scale = unbacked<2>(kF32, {2, 5});
  return inputs;
}

template <class Params, class Plan>
void check_indexer(const Op<Params, Plan>& op) {
  op.holds_to_device();
  op.accepts([](Params& params) { params.pos0 = 7; });
  op.launch_refuses("pos0 must lie within", [](Params& params) { params.pos0 = INT64_MAX; });
  op.holds_to_input("q", &Params::q);
  op.holds_to_input("k", &Params::k);
  op.holds_to_input("weights", &Params::weights);
  op.holds_to_input("k_scale", &Params::k_scale);
  op.holds_to_absence("positions", &Params::positions);
  op.holds_to_absence("k_start", &Params::k_start);
  op.holds_to_absence("k_end", &Params::k_end);
  op.holds_to_absence("block_table", &Params::block_table);
  op.holds_to_option("scale", &Params::scale);
  op.holds_to_option("round_to_half", &Params::round_to_half);
  op.holds_to_option("use_fast_accum", &Params::use_fast_accum);
  op.holds_to_option("causal", &Params::causal);
  op.holds_to_option("ratio", &Params::ratio);
  op.holds_to_option("paged_keys", &Params::paged_keys);
  op.holds_to_option("is_packed", &Params::is_packed);
  op.holds_to_option("is_shuffled", &Params::is_shuffled);
  op.holds_to_output("out", &Params::out, &Params::weights);
  op.launch_refuses("the last stride of out must be 1", [](Params& params) { params.out.stride[2] = 2; });
}

TEST_CASE("refusals: the indexer") {
  const IndexerScoresParams scores{indexer(), unbacked<3>(kF32, {2, 16, 5})};
  const IndexerTopkParams topk{indexer(), unbacked<3>(kI32, {2, 16, 5})};
  check_indexer(Op(scores, plan_indexer_scores, launch_indexer_scores));
  const Op op(topk, plan_indexer_topk, launch_indexer_topk);
  check_indexer(op);
  op.needs_workspace();
  op.holds_to_option("workspace_limit", &IndexerTopkParams::workspace_limit);
  op.holds_to_option("sorted", &IndexerTopkParams::sorted);

  DryQueue queue;
  CHECK_THROWS_WITH_AS(launch_indexer_topk(topk, plan_indexer_scores(scores, queue.gpu), nullptr, queue),
                       "the plan was made for out as f32 [2, 16, 5], but it is i32 [2, 16, 5]",
                       InvalidArgument);
}

TEST_CASE("refusals: the indexer's listed scores and backward") {
  const SparseIndexerParams listed{indexer(), unbacked<3>(kI32, {2, 16, 7}), unbacked<3>(kF32, {2, 16, 7})};
  const Op scores(listed, plan_sparse_indexer_scores, launch_sparse_indexer_scores);
  check_indexer(scores);
  scores.holds_to_input("indices", &SparseIndexerParams::indices);
  scores.plan_refuses("can't go with causal", [](auto& params) { params.causal = true; });
  scores.plan_refuses("there is a block_table",
                      [](auto& params) { params.block_table = unbacked<2>(kI32, {2, 1}); });

  using Params = IndexerBackwardParams;
  const Op backward(
      Params{listed, listed.indices, listed.out, unbacked<4>(listed.q.dtype, listed.q.size),
             unbacked<3>(listed.k.dtype, listed.k.size), unbacked<3>(kF32, listed.weights.size)},
      plan_indexer_backward, launch_indexer_backward);
  backward.holds_to_device();
  backward.needs_workspace();
  backward.holds_to_input("q", &Params::q);
  backward.holds_to_input("indices", &Params::indices);
  backward.holds_to_input("grad_out", &Params::grad_out);
  backward.holds_to_output("grad_q", &Params::grad_q, &Params::q);
  backward.holds_to_output("grad_k", &Params::grad_k, &Params::k);
  backward.holds_to_output("grad_weights", &Params::grad_weights, &Params::weights);
  backward.holds_to_option("workspace_limit", &Params::workspace_limit);
  backward.launch_refuses("the last stride of grad_k must be 1",
                          [](Params& params) { params.grad_k->stride[2] = 2; });
  backward.plan_refuses("grad_out must have shape [2, 16, 5]",
                        [](Params& params) { params.indices.reset(); });
  backward.plan_refuses("q must be f16, bf16 or f32",
                        [](Params& params) { params.q.dtype = params.k.dtype = DType::e4m3fn; });
}

}  // namespace
}  // namespace hipattn::test

// Attention's options. The schemas of all its ops, public and private, and of the KV cache's ops are made
// from this one struct. Members have the names of hipattn::AttentionInputs, which says what they mean.
#pragma once

#include <optional>

#include "hipattn/attention.h"
#include "host/attention/inputs.h"
#include "torch/common/arguments.h"
#include "torch/common/call.h"

namespace hipattn::ops {

struct AttentionOptions : ArgumentStruct {
  OptionalTensor mask;
  std::optional<double> scale;
  bool causal = false;
  bool top_left = false;
  OptionalTensor seqlens_q, seqlens_k;
  int64_t window_left = -1, window_right = -1;
  double softcap = 0;
  OptionalTensor alibi_slopes, sinks;
  double dropout = 0;

  // These are the public arguments of torch.ops.hipattn.flash_attn after q, k and v.
  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("mask", mask);
    visit("scale", scale);
    visit("causal", causal);
    visit("causal_top_left", top_left);
    visit("seqlens_q", seqlens_q);
    visit("seqlens_k", seqlens_k);
    visit("window_left", window_left);
    visit("window_right", window_right);
    visit("softcap", softcap);
    visit("alibi_slopes", alibi_slopes);
    visit("sinks", sinks);
    visit("dropout_p", dropout);
  }

  // Hands the C++ API all but the mask, whose view depends on the batch's slices. `params` has q and any
  // offsets already.
  void copy_to(AttentionInputs& params, const Call& call) const {
    params.scale = scale;
    params.top_left = top_left;
    params.seqlens_q = call.view<1>("seqlens_q", seqlens_q);
    params.seqlens_k = call.view<1>(params.is_cache ? "cache_seqlens" : "seqlens_k", seqlens_k);
    params.window_left = window_left;
    params.window_right = causal ? 0 : window_right;
    params.softcap = static_cast<float>(softcap);
    if (alibi_slopes) {
      params.alibi_slopes = call.broadcast_view<2>("alibi_slopes", *alibi_slopes,
                                                   {host::sequence_count(params), params.q.size[2]});
    }
    params.sinks = call.view<1>("sinks", sinks);
    params.dropout = static_cast<float>(dropout);
  }
};

// The arguments with which attention's private ops begin. Tensors are [batch..., S, H, D].
struct AttentionArguments : AttentionOptions {
  at::Tensor q, k, v;
  OptionalTensor dropout_seed, offsets_q, offsets_k, block_table;
  OptionalTensor cache_index, left_padding;  // only the KV cache's ops have these
  OptionalTensor block_mask;                 // and they lack these
  int64_t block_rows = 0, block_keys = 0;    // the public op's block_size: autograd can save no list
  OptionalTensor k_descale, v_descale;
  int64_t key_splits = 0;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("q", q);
    visit("k", k);
    visit("v", v);
    AttentionOptions::for_each_field(visit);
    visit("dropout_seed", dropout_seed);
    visit("offsets_q", offsets_q);
    visit("offsets_k", offsets_k);
    visit("block_table", block_table);
    visit("block_mask", block_mask);
    visit("block_rows", block_rows);
    visit("block_keys", block_keys);
    for_each_serving_field(visit);
  }

  template <class Visit>
  void for_each_serving_field(const Visit& visit) {
    visit("k_descale", k_descale);
    visit("v_descale", v_descale);
    visit("num_splits", key_splits);
  }

  // `params` has q, k and any offsets already.
  void copy_serving_fields_to(AttentionParams& params, const Call& call) const {
    const std::array size{host::sequence_count(params), params.k.size[2]};
    if (k_descale) params.k_descale = call.broadcast_view<2>("k_descale", *k_descale, size);
    if (v_descale) params.v_descale = call.broadcast_view<2>("v_descale", *v_descale, size);
    params.key_splits = static_cast<int>(key_splits);
  }
};

// Those of the public ops for packed sequences, whose tensors have no batch dimension.
struct VarlenArguments : AttentionArguments {
  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("q", q);
    visit("k", k);
    visit("v", v);
    visit("cu_seqlens_q", offsets_q);
    visit("cu_seqlens_k", offsets_k);
    visit("block_table", block_table);
    AttentionOptions::for_each_field(visit);
    for_each_serving_field(visit);
  }
};

}  // namespace hipattn::ops

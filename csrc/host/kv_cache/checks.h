// The checks of the KV cache's arguments, for the C++ API and the torch op alike (see host/common/operand.h).
// They begin with attention's, in host/attention/checks.h. Each throws InvalidArgument.
#pragma once

#include "hipattn/kv_cache.h"
#include "host/attention/checks.h"

namespace hipattn::host {

// The inputs, and the fields that only a C++ caller can set.
void check_kv_cache_params(const KvCacheParams& params);

// At the launch of an append: the caches overlap neither themselves nor any other tensor of the call.
void require_separate_caches(const KvCacheParams& params);
void require_separate_caches(const SlotAppendParams& params);

// A C++ plan serves any strides, so there the launch checks this.
template <class Api>
void check_written_cache(const Operand<Api>& cache) {
  const auto& size = cache.shape;
  for (int dim = 0; Api::kIsTorch && dim < 4; ++dim) {
    require(cache.strides[dim] != 0 || size[dim] == 1 || size[0] * size[1] * size[2] * size[3] == 0,
            cache.name, " is written, so it can't be broadcast, but has strides ", cache.strides);
  }
}

template <class Api>
void check_new_tokens(const Operand<Api>& tokens, const Operand<Api>& cache, const Operand<Api>& q,
                      const typename Api::Size& count) {
  tokens.require_type_of(q);
  tokens.require_shape("[batch, new tokens, cache heads, head size]",
                       {q.shape[0], count, cache.shape[2], cache.shape[3]});
  require_count("the number of rows to append",
                product_of({known(q.shape[0]), known(count), known(cache.shape[2])}));
  check_written_cache(cache);
}

template <class Api>
void check_rotary(const Operand<Api>& cos, const Operand<Api>& sin, const Operand<Api>& q,
                  const typename Api::Size& capacity) {
  require(cos.type == q.type || cos.has_type(DType::f32), "rotary_cos must be ",
          typename Api::Type(DType::f32), " or have q's type, ", q.type, ", but is ", cos.type);
  require(cos.rank() == 2 && cos.shape[1] * 2 <= q.shape[3],
          "rotary_cos must be [positions, rotary_dim / 2] with rotary_dim at most q's head size, ",
          q.shape[3], ", but has shape ", cos.shape);
  require(cos.shape[0] >= capacity && cos.shape[0] > 0, "rotary_cos must have a row for each of the cache's ",
          capacity, " positions, and at least one, but has shape ", cos.shape);
  require(sin.type == cos.type && sin.shape == cos.shape, "rotary_sin must be like rotary_cos, ", cos.type,
          " ", cos.shape, ", but is ", sin.type, " ", sin.shape);
}

// Takes KvCacheParams, or the torch op's struct, whose members have the same names. That op may get one
// `length` for all sequences in place of seqlens_k. Unlike a length on the device, it can be refused.
template <class Api, class Inputs>
void check_kv_cache_inputs(const Api& api, const Inputs& inputs,
                           const std::optional<typename Api::Size>& length = std::nullopt) {
  using Size = typename Api::Size;
  const AttentionChecks attention(api, inputs, /*is_cache=*/true);
  attention.run();
  const Operand<Api>&q = attention.q, &k_cache = attention.k, &block_table = attention.block_table;
  const auto k = api.operand(Api::name("new_k", "k"), inputs.new_k);
  const auto v = api.operand(Api::name("new_v", "v"), inputs.new_v);
  const auto cos = api.operand("rotary_cos", inputs.rotary_cos);
  const auto sin = api.operand("rotary_sin", inputs.rotary_sin);

  require(!attention.offsets_q && !attention.seqlens_q, "a cache takes no offsets_q and no seqlens_q");
  require(!Api::kIsTorch || !(attention.mask || inputs.top_left || inputs.dropout > 0),
          "the cache's op takes no mask, causal_top_left or dropout_p");
  check_kv_splits(Api::name("key_splits", "num_splits"), inputs.key_splits);
  k.require_with(v);
  v.require_with(k);
  if (!length) k.require_with(attention.seqlens_k);
  cos.require_with(sin);
  sin.require_with(cos);
  cos.require_with(k);
  if (k) {
    k.require_rank(4, "[batch, new tokens, cache heads, head size]");
    check_new_tokens(k, k_cache, q, k.shape[1]);
    check_new_tokens(v, attention.v, q, k.shape[1]);
  }
  const Size capacity = block_table ? k_cache.shape[1] * block_table.shape[1] : k_cache.shape[1];
  if (cos) check_rotary(cos, sin, q, capacity);
  if (length) {
    const Size room = k ? capacity - k.shape[1] : capacity;
    require(*length >= 0 && *length <= room, "cache_seqlens must be from 0 to ", room,
            ", the cache's length less any new tokens, but is ", *length);
  }
}

template <class Api>
void check_slots(const Operand<Api>& slots, const Operand<Api>& k) {
  slots.require_index_type();
  require(slots.rank() == 1 && slots.shape[0] <= k.shape[0], slots.name, " must list slots for at most ",
          k.name, "'s ", k.shape[0], " tokens, but has shape ", slots.shape);
}

// Takes SlotAppendParams, or the torch op's struct.
template <class Api, class Inputs>
void check_slot_append_inputs(const Api& api, const Inputs& inputs) {
  const auto k = api.operand(Api::name("new_k", "k"), inputs.new_k);
  const auto v = api.operand(Api::name("new_v", "v"), inputs.new_v);
  const auto k_cache = api.operand(Api::name("k", "k_cache"), inputs.k);
  const auto v_cache = api.operand(Api::name("v", "v_cache"), inputs.v);
  const auto slots = api.operand(Api::name("slots", "slot_mapping"), inputs.slots);
  k.require_float();
  k.require_rank(3, "[tokens, cache heads, head size]");
  check_pages(k_cache, v_cache);
  check_cache_types(k_cache, v_cache, k);
  v.require_type_of(k);
  check_slots(slots, k);
  for (const auto& [tokens, cache] : {std::pair(&k, &k_cache), std::pair(&v, &v_cache)}) {
    tokens->require_shape("[tokens, cache heads, head size]", {k.shape[0], cache->shape[2], cache->shape[3]});
    require(cache->shape[3] <= kMaxAttentionHeadSize, cache->name, " has the head size ", cache->shape[3],
            ", but at most ", kMaxAttentionHeadSize, " is supported");
    check_written_cache(*cache);
  }
  check_descale(api.operand("k_descale", inputs.k_descale), k_cache, "[slots, key heads]", slots.shape[0]);
  check_descale(api.operand("v_descale", inputs.v_descale), v_cache, "[slots, key heads]", slots.shape[0]);
  require_count("the number of rows to append", product_of({known(slots.shape[0]), known(k.shape[1])}));
  require_count("the number of the cache's slots",
                product_of({std::max<int64_t>(1, known(k_cache.shape[0])), known(k_cache.shape[1])}));
}

}  // namespace hipattn::host

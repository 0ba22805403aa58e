// The checks of sparse attention's arguments, for the C++ API and the torch ops alike (see
// host/common/operand.h). Each throws InvalidArgument.
#pragma once

#include <cmath>

#include "hip/sparse/records.h"
#include "hipattn/sparse_attention.h"
#include "host/kv_cache/checks.h"

namespace hipattn::host {

// What the caller knows the arguments as.
struct SparseNames {
  const char *k = "k", *sinks = "sinks", *scale = "scale", *lengths = "lengths",
             *value_size = "the values' head size";
  const char *extra_k = "extra_k", *extra_indices = "extra_indices", *extra_lengths = "extra_lengths";
};

// `keys` has the values that the records hold, along its last dimension.
template <class Api>
void check_records(const Operand<Api>& cache, const Operand<Api>& keys) {
  const auto& bytes = cache.shape[3];
  require(bytes != 528 && bytes != 288, cache.name, " has records of ", bytes,
          " bytes, which are DeepSeek V4.1's. Only V3.2's of 656 bytes and V4's of 584 are supported");
  require(keys.has_type(DType::bf16), keys.name, " must be ", typename Api::Type(DType::bf16),
          " beside fp8 records, but is ", keys.type);
  const auto& size = keys.shape[-1];
  const auto holds = [&](const kernels::RecordLayout& layout) {
    return size == layout.head_size && bytes == layout.bytes;
  };
  require(cache.shape[2] == 1 && (holds(kernels::kV32Record) || holds(kernels::kV4Record)), cache.name,
          " must be [pages, page size, 1, 656] for a head size of 576, or [pages, page size, 1, 584] for "
          "512, but has shape ",
          cache.shape, ", and ", keys.name, "'s head size is ", size);
  require_count("the size of a page of records", known(cache.shape[1]), kernels::kLargestRecordPage);
}

template <class Api>
void check_sparse_pages(const Operand<Api>& cache) {
  cache.require_rank(4, "[pages, page size, heads, head size]");
  require(cache.shape[1] >= 1, cache.name, "'s page size must be at least 1, but it has shape ", cache.shape);
  require_count("the number of the cache's slots",
                product_of({std::max<int64_t>(1, known(cache.shape[0])), known(cache.shape[1])}));
}

template <class Api>
void check_sparse_keys(const Operand<Api>& k, const Operand<Api>& q, bool is_paged) {
  if (is_paged) {
    check_sparse_pages(k);
    if (k.is_fp8()) return check_records(k, q);
  } else {
    k.require_rank(4, "[batch, keys, heads, head size]");
    require(k.shape[0] == q.shape[0], k.name, " must have q's batch size, ", q.shape[0], ", but has shape ",
            k.shape);
    require_count("the number of keys", known(k.shape[1]));
  }
  k.require_type_of(q);
  require(k.shape[3] == q.shape[3], k.name, " must have q's head size, ", q.shape[3], ", but has ",
          k.shape[3]);
  require(k.shape[2] > 0 ? q.shape[2] % k.shape[2] == 0 : q.shape[2] == 0, k.name, "'s ", k.shape[2],
          " heads must divide q's ", q.shape[2]);
}

template <class Api>
void check_list(const Operand<Api>& indices, const Operand<Api>& lengths, const Operand<Api>& q) {
  indices.require_type(DType::i32);
  indices.require_rank(3, "[batch, tokens, topk]");
  indices.require_shape("[batch, tokens, topk]", {q.shape[0], q.shape[1], indices.shape[2]});
  require_count("topk", known(indices.shape[2]), kMaxCount / 2);
  lengths.require_type(DType::i32);
  lengths.require_broadcast("[batch, tokens]", {q.shape[0], q.shape[1]});
}

template <class Api>
void check_sequences(const Operand<Api>& block_table, const Operand<Api>& lengths, const Operand<Api>& k,
                     const Operand<Api>& q) {
  block_table.require_type(DType::i32);
  require(block_table.rank() == 2 && block_table.shape[0] == q.shape[0],
          "block_table must have a row for each of the ", q.shape[0], " sequences, but has shape ",
          block_table.shape);
  require_count("the number of keys that a row of block_table covers",
                product_of({known(block_table.shape[1]), known(k.shape[1])}));
  block_table.require_with(lengths);
  lengths.require_type(DType::i32);
  lengths.require_shape("[batch, 1]", {q.shape[0], 1});
}

// Takes SparseAttentionInputs, or a torch op's struct, whose members have the same names.
template <class Api, class Inputs>
void check_sparse_inputs(const Api& api, const Inputs& inputs, const typename Api::Size& value_size,
                         const SparseNames& names = {}) {
  const auto q = api.operand("q", inputs.q), k = api.operand(names.k, inputs.k),
             v = api.operand("v", inputs.v);
  const auto indices = api.operand("indices", inputs.indices),
             lengths = api.operand(names.lengths, inputs.lengths);
  const auto block_table = api.operand("block_table", inputs.block_table),
             sinks = api.operand(names.sinks, inputs.sinks);
  const auto extra_k = api.operand(names.extra_k, inputs.extra_k);
  const auto extra_indices = api.operand(names.extra_indices, inputs.extra_indices);
  const auto extra_lengths = api.operand(names.extra_lengths, inputs.extra_lengths);
  q.require_float();
  q.require_rank(4, "[batch, tokens, heads, head size]");
  require(q.shape[3] <= kMaxSparseHeadSize, "q has the head size ", q.shape[3], ", but at most ",
          kMaxSparseHeadSize, " is supported");
  require_count("the number of query rows",
                product_of({std::max<int64_t>(1, known(q.shape[0])), std::max<int64_t>(1, known(q.shape[1])),
                            std::max<int64_t>(1, known(q.shape[2]))}));
  check_sparse_keys(k, q, inputs.is_paged);
  require(!v || !inputs.is_paged, "pages take no v: their values are the keys' first columns");
  v.require_type_of(q);
  v.require_shape("[batch, keys, heads, value size]", {k.shape[0], k.shape[1], k.shape[2], value_size});
  require(value_size >= 0 && value_size <= kMaxSparseValueSize, names.value_size, " must be from 0 to ",
          kMaxSparseValueSize, ", but is ", value_size);
  require(v || value_size <= q.shape[3], names.value_size, " must be at most q's head size, ", q.shape[3],
          ", but is ", value_size);
  sinks.require_float();
  sinks.require_shape("[heads]", {q.shape[2]});
  if (inputs.scale)
    require(std::isfinite(static_cast<float>(*inputs.scale)), names.scale, " must be finite, but is ",
            *inputs.scale);

  require(indices || block_table, "either indices or block_table must be given");
  indices.require_without(block_table);
  require(!inputs.causal || block_table, "causal must be false with indices, which say what each token sees");
  require(inputs.is_paged || !block_table, "block_table needs is_paged");
  if (indices) check_list(indices, lengths, q);
  if (block_table) check_sequences(block_table, lengths, k, q);

  extra_k.require_with(indices);
  extra_k.require_with(extra_indices);
  extra_indices.require_with(extra_k);
  extra_lengths.require_with(extra_k);
  if (!extra_k) return;
  extra_k.require_without(v);
  check_sparse_keys(extra_k, q, inputs.is_paged);
  require(extra_k.is_fp8() == k.is_fp8() && extra_k.shape[2] == k.shape[2], extra_k.name,
          " must have the heads and the kind of keys of ", k.name);
  check_list(extra_indices, extra_lengths, q);
}

// Takes RecordAppendParams, or the torch op's struct.
template <class Api, class Inputs>
void check_record_append_inputs(const Api& api, const Inputs& inputs) {
  const auto k = api.operand(Api::name("new_k", "k"), inputs.new_k);
  const auto cache = api.operand(Api::name("k", "k_cache"), inputs.k);
  k.require_rank(2, "[tokens, head size]");
  check_sparse_pages(cache);
  require(cache.is_fp8(), cache.name, " must hold fp8 records, but is ", cache.type);
  check_records(cache, k);
  check_written_cache(cache);
  check_slots(api.operand(Api::name("slots", "slot_mapping"), inputs.slots), k);
  require_count("the number of tokens", known(k.shape[0]));
}

}  // namespace hipattn::host

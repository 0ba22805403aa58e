// The checks of attention's arguments, for the C++ API and the torch ops alike (see host/common/operand.h).
// Each throws InvalidArgument.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hipattn/attention_backward.h"
#include "host/common/operand.h"

namespace hipattn::host {

// The inputs, and then the tensors that only a C++ caller supplies.
void check_attention_params(const AttentionParams& params);
void check_attention_params(const AttentionBackwardParams& params);

// Kernels index it by row.
void require_dense_state(const TensorView<4>& softmax_state);

inline void check_kv_splits(const char* name, int64_t splits) {
  require(splits >= 0 && splits <= kMaxKeySplits, name, " must be from 1 to ", kMaxKeySplits,
          ", or 0 to have it chosen, but is ", splits);
}

// The product of q's batch dimensions.
template <class Size>
int64_t known_batch(const Shape<Size>& q) {
  int64_t batch = 1;
  for (int dim = 0; dim < q.rank() - 3; ++dim) batch = product_of({batch, known(q[dim])});
  return batch;
}

template <class Size>
void check_backward_size(const Shape<Size>& q) {
  require_count("for a backward pass, the batch size times the query length times the heads",
                product_of({known_batch(q), known(q[-3]), known(q[-2])}));
}

// How many blocks of a block mask cover `length`. No length passes kMaxCount, so the sum can't overflow.
template <class Size>
Size blocks_over(const Size& length, int64_t block) {
  block = std::clamp<int64_t>(block, 1, kMaxCount);
  return (length + (block - 1)) / block;
}

// Of K and V in a cache. `tokens` is a tensor of queries or new keys.
template <class Api>
void check_cache_types(const Operand<Api>& k, const Operand<Api>& v, const Operand<Api>& tokens) {
  using Type = typename Api::Type;
  if (k.is_fp8()) {
    require(tokens.has_type(DType::f16) || tokens.has_type(DType::bf16), tokens.name, " must be ",
            Type(DType::f16), " or ", Type(DType::bf16), " beside an fp8 cache, but is ", tokens.type);
  } else {
    require(k.type == tokens.type, k.name, " must have ", tokens.name, "'s type, ", tokens.type, ", or be ",
            Type(DType::e4m3fn), " or ", Type(DType::e4m3fnuz), ", but is ", k.type);
  }
  v.require_type_of(k.is_fp8() ? k : tokens);
}

template <class Api>
void check_pages(const Operand<Api>& k, const Operand<Api>& v) {
  for (const Operand<Api>* cache : {&k, &v}) cache->require_rank(4, "[pages, page size, heads, head size]");
  require(k.shape[1] > 0, k.name, "'s page size must be at least 1, but it has shape ", k.shape);
  require(v.shape.without_last(1) == k.shape.without_last(1), v.name,
          " must have the pages, page size and heads of ", k.name, ", ", k.shape, ", but has shape ",
          v.shape);
}

// `rows` is what `layout` names first.
template <class Api>
void check_descale(const Operand<Api>& descale, const Operand<Api>& cache, const char* layout,
                   const typename Api::Size& rows) {
  if (!descale) return;
  require(cache.is_fp8(), descale.name, " is for an fp8 cache, but ", cache.name, " is ", cache.type);
  descale.require_type(DType::f32);
  descale.require_broadcast(layout, {rows, cache.shape[2]});
}

// Checks AttentionInputs, or the torch ops' struct, whose members have the same names.
template <class Api, class Inputs>
class AttentionChecks {
  using Size = typename Api::Size;

 public:
  // `is_cache` is for a call of the KV cache. q, k and v have `rank` dimensions, of which SDPA may add some.
  AttentionChecks(const Api& api, const Inputs& inputs, bool is_cache = false, int rank = 4)
      : api_(api), inputs_(inputs), is_cache_(is_cache), rank_(rank) {}

  void run() const {
    q.require_float();
    check_head(q);
    const Size sequences = check_sequences();
    check_keys();
    check_lengths(sequences);
    check_descale(k_descale, k, "[sequences, key heads]", sequences);
    check_descale(v_descale, v, "[sequences, key heads]", sequences);
    check_limits(offsets_q ? known(sequences) : known_batch(q.shape));
    check_mask();
    check_block_mask();
    check_alibi_slopes(sequences);
    sinks.require_float();
    sinks.require_shape("[heads]", {q.shape[-2]});
    require(rank_ == 4 || !(seqlens_q || seqlens_k || alibi_slopes || sinks),
            "lengths, slopes and sinks need one batch dimension, but q has shape ", q.shape);
    check_numbers();
  }

 private:
  const char* name_in_cache(const char* name, const char* in_torch_cache) const {
    return is_cache_ ? Api::name(name, in_torch_cache) : name;
  }

  void check_numbers() const {
    const float scale = inputs_.scale.value_or(1), softcap = inputs_.softcap;
    require(std::isfinite(scale), "scale must be finite in float32, but is ", inputs_.scale.value_or(1));
    // The kernels take scale / softcap as one float.
    require(
        inputs_.softcap == 0 || (softcap > 0 && std::isnormal(softcap) && std::isfinite(scale / softcap)),
        "softcap must be 0 for none, or a positive, normal float32 that leaves scale / softcap finite, but "
        "is ",
        inputs_.softcap);
    require(inputs_.dropout >= 0 && inputs_.dropout <= 1, Api::name("dropout", "dropout_p"),
            " must be from 0 to 1, but is ", inputs_.dropout);
    // In C++, any negative side has no limit.
    require(!Api::kIsTorch || (inputs_.window_left >= -1 && inputs_.window_right >= -1),
            "each side of the window must be a number of keys, or -1 for no limit, but they are (",
            inputs_.window_left, ", ", inputs_.window_right, ")");
  }

  void check_head(const Operand<Api>& tensor) const {
    tensor.require_rank(rank_, "[batch, length, heads, head size]");
    require(tensor.shape[-1] <= kMaxAttentionHeadSize, tensor.name, " has the head size ", tensor.shape[-1],
            ", but at most ", kMaxAttentionHeadSize, " is supported");
  }

  // Checks the offsets and the block table, and returns the number of sequences.
  Size check_sequences() const {
    if (offsets_q) check_packed_key_lengths();
    offsets_k.require_with(offsets_q);
    if (offsets_q) {
      offsets_q.require_type(DType::i32);
      offsets_k.require_type(DType::i32);
      require(q.shape[0] == 1, "packed sequences need a batch size of 1, but q has ", q.shape[0]);
      require(offsets_q.rank() == 1 && offsets_q.shape[0] > 0, offsets_q.name,
              " must have shape [sequences + 1], but has ", offsets_q.shape);
      require(!offsets_k || offsets_k.shape == offsets_q.shape, offsets_k.name, " must have the shape of ",
              offsets_q.name, ", ", offsets_q.shape, ", but has ", offsets_k.shape);
    }
    Size sequences = offsets_q ? offsets_q.shape[0] - 1 : q.shape[0];
    block_table.require_without(cache_index);
    block_table.require_type(DType::i32);
    require(!block_table || (block_table.rank() == 2 && block_table.shape[0] == sequences),
            "block_table must have a row for each of the ", sequences, " sequences, but has shape ",
            block_table.shape);
    return sequences;
  }

  void check_packed_key_lengths() const {
    seqlens_k.require_without(offsets_k);
    seqlens_k.require_with(block_table);
    require(offsets_k || seqlens_k, offsets_q.name, " needs ", offsets_k.name, ", or ", seqlens_k.name,
            " with block_table, but both are ", Api::kAbsent);
  }

  void check_lengths(const Size& sequences) const {
    for (const Operand<Api>* list : {&seqlens_q, &seqlens_k, &cache_index, &left_padding}) {
      if (!*list) continue;
      list->require_type(DType::i32);
      if (list != &seqlens_k) list->require_without(offsets_q);
      list->require_shape(offsets_q ? "[sequences]" : "[batch]", {sequences});
    }
  }

  void check_keys() const {
    if (block_table) check_pages(k, v);
    check_head(k);
    check_head(v);
    const bool is_indexed = block_table || cache_index;
    if (is_cache_ || is_indexed) {
      check_cache_types(k, v, q);
      require(k.shape[-1] == q.shape[-1], k.name, " must have q's head size, ", q.shape[-1],
              ", but has shape ", k.shape);
      require(is_indexed || k.shape[0] >= q.shape[0], k.name, " must hold at least q's ", q.shape[0],
              " sequences, or come with ", cache_index.name, " or block_table, but has shape ", k.shape);
    } else {
      k.require_type_of(q);
      v.require_type_of(q);
      require(k.shape.without_last(3) == q.shape.without_last(3) && k.shape[-1] == q.shape[-1],
              "k must have the batch and head size of q, ", q.shape, ", but has shape ", k.shape);
    }
    require(v.shape.without_last(1) == k.shape.without_last(1), v.name,
            " must have the batch, length and heads of ", k.name, ", ", k.shape, ", but has shape ", v.shape);
    const Size &heads = q.shape[-2], &kv_heads = k.shape[-2];
    require(heads == kv_heads || (kv_heads > 0 && heads % kv_heads == 0), k.name, " has ", kv_heads,
            " heads, but must have a number that divides q's ", heads);
  }

  void check_limits(int64_t sequences) const {
    const int64_t heads = known(q.shape[-2]), keys = known(k.shape[-3]);
    const int64_t group = heads == 0 ? 1 : heads / std::max<int64_t>(known(k.shape[-2], heads), 1);
    require_count("the query length times the query heads of a key head",
                  product_of({known(q.shape[-3]), group}));
    require_count("the key length", keys);
    if (block_table) {
      require_count("the number of keys that block_table reaches",
                    product_of({keys, known(block_table.shape[1])}));
    }
    require_count("the batch size", sequences);
    require_count("the batch size times the heads", product_of({std::max<int64_t>(sequences, 1), heads}));
    require_count("the first size of k", known(k.shape[0]));
  }

  void check_mask() const {
    if (!mask) return;
    require(mask.has_type(DType::boolean) || is_float(mask.type), "mask must be bool or float, but is ",
            mask.type);
    check_over_scores(mask, "queries, keys", q.shape[-3], k.shape[-3]);
  }

  void check_block_mask() const {
    const int64_t rows = inputs_.block_rows, keys = inputs_.block_keys;
    const char* const size_name = Api::name("block_rows and block_keys", "block_size");
    if (!block_mask) {
      require(rows == 0 && keys == 0, size_name, " must come with block_mask, which is ", Api::kAbsent);
      return;
    }
    block_mask.require_type(DType::boolean);
    require(rows > 0 && keys > 0, size_name, " must be positive, not (", rows, ", ", keys, ")");
    check_over_scores(block_mask, "blocks of queries, blocks of keys", blocks_over(q.shape[-3], rows),
                      blocks_over(k.shape[-3], keys));
  }

  // Of either mask. `last_two` names its `rows` and `columns`.
  void check_over_scores(const Operand<Api>& tensor, const char* last_two, const Size& rows,
                         const Size& columns) const {
    for (const Operand<Api>* other : {&offsets_q, &block_table, &left_padding})
      tensor.require_without(*other);
    const auto scores_size = [&](int dim) -> const Size& {
      if (dim >= -2) return dim == -1 ? columns : rows;
      return q.shape[dim == -3 ? -2 : dim];
    };
    bool fits = tensor.rank() <= rank_;
    for (int dim = -1; fits && dim >= -tensor.rank(); --dim) {
      fits = (Api::kIsTorch && tensor.shape[dim] == 1) || tensor.shape[dim] == scores_size(dim);
    }
    if (fits) return;
    std::vector<Size> scores;
    for (int dim = -rank_; dim < 0; ++dim) scores.push_back(scores_size(dim));
    refuse(tensor.name, " must ", Api::kIsTorch ? "broadcast to" : "have shape", " [batch, heads, ", last_two,
           "] = ", Shape(scores.data(), scores.size()), ", but has shape ", tensor.shape);
  }

  void check_alibi_slopes(const Size& sequences) const {
    if (!alibi_slopes) return;
    alibi_slopes.require_type(DType::f32);
    const Shape<Size>& shape = alibi_slopes.shape;
    const bool batch_fits =
        shape.rank() == 1 ||
        (shape.rank() == 2 && ((Api::kIsTorch && shape[0] == 1) || shape[0] == sequences));
    require(batch_fits && shape[-1] == q.shape[-2], "alibi_slopes must have shape ",
            Api::kIsTorch ? "[heads] or " : "", "[batch, heads] = [", sequences, ", ", q.shape[-2],
            "], but has ", shape);
  }

  const Api& api_;
  const Inputs& inputs_;
  bool is_cache_;
  int rank_;

 public:
  const Operand<Api> q = api_.operand("q", inputs_.q);
  const Operand<Api> k = api_.operand(name_in_cache("k", "k_cache"), inputs_.k);
  const Operand<Api> v = api_.operand(name_in_cache("v", "v_cache"), inputs_.v);
  const Operand<Api> mask = api_.operand("mask", inputs_.mask);
  const Operand<Api> block_mask = api_.operand("block_mask", inputs_.block_mask);
  const Operand<Api> alibi_slopes = api_.operand("alibi_slopes", inputs_.alibi_slopes);
  const Operand<Api> sinks = api_.operand("sinks", inputs_.sinks);
  const Operand<Api> seqlens_q = api_.operand("seqlens_q", inputs_.seqlens_q);
  const Operand<Api> seqlens_k = api_.operand(
      inputs_.offsets_q ? Api::name("seqlens_k", "seqused_k") : name_in_cache("seqlens_k", "cache_seqlens"),
      inputs_.seqlens_k);
  const Operand<Api> offsets_q = api_.operand(Api::name("offsets_q", "cu_seqlens_q"), inputs_.offsets_q);
  const Operand<Api> offsets_k = api_.operand(Api::name("offsets_k", "cu_seqlens_k"), inputs_.offsets_k);
  const Operand<Api> cache_index =
      api_.operand(Api::name("cache_index", "cache_batch_idx"), inputs_.cache_index);
  const Operand<Api> left_padding =
      api_.operand(Api::name("left_padding", "cache_leftpad"), inputs_.left_padding);
  const Operand<Api> block_table = api_.operand("block_table", inputs_.block_table);
  const Operand<Api> k_descale = api_.operand("k_descale", inputs_.k_descale);
  const Operand<Api> v_descale = api_.operand("v_descale", inputs_.v_descale);
};

}  // namespace hipattn::host

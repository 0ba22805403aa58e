// Runs one causal step over a paged cache, and checks each sequence against the double reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "hip/attention/forward_tiles.h"
#include "kernels/attention_run.h"

namespace hipattn::test {

struct PagedSequence {
  int queries, keys;
};

struct PagedCase {
  AttentionCase shape;  // but for its batch and lengths
  DType cache;
  std::vector<PagedSequence> sequences;
  int page_size = 16;
  int row_padding = 0;    // elements after each row of the cache
  int spare_queries = 0;  // after the last sequence
  bool is_packed = true;  // or else every sequence has as many queries
};

class PagedRun {
 public:
  // A slot that holds no key has NaN, and an entry of the table that has no page has -1.
  explicit PagedRun(PagedCase paged) : case_(std::move(paged)) {
    case_.shape.window_right = 0;
    for (const auto& [queries, keys] : case_.sequences) {
      offsets_.push_back(offsets_.back() + queries);
      lengths.push_back(keys);
      pages_ += pages_for(keys);
      table_width_ = std::max(table_width_, pages_for(keys));
    }
    std::vector<int> order(pages_);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(1));
    for (const PagedSequence& sequence : case_.sequences) {
      for (int entry = 0; entry < table_width_; ++entry) {
        table.push_back(entry < pages_for(sequence.keys) ? order.back() : -1);
        if (table.back() >= 0) order.pop_back();
      }
    }
    q = random_values(shape().dtype, tokens() * shape().heads * shape().head_size, 1);
    k = random_cache(shape().head_size, 2);
    v = random_cache(shape().value_size, 3);
    for (int index = 0; index < sequences() * shape().key_heads; ++index) {
      k_descale.push_back(is_fp8(case_.cache) ? 0.75 + index / 8.0 : 1);
      v_descale.push_back(is_fp8(case_.cache) ? 1.5 - index / 16.0 : 1);
    }
  }

  // For a sequence whose numbers a test has spoiled.
  void expect_nan(int sequence) { spoiled_.push_back(sequence); }

  // Plans for a device of four compute units, so that the kernels and splits are the same on every device.
  AttentionPlan check(int key_splits = 0, KernelPath path = KernelPath::automatic) {
    Device device = test_queue().device();
    device.compute_units = 4;
    device.is_specialized = false;
    AttentionParams params = upload();
    params.key_splits = key_splits;
    const int64_t batch = params.q.size[0], queries = params.q.size[1], heads = shape().heads;
    const Buffer out(shape().dtype, Values(tokens() * heads * shape().value_size, kUnwritten));
    const Buffer lse(DType::f32, Values(tokens() * heads, kUnwritten));
    params.out = out.view<4>({batch, queries, heads, shape().value_size});
    params.lse = lse.view<3>({batch, heads, queries});
    const AttentionPlan plan = plan_attention(params, device, path);
    launch_attention(params, plan, Buffer::workspace(plan.workspace_bytes).data(), test_queue());
    const AttentionResults expected = reference();
    CHECK_CLOSE(out.download(), expected.out,
                is_exact ? Tolerance{} : tolerance_for(shape().dtype, expected.out));
    CHECK_CLOSE(lse.download(), expected.lse, tolerance_for(DType::f32, expected.lse));
    return plan;
  }

  // A test may change these before `check`. The caches are [pages, page size, heads, columns].
  Values q, k, v, k_descale, v_descale, table, lengths;
  bool is_exact = false;

 private:
  static constexpr double kUnwritten = 777;

  const AttentionCase& shape() const { return case_.shape; }
  int sequences() const { return static_cast<int>(case_.sequences.size()); }
  int64_t tokens() const { return static_cast<int64_t>(offsets_.back()) + case_.spare_queries; }
  int pages_for(int keys) const { return (keys + case_.page_size - 1) / case_.page_size; }

  int64_t slot_of(int sequence, int key) const {
    const auto page = static_cast<int64_t>(table[sequence * table_width_ + key / case_.page_size]);
    return page * case_.page_size + key % case_.page_size;
  }

  Values random_cache(int columns, uint64_t seed) const {
    const int64_t row = int64_t{shape().key_heads} * columns;
    const Values drawn = random_values(case_.cache, row * pages_ * case_.page_size, seed);
    Values cache(drawn.size(), NAN);
    for (int sequence = 0; sequence < sequences(); ++sequence) {
      for (int key = 0; key < case_.sequences[sequence].keys; ++key) {
        const int64_t first = slot_of(sequence, key) * row;
        std::copy_n(drawn.begin() + first, row, cache.begin() + first);
      }
    }
    return cache;
  }

  template <int Rank>
  TensorView<Rank> filled(DType dtype, const std::array<int64_t, Rank>& size, const Values& values) {
    return buffers_.emplace_back(dtype, values).template view<Rank>(size);
  }

  TensorView<4> upload_cache(const Values& values, int columns) {
    Values padded;
    for (auto row = values.begin(); row != values.end(); row += columns) {
      padded.insert(padded.end(), row, row + columns);
      padded.insert(padded.end(), case_.row_padding, NAN);
    }
    TensorView<4> view = filled<4>(
        case_.cache, {pages_, case_.page_size, shape().key_heads, columns + case_.row_padding}, padded);
    view.size[3] = columns;
    return view;
  }

  AttentionParams upload() {
    const int64_t batch = case_.is_packed ? 1 : sequences();
    AttentionParams params;
    params.q = filled<4>(shape().dtype, {batch, tokens() / batch, shape().heads, shape().head_size}, q);
    params.k = upload_cache(k, shape().head_size);
    params.v = upload_cache(v, shape().value_size);
    params.block_table = filled<2>(DType::i32, {sequences(), table_width_}, table);
    params.seqlens_k = filled<1>(DType::i32, {sequences()}, lengths);
    if (case_.is_packed) params.offsets_q = filled<1>(DType::i32, {sequences() + 1}, offsets_);
    if (is_fp8(case_.cache)) {
      params.k_descale = filled<2>(DType::f32, {sequences(), shape().key_heads}, k_descale);
      params.v_descale = filled<2>(DType::f32, {sequences(), shape().key_heads}, v_descale);
    }
    params.scale = static_cast<float>(shape().scale);
    params.window_left = shape().window_left;
    params.window_right = shape().window_right;
    params.softcap = static_cast<float>(shape().softcap);
    if (!shape().sinks.empty()) params.sinks = filled<1>(DType::f32, {shape().heads}, shape().sinks);
    if (!shape().slopes.empty()) {
      params.alibi_slopes = filled<2>(DType::f32, {1, shape().heads}, shape().slopes);
      params.alibi_slopes->size[0] = sequences();
      params.alibi_slopes->stride[0] = 0;
    }
    return params;
  }

  Values gather(const Values& cache, const Values& descales, int sequence, int columns) const {
    const int heads = shape().key_heads;
    Values dense;
    for (int key = 0; key < case_.sequences[sequence].keys; ++key) {
      for (int index = 0; index < heads * columns; ++index) {
        dense.push_back(cache[slot_of(sequence, key) * heads * columns + index] *
                        descales[sequence * heads + index / columns]);
      }
    }
    return dense;
  }

  AttentionResults reference_of(int sequence) const {
    AttentionCase dense = shape();
    dense.queries = case_.sequences[sequence].queries;
    dense.keys = case_.sequences[sequence].keys;
    AttentionValues values = random_attention_values(dense);
    if (std::count(spoiled_.begin(), spoiled_.end(), sequence) > 0)
      return {Values(values.grad_out.size(), NAN), Values(values.grad_lse.size(), NAN)};
    const auto first = static_cast<int64_t>(offsets_[sequence]) * dense.heads * dense.head_size;
    std::copy_n(q.begin() + first, values.q.size(), values.q.begin());
    values.k = gather(k, k_descale, sequence, dense.head_size);
    values.v = gather(v, v_descale, sequence, dense.value_size);
    return reference_attention(dense, values);
  }

  AttentionResults reference() const {
    const int heads = shape().heads;
    AttentionResults all{{}, Values(tokens() * heads, -INFINITY)};
    for (int sequence = 0; sequence < sequences(); ++sequence) {
      const AttentionResults own = reference_of(sequence);
      all.out.insert(all.out.end(), own.out.begin(), own.out.end());
      const int64_t queries = case_.sequences[sequence].queries;
      const auto first = static_cast<int64_t>(offsets_[sequence]);
      for (int head = 0; head < heads; ++head) {
        const int64_t to = case_.is_packed ? head * tokens() + first : first * heads + head * queries;
        std::copy_n(own.lse.begin() + head * queries, queries, all.lse.begin() + to);
      }
    }
    all.out.resize(tokens() * heads * shape().value_size);
    return all;
  }

  PagedCase case_;
  Values offsets_{0};
  int pages_ = 0, table_width_ = 0;
  std::vector<int> spoiled_;
  std::vector<Buffer> buffers_;
};

}  // namespace hipattn::test

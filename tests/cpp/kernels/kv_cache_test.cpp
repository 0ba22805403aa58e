// Appends with rotary embedding, and attention over the cache, against the double reference.
#include "hipattn/kv_cache.h"

#include <algorithm>
#include <cmath>

#include "hip/attention/forward_tiles.h"
#include "hipattn/error.h"
#include "kernels/attention_reference.h"
#include "support/support.h"

namespace hipattn::test {
namespace {

constexpr int kBatch = 2, kHeads = 2, kTokens = 3, kCapacity = 96;

// The cache has one head. One that is not paged counts as pages of kCapacity, of which a sequence has one.
struct CacheCase {
  DType dtype, table_dtype;
  int head_size, pairs;
  bool interleaved;
  int page_size, pages;
  Values table, lengths;
  int key_splits = 1;
  DType cache = dtype;
};

// Causal attention of kTokens new queries, keys and values.
class CacheRun {
 public:
  explicit CacheRun(const CacheCase& shape) : shape_(shape) {
    for (int index = 0; index < kCapacity * shape.pairs; ++index) {
      cos_.push_back(round_to(shape.table_dtype, std::cos(index)));
      sin_.push_back(round_to(shape.table_dtype, std::sin(index)));
    }
    const int64_t size = shape.head_size;
    params.q = filled<4>(shape.dtype, {kBatch, kTokens, kHeads, size}, q_);
    params.new_k = filled<4>(shape.dtype, {kBatch, kTokens, 1, size}, new_k_);
    params.new_v = filled<4>(shape.dtype, {kBatch, kTokens, 1, size}, new_v_);
    params.k = k_buffer_.view<4>({shape.pages, shape.page_size, 1, size});
    params.v = v_buffer_.view<4>(params.k.size);
    params.rotary_cos = filled<2>(shape.table_dtype, {kCapacity, shape.pairs}, cos_);
    params.rotary_sin = filled<2>(shape.table_dtype, {kCapacity, shape.pairs}, sin_);
    params.rotary_interleaved = shape.interleaved;
    params.seqlens_k = filled<1>(DType::i32, {kBatch}, shape.lengths);
    if (shape.page_size == kCapacity) {
      params.cache_index = filled<1>(DType::i32, {kBatch}, shape.table);
    } else {
      params.block_table = filled<2>(DType::i32, {kBatch, kCapacity / shape.page_size}, shape.table);
    }
    if (is_fp8(shape.cache)) {
      params.k_descale = filled<2>(DType::f32, {kBatch, 1}, k_descale_);
      params.v_descale = filled<2>(DType::f32, {kBatch, 1}, v_descale_);
    }
    params.scale = 0.125F;
    params.window_right = 0;
    params.key_splits = shape.key_splits;
    params.out = out_buffer_.view<4>(params.q.size);
    params.lse = filled<3>(DType::f32, {kBatch, kHeads, kTokens}, Values(size_t{kBatch} * kHeads * kTokens));
  }

  KvCachePlan launch() const {
    const KvCachePlan plan = plan_kv_cache(params, test_queue().device());
    const Buffer workspace = Buffer::workspace(plan.workspace_bytes);
    launch_kv_cache(params, plan, workspace.data(), test_queue());
    return plan;
  }

  void check_caches(Tolerance for_keys = {}) const {
    CHECK_CLOSE(k_buffer_.download(), k_, for_keys);
    CHECK_CLOSE(v_buffer_.download(), v_);
  }

  // Returns the kernel that attended.
  KernelId launch_and_check() {
    const KvCachePlan plan = launch();
    for (int row = 0; row < kBatch * kTokens; ++row) append(row);
    const double unit = epsilon(shape_.dtype);
    check_caches({epsilon(DType::f32) * largest_magnitude(k_), unit / 2});
    const Values expected = attend();
    CHECK_CLOSE(out_buffer_.download(), expected,
                Tolerance{(shape_.dtype == DType::f32 ? 16 : 1) * unit * largest_magnitude(expected), 0});
    return plan.attention.forward.kernel;
  }

  KvCacheParams params;

 private:
  Values random_rows(DType dtype, int rows, uint64_t seed) const {
    return random_values(dtype, int64_t{rows} * shape_.head_size, seed);
  }

  void write_row(const double* row, double descale, double* to) const {
    std::transform(row, row + shape_.head_size, to, [&](double value) {
      return is_fp8(shape_.cache) ? round_to(shape_.cache, round_to(shape_.dtype, value) / descale) : value;
    });
  }

  void read_row(const double* row, double descale, double* to) const {
    std::transform(row, row + shape_.head_size, to,
                   [&](double code) { return is_fp8(shape_.cache) ? code * descale : code; });
  }

  template <int Rank>
  TensorView<Rank> filled(DType dtype, const std::array<int64_t, Rank>& size, const Values& values) {
    return inputs_.emplace_back(dtype, values).template view<Rank>(size);
  }

  double* row_in(Values& values, int row) const { return values.data() + int64_t{row} * shape_.head_size; }

  int page_of(int sequence, int position) const {
    return static_cast<int>(shape_.table[(sequence * kCapacity + position) / shape_.page_size]);
  }

  void rotate(double* row, int position) const {
    for (int pair = 0; pair < shape_.pairs; ++pair) {
      const int angle = std::min(position, kCapacity - 1) * shape_.pairs + pair;
      const int x = shape_.interleaved ? 2 * pair : pair;
      const int y = x + (shape_.interleaved ? 1 : shape_.pairs);
      const double old_x = row[x];
      row[x] = old_x * cos_[angle] - row[y] * sin_[angle];
      row[y] = row[y] * cos_[angle] + old_x * sin_[angle];
    }
  }

  void append(int row) {
    const int position = static_cast<int>(shape_.lengths[row / kTokens]) + row % kTokens;
    for (int head = 0; head < kHeads; ++head) rotate(row_in(q_, row * kHeads + head), position);
    const int page = position < kCapacity ? page_of(row / kTokens, position) : -1;
    if (page < 0 || page >= shape_.pages) return;
    const int slot = page * shape_.page_size + position % shape_.page_size;
    rotate(row_in(new_k_, row), position);
    write_row(row_in(new_k_, row), k_descale_[row / kTokens], row_in(k_, slot));
    write_row(row_in(new_v_, row), v_descale_[row / kTokens], row_in(v_, slot));
  }

  Values attend() {
    AttentionCase dense;
    dense.batch = kBatch;
    dense.heads = kHeads;
    dense.queries = kTokens;
    dense.keys = kCapacity;
    dense.head_size = dense.value_size = shape_.head_size;
    dense.window_right = 0;
    AttentionValues values = random_attention_values(dense);
    values.q = q_;
    for (int sequence = 0; sequence < kBatch; ++sequence) {
      dense.key_lengths.push_back(std::min(static_cast<int>(shape_.lengths[sequence]) + kTokens, kCapacity));
      for (int position = 0; position < kCapacity; ++position) {
        const int page = std::clamp(page_of(sequence, position), 0, shape_.pages - 1);
        const int slot = page * shape_.page_size + position % shape_.page_size;
        read_row(row_in(k_, slot), k_descale_[sequence], row_in(values.k, sequence * kCapacity + position));
        read_row(row_in(v_, slot), v_descale_[sequence], row_in(values.v, sequence * kCapacity + position));
      }
    }
    Values out = reference_attention(dense, values).out;
    const int64_t share = static_cast<int64_t>(out.size()) / kBatch;
    for (int sequence = 0; sequence < kBatch; ++sequence) {
      if (!fits(sequence)) std::fill_n(out.begin() + sequence * share, share, NAN);
    }
    return out;
  }

  bool fits(int sequence) const {
    for (int position = 0; position < shape_.lengths[sequence] + kTokens; ++position) {
      if (position >= kCapacity || page_of(sequence, position) < 0 ||
          page_of(sequence, position) >= shape_.pages)
        return false;
    }
    return true;
  }

  CacheCase shape_;
  Values cos_, sin_;
  Values k_descale_{0.5, 1.25}, v_descale_{0.75, 2};
  Values q_ = random_rows(shape_.dtype, kBatch * kTokens * kHeads, 1);
  Values new_k_ = random_rows(shape_.dtype, kBatch* kTokens, 2),
         new_v_ = random_rows(shape_.dtype, kBatch* kTokens, 3);
  Values k_ = random_rows(shape_.cache, shape_.pages* shape_.page_size, 4);
  Values v_ = random_rows(shape_.cache, shape_.pages* shape_.page_size, 5);
  Buffer k_buffer_{shape_.cache, k_}, v_buffer_{shape_.cache, v_};
  Buffer out_buffer_{shape_.dtype, static_cast<int64_t>(q_.size())};
  std::vector<Buffer> inputs_;
};

TEST_CASE("kv cache: pages of 16 with split keys, and rotary in wide loads") {
  for (const bool interleaved : {true, false}) {
    const Values table{7, 2, 9, 0, 4, 11, 3, 10, -1, -1, -1, -1};
    const DType angles = interleaved ? DType::bf16 : DType::f32;
    CacheRun({DType::bf16, angles, 128, 32, interleaved, 16, 12, table, {79, 14}, 2}).launch_and_check();
  }
}

TEST_CASE("kv cache: an odd head size in an indexed cache") {
  CacheRun({DType::f16, DType::f16, 47, 11, false, kCapacity, 3, {2, 0}, {0, 40}}).launch_and_check();
}

TEST_CASE("kv cache: an fp8 cache gets the rotated keys over their descales") {
  for (const DType cache : {DType::e4m3fn, DType::e4m3fnuz}) {
    const KernelId kernel =
        CacheRun({DType::bf16, DType::f32, 128, 32, false, 48, 4, {2, 0, 3, 1}, {46, 14}, 1, cache})
            .launch_and_check();
    CHECK(kernel.variant == (kernel.path == KernelPath::matrix ? kernels::decode_variant(cache) : 0));
  }
}

TEST_CASE("kv cache: tokens past the end or on a wild page are dropped, and their sequence gets NaN") {
  CacheRun({DType::f32, DType::f32, 40, 20, true, 48, 3, {2, 0, 1, 1 << 30}, {95, 45}}).launch_and_check();
  CacheRun({DType::f32, DType::f32, 40, 20, true, 48, 3, {2, 0, 1, -7}, {93, 47}}).launch_and_check();
}

TEST_CASE("kv cache: a call that is refused leaves the cache as it was") {
  CacheRun run({DType::f16, DType::f16, 64, 8, true, kCapacity, 2, {1, 0}, {5, 9}});
  const auto view_in = [](TensorView<4> cache) {
    cache.size[1] = kTokens;
    return cache;
  };
  SUBCASE("by the plan of attention") { run.params.softcap = -1; }
  SUBCASE("by the launch of attention") { run.params.out.stride[3] = 0; }
  SUBCASE("a broadcast cache") { run.params.v.stride[0] = 0; }
  SUBCASE("new keys that lie in the cache") { run.params.new_k = view_in(run.params.k); }
  SUBCASE("short rotary tables") { run.params.rotary_sin = run.params.rotary_cos = TensorView<2>{}; }
  CHECK_THROWS_AS(run.launch(), InvalidArgument);
  run.check_caches();
}

}  // namespace
}  // namespace hipattn::test

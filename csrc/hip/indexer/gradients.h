// The indexer's gradients, and its scores for listed keys. Heads and keys play alike in the formulas, so a
// workgroup keeps 64 rows of either, 16 in each wavefront, while the others stream past, 32 a step (16 in
// f32):
//
//   dots       = rows . streamed
//   sums      += streamed factor * relu(dots)
//   products  += (row factor * streamed factor, where dots > 0) . streamed
//
// A head's factor is its weight, and a key's is scale * k_scale * the score's gradient.
//
//   rows            streamed                      products                sums
//   a token's heads   its visible or listed keys    q's gradient            the weights' gradient
//   keys              the heads of many tokens      a term of k's gradient
//   listed keys       their token's heads           a term for each entry   the scores
//
// A head size over 128 takes two slices. A workgroup then makes one slice of `products`, and loads both
// slices of its rows again in each step.
//
//   LDS   the rows               [64][128], unless they go straight to registers
//         the streamed step      [32][128], and its transpose where the product needs one
//         the left operand       [64][32], on the scalar path
//         the streamed factors   [32]
#pragma once

#include "hip/indexer/gradient_args.h"
#include "hip/indexer/gradient_tiles.h"
#include "hip/indexer/half_range.h"
#include "hip/tile/resident_operand.h"
#include "hip/tile/store_rows.h"

namespace hipattn::kernels {

// There is one size, and no variant.
template <DType Type, KernelPath Path, int, int>
class IndexerGradients {
  using Tiles = IndexerGradientTiles;
  using Product = TileProduct<Type, Path>;
  static constexpr Tiles kTiles{Product::kKind};
  static constexpr int kStep = kTiles.step_rows();
  static constexpr int kDepth = Tiles::kDepth;
  static constexpr int kStepAt = kTiles.step_at();
  static constexpr int kScratchAt = kTiles.scratch_at();
  static constexpr int kFactorsAt = kTiles.factors_at();
  static_assert(kTiles.lds_bytes() <= lds_limit(kFamily));

  using StepTile = LdsTile<Product, kStep, kDepth, Sum::over_either>;
  using Dots = Accumulator<Product, Tiles::kWaveRows, kStep>;
  using Products = Accumulator<Product, Tiles::kWaveRows, kDepth>;
  static constexpr int kRowSlots = Dots::kRowSlots;

 public:
  using Args = IndexerGradientArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = kTiles.workgroups_per_cu();
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    auto index = static_cast<int>(workgroup);
    const int slice = args.slices.take_from(index);
    const int tile = args.tiles.take_from(index);
    const int group = args.groups.take_from(index);
    IndexerGradients kernel(args, index, tile * Tiles::kRows, slice, lds);
    HIPATTN_NO_UNROLL
    for (int token = args.tokens.start + group;; token += args.groups.value) {
      kernel.add_token(token);
      if (args.tokens.end - token <= args.groups.value) break;
    }
    kernel.store(group);
  }

 private:
  HIPATTN_DEVICE IndexerGradients(const Args& args, int batch, int first_row, int slice, char* lds)
      : args_(args),
        lds_(lds),
        batch_(batch),
        first_row_(first_row),
        wave_row_(first_row + wave_index() * Tiles::kWaveRows),
        slice_(slice),
        rows_(lds) {}

  HIPATTN_DEVICE bool is_listed() const { return args_.indices.data != nullptr; }
  HIPATTN_DEVICE int row_count() const { return args_.holds_heads ? args_.heads : args_.slots; }
  HIPATTN_DEVICE float* step_factors() const { return reinterpret_cast<float*>(lds_ + kFactorsAt); }

  HIPATTN_DEVICE int key_at(int token, int slot) const {
    const Args& args = reread(args_);
    if (!is_listed()) return slot;
    return slot < args.slots ? args.indices.address<int32_t>(batch_, token)[slot * args.indices.stride[2]]
                             : -1;
  }

  // 0 for what does not exist or is hidden, whose gradient may hold anything.
  HIPATTN_DEVICE float factor_of(bool is_head, int token, IndexRange visible, int index) const {
    const Args& args = reread(args_);
    if (is_head) {
      const Strided<3>& weights = args.weights;
      if (index >= args.heads) return 0;
      return load_float(weights.data, weights.dtype,
                        weights.offset(batch_, token) + index * weights.stride[2]);
    }
    const int key = key_at(token, index);
    if (!visible.holds(key)) return 0;
    float factor = args.scale;
    if (args.k_scale.data != nullptr) factor *= *args.k_scale.address<float>(batch_, key);
    if (args.grad.data != nullptr)
      factor *= args.grad.address<float>(batch_, token)[index * args.grad.stride[2]];
    return factor;
  }

  // An entry of a list that names no key reads the key `stand_in`.
  HIPATTN_DEVICE auto source_of(bool is_head, int token, IndexRange rows, int slice, int stand_in) const {
    const Args& args = reread(args_);
    const int64_t row_stride = is_head ? args.q.stride[2] : args.k.stride[1];
    const int64_t column_stride = is_head ? args.q.stride[3] : args.k.stride[2];
    const Element<Type>* first =
        (is_head ? args.q.address<Element<Type>>(batch_, token) : args.k.address<Element<Type>>(batch_, 0)) +
        int64_t{slice} * kDepth * column_stride;
    const bool is_gathered = !is_head && is_listed();
    const int32_t* list = args.indices.address<int32_t>(batch_, token);
    const int64_t list_stride = args.indices.stride[2];
    const IndexRange keys{0, args.visibility.keys};
    const auto address = [=](int row) HIPATTN_LAMBDA {
      int index = rows.start + row;
      if (is_gathered) {
        index = list[index * list_stride];
        if (!keys.holds(index)) index = stand_in;
      }
      return first + index * row_stride;
    };
    return tile_source<Type>(address, is_gathered && keys.end == 0 ? 0 : rows.end - rows.start,
                             args.head_size - slice * kDepth, column_stride,
                             is_head ? args.q.access : args.k.access);
  }

  HIPATTN_DEVICE void add_token(int token) {
    const IndexRange visible = reread(args_).visibility.of(batch_, token);
    const bool holds_heads = args_.holds_heads;
    if (!holds_heads && !is_listed() && !visible.meets(first_row_, Tiles::kRows)) return;
    const IndexRange streamed = !holds_heads  ? IndexRange{0, args_.heads}
                                : is_listed() ? IndexRange{0, args_.slots}
                                              : visible;
    float factors[kRowSlots];
    HIPATTN_UNROLL
    for (int r = 0; r < kRowSlots; ++r)
      factors[r] = factor_of(holds_heads, token, visible, wave_row_ + Dots::row(r));
    HIPATTN_NO_UNROLL
    for (int first = streamed.start; first < streamed.end; first += kStep) {
      // A key that the step lists anyway, since 0 times any other could be NaN.
      int stand_in = 0;
      if (holds_heads && is_listed()) {
        const int key = key_at(token, first + lane_index() % kStep);
        const uint64_t lanes = lanes_where(visible.holds(key));
        if (lanes == 0) continue;
        stand_in = static_cast<int>(broadcast(key, lowest_lane(lanes)));
      }
      Dots dots = multiply(token, visible, {first, streamed.end}, stand_in);
      add_step(dots, factors);
    }
  }

  // The workgroup's own slice comes last, and stays in LDS.
  HIPATTN_DEVICE Dots multiply(int token, IndexRange visible, IndexRange step, int stand_in) {
    const bool holds_heads = args_.holds_heads;
    const StepTile tile(lds_ + kStepAt);
    Dots dots{};
    HIPATTN_NO_UNROLL
    for (int later = args_.head_size > kDepth ? 1 : 0; later >= 0; --later) {
      const int slice = slice_ ^ later;
      workgroup_sync();
      if (!has_rows_) {
        rows_.begin(source_of(holds_heads, token, {first_row_, row_count()}, slice, 0));
        rows_.finish();
        has_rows_ = args_.head_size <= kDepth;
      }
      TileLoader<StepTile, kThreads> loader;
      loader.begin(tile, source_of(!holds_heads, token, step, slice, stand_in));
      if (const int row = thread_index(); row < kStep)
        step_factors()[row] = factor_of(!holds_heads, token, visible, step.start + row);
      loader.finish(tile);
      workgroup_sync();
      Product::multiply(dots, rows_.operand(), tile.rows_from());
    }
    return Dots{dots};
  }

  HIPATTN_DEVICE void add_step(Dots& dots, const float (&row_factors)[kRowSlots]) {
    dots.for_each([&](float& dot, int r, int c) HIPATTN_LAMBDA {
      const float factor = step_factors()[Dots::column(c)];
      const bool is_cut = dot <= 0;  // which NaN is not
      sums_[r] = fused_multiply_add(factor, is_cut ? 0 : dot, sums_[r]);
      dot = is_cut ? 0 : with_packable_nan(row_factors[r] * factor);
    });
    if (args_.products.data == nullptr) return;
    if constexpr (Type == DType::f16) range_.fit(dots, products_);
    Product::multiply(products_, Product::as_operand(dots, lds_ + kScratchAt),
                      StepTile(lds_ + kStepAt).columns_from());
  }

  HIPATTN_DEVICE void store(int group) {
    const Args& args = reread(args_);
    if (args.sums.data != nullptr && slice_ == 0) store_sums(args.sums, group);
    const RowResults& out = args.products;
    if (out.data == nullptr) return;
    if constexpr (Type == DType::f16) range_.restore(products_);
    const int rows = row_count() - wave_row_;
    const int columns = args.head_size - slice_ * kDepth;
    const auto offset_of = [&](int row) HIPATTN_LAMBDA {
      return out.offset(batch_, group, wave_row_ + row) + int64_t{slice_} * kDepth;
    };
    if (Type != DType::f32 && out.dtype == Type) {
      store_rows<Type>(products_, out.data, rows, columns, out.is_aligned, offset_of);
    } else {
      store_rows<DType::f32>(products_, out.data, rows, columns, out.is_aligned, offset_of);
    }
  }

  HIPATTN_DEVICE void store_sums(const RowResults& out, int token) const {
    const IndexRange keys{0, args_.visibility.keys};
    HIPATTN_UNROLL
    for (int r = 0; r < kRowSlots; ++r) {
      float sum = Dots::reduce_row(sums_[r], Plus());
      const int row = wave_row_ + Dots::row(r);
      if (!Dots::leads_row() || row >= row_count()) continue;
      if (!args_.holds_heads) {
        const int key = key_at(token, row);
        sum = keys.holds(key) ? sum * factor_of(false, token, keys, row) : key < 0 ? -kInfinity : kNaN;
      }
      store_float(out.data, out.dtype, out.offset(batch_, token, row), sum);
    }
  }

  const Args& args_;
  char* lds_;
  int batch_, first_row_, wave_row_, slice_;
  ResidentOperand<Product, Tiles::kWaves, Tiles::kWaveRows, kDepth> rows_;
  bool has_rows_ = false;
  Products products_{};
  float sums_[kRowSlots] = {};
  HalfRange<kRowSlots> range_;
};

}  // namespace hipattn::kernels

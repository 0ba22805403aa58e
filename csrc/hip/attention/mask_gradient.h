// The gradient of an additive mask. Size and variant mean nothing to it.
//
// A workgroup owns `rows` x `streamed` elements of the gradient (mask_gradient_tiles), and recomputes the
// score gradients of every batch, head, query and key that the mask was broadcast to, in a fixed order. So it
// needs no memory beyond the gradient itself.
//
//   LDS    as on backward.h's query side, and at the end the workgroup's sums [rows, streamed] in fp32
#pragma once

#include "hip/attention/score_gradients.h"
#include "hip/attention/sink_gradient.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int, int>
class AttentionMaskGradient {
  using Product = TileProduct<Type, Path>;
  struct Layout {
    static constexpr BackwardTiles kTiles = mask_gradient_tiles({kFamily, Path, Type});
  };
  using Gradients = ScoreGradients<Product, Layout>;
  using Scores = typename Gradients::Scores;
  static constexpr int kRows = Layout::kTiles.rows();
  static constexpr int kKeys = Gradients::kStreamed;

 public:
  using Args = BackwardArgs;
  static constexpr int kThreads = Gradients::kThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = mask_gradient_lds(Layout::kTiles);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const AttentionArgs& inputs = args.inputs;
    auto index = static_cast<int>(workgroup);
    // Takes a digit off the index, and gives the workgroup's steps along one dimension: one of those in the
    // mask's `size`, or all of those in the scores' `full` size where the mask is broadcast.
    const auto take = [&](int size, int full, int step) HIPATTN_LAMBDA {
      const int steps = ceil_div(size, step);
      const int first = index % steps;
      index /= steps;
      return Range{first, size == 1 ? ceil_div(full, step) : first + 1};
    };
    const Range key_tiles = take(args.mask_keys, inputs.batch.key_capacity, kKeys);
    const Range row_tiles = take(args.mask_queries, inputs.batch.query_capacity, kRows);
    const Range heads = take(args.mask_heads, inputs.heads, 1);
    const Range batches = take(args.mask_batches, inputs.batch.sequences, 1);

    Scores sums{};
    for (int batch = batches.begin; batch < batches.end; ++batch) {
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int row_tile = row_tiles.begin; row_tile < row_tiles.end; ++row_tile) {
          const QueryTile<kRows> queries(inputs, batch, head, row_tile);
          if (args.mask_keys == 1) {
            add_whole_rows(args, queries, sums);
          } else {
            add_rows(args, queries, key_tiles, lds, sums);
          }
        }
      }
    }
    const int first_query = row_tiles.begin * kRows;
    const int first_key = key_tiles.begin * kKeys;
    store(args, sums,
          args.grad_mask.offset(batches.begin, first_query, heads.begin) +
              first_key * args.grad_mask.column_stride,
          args.mask_queries - first_query, args.mask_keys - first_key, reinterpret_cast<float*>(lds));
  }

 private:
  static HIPATTN_DEVICE void add_rows(const Args& args, const QueryTile<kRows>& queries, Range key_tiles,
                                      char* lds, Scores& sums) {
    Gradients tile(args, queries, queries.key_head(), lds);
    typename Gradients::Operands operands(lds);
    for (int first = key_tiles.begin * kKeys; first < key_tiles.end * kKeys; first += kKeys) {
      if (!queries.visible_to_any(0, kRows).meets(first, kKeys)) continue;
      Scores scores{};
      Scores grads{};
      tile.multiply_in_slices(operands, first, -1, scores, grads);
      if (!tile.wave_sees(first)) continue;
      tile.template differentiate<false>(scores, grads, first, TileFlags::unknown(reread(args.inputs)),
                                         false);
      sums.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA { sum += grads.at[r][c]; });
    }
  }

  // Summing the score gradients, which cancel, would leave their rounding errors.
  static HIPATTN_DEVICE void add_whole_rows(const Args& args, const QueryTile<kRows>& queries, Scores& sums) {
    const AttentionArgs& inputs = args.inputs;
    const int batch = queries.sequence().index;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const int row = wave_index() * Scores::kRows + Scores::row(r);
      if (row >= queries.real_rows() || !Scores::leads_row()) continue;
      const QueryRow query = queries.at(row);
      const RowTerms terms = args.row_terms[inputs.row_index(batch, query.position, query.head)];
      if (terms.log2_sum == kInfinity) continue;
      sums.at[r][0] +=
          whole_row_gradient(args, terms, batch, query.position, query.head) / kInverseWeightScale<Type>;
    }
  }

  static HIPATTN_DEVICE void store(const Args& args, Scores& sums, int64_t offset, int rows, int keys,
                                   float* table) {
    const int first_row = wave_index() * Scores::kRows;
    workgroup_sync();
    sums.for_each([&](float sum, int r, int c) HIPATTN_LAMBDA {
      table[(first_row + Scores::row(r)) * kKeys + Scores::column(c)] = sum * kInverseWeightScale<Type>;
    });
    workgroup_sync();
    const HeadsView& view = args.grad_mask;
    const int summed_rows = args.mask_queries == 1 ? kRows : 1;
    const int summed_keys = args.mask_keys == 1 ? kKeys : 1;
    for (int item = thread_index(); item < kRows * kKeys; item += kThreads) {
      const int row = item / kKeys;
      const int key = item % kKeys;
      if (row >= rows || key >= keys) continue;
      float total = 0;
      for (int r = 0; r < summed_rows; ++r) {
        float part = 0;
        for (int c = 0; c < summed_keys; ++c) part += table[item + r * kKeys + c];
        total += part;
      }
      store_float(view.data, view.dtype, offset + row * view.position_stride + key * view.column_stride,
                  total);
    }
  }
};

}  // namespace hipattn::kernels

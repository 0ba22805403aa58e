// Takes the rounding of the forward's 16-bit weights out of each row's `delta`. Size and variant mean nothing
// to it.
//
// Rows with equal weights round alike, so in a sum over rows that error grows with their number. The
// gradients of a mask and of sinks are such sums. The host's needs_exact_deltas says which calls take this
// pass.
//
// A workgroup owns `rows` queries (exact_delta_tiles), and sums their score gradients over the keys in fp32.
// What that sum should be is known, and what it is off by is the error of `delta`.
//
//   LDS    as on backward.h's query side
#pragma once

#include "hip/attention/score_gradients.h"
#include "hip/attention/sink_gradient.h"
#include "hip/attention/tile_range.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int, int>
class AttentionExactDeltas {
  using Product = TileProduct<Type, Path>;
  struct Layout {
    static constexpr BackwardTiles kTiles = exact_delta_tiles({kFamily, Path, Type});
  };
  using Gradients = ScoreGradients<Product, Layout>;
  using Scores = typename Gradients::Scores;
  using Operands = typename Gradients::Operands;
  using RowSums = float[Scores::kRowSlots];
  static constexpr int kRows = Layout::kTiles.rows();
  static constexpr int kKeys = Gradients::kStreamed;

 public:
  using Args = BackwardArgs;
  static constexpr int kThreads = Gradients::kThreads;
  static constexpr int kWorkgroupsPerCu = Layout::kTiles.occupancy;
  static constexpr int kLdsBytes = Layout::kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const TileScheduler::Place place = args.order.place_of(workgroup);
    if (place.head >= args.order.heads) return;
    int sequence = place.head;
    const int group = args.key_heads.take_from(sequence);
    const QueryTile<kRows> queries(args.inputs, sequence, group, args.order.tiles.value - 1 - place.tile);
    const TileRange<kKeys> range(queries.visible_to_any(0, kRows), {0, 0});
    if (range.is_empty()) return;

    Gradients tile(args, queries, queries.key_head(), lds);
    Operands operands(lds);
    const bool is_wide = max_of(args.inputs.head_size, args.inputs.value_size) > Gradients::kWidth;
    if (!is_wide) operands.load(args, queries, 0);
    RowSums sums{};
    TileMap<kKeys> map;
    const Range own{tile.first_row, tile.first_row + Scores::kRows};
    map.for_each_run(args.inputs, queries, own, 0, range, [&](const TileRange<kKeys>& run) HIPATTN_LAMBDA {
      if (!is_wide) {
        ValueLoader loader;
        loader.begin(tile.second_tile, tile.second_rows.source(run.first()));
        loader.finish(tile.second_tile);
      }
      run.for_each_tile_as_edge([&](int first) HIPATTN_LAMBDA {
        Scores scores{};
        Scores grads{};
        if (is_wide) {
          tile.multiply_in_slices(operands, first, -1, scores, grads);
        } else {
          multiply_whole(tile, operands, first, first + kKeys == run.end(), scores, grads);
        }
        const TileFlags flags = map.at(first);
        if (!tile.wave_sees(first, flags)) return;
        tile.template differentiate<false>(scores, grads, first, flags, false);
        grads.for_each([&](float grad, int r, int) HIPATTN_LAMBDA { sums[r] += grad; });
      });
    });
    correct(tile, sums);
  }

 private:
  using KeyLoader = TileLoader<typename Gradients::FirstTile, kThreads>;
  using ValueLoader = TileLoader<typename Gradients::SecondTile, kThreads>;

  // Starts with this tile's values written, and ends with the next one's.
  static HIPATTN_DEVICE void multiply_whole(Gradients& tile, Operands& operands, int first, bool is_last,
                                            Scores& scores, Scores& grads) {
    const bool computes = tile.wave_sees(first);
    workgroup_sync();
    KeyLoader keys;
    keys.begin(tile.first_tile, tile.first_rows.source(first));
    if (computes) Product::multiply(grads, operands.second.operand(), tile.second_tile.rows_from());
    keys.finish(tile.first_tile);
    workgroup_sync();
    ValueLoader values;
    if (!is_last) values.begin(tile.second_tile, tile.second_rows.source(first + kKeys));
    if (computes) Product::multiply(scores, operands.first.operand(), tile.first_tile.rows_from());
    if (!is_last) values.finish(tile.second_tile);
  }

  static HIPATTN_DEVICE void correct(const Gradients& tile, const RowSums& sums) {
    const Args& args = tile.args;
    const Tokens& tokens = tile.owned.sequence().queries;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const float sum = Scores::reduce_row(sums[r], Plus{}) * kInverseWeightScale<Type>;
      const RowTerms terms = tile.side.terms(r, 0);
      // A saturated row's one weight was not rounded, and its leader's dP was left out (RowTerms).
      if (!Scores::leads_row() || terms.log2_sum == kInfinity || terms.is_saturated()) continue;
      const QueryRow query = tile.owned.at(tile.first_row + Scores::row(r));
      const int position = tokens.first + query.position;
      const float error = sum - whole_row_gradient(args, terms, tokens.batch, position, query.head);
      args.row_terms[args.inputs.row_index(tokens.batch, position, query.head)].delta = terms.delta + error;
    }
  }
};

}  // namespace hipattn::kernels

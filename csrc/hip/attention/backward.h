// Flash attention, backward. `Size` bounds the head sizes, and `Variant` holds a BackwardSide.
//
// A workgroup owns `rows` queries and sums dQ over the keys, or owns `rows` keys and sums dK and dV over the
// queries of all their heads (backward_tiles.h). Each side recomputes the scores, so no sum crosses
// workgroups: there are no atomics, and every run gives the same bits. backward_sides.h names the operands.
//
//   LDS    two owned tiles [rows, width]           unless they fit in VGPRs
//          two streamed tiles [streamed, width]    row-major and transposed where the family needs both
//          dS or P [rows, streamed]                on the scalar path only
//          the streamed queries' RowTerms          on the key side
//
// Each streamed tile loads during a product that reads the other, or both during the whole step before.
// Heads wider than `width` pass through in slices, with a workgroup for each slice of the gradients.
#pragma once

#include "hip/attention/gradient_sums.h"
#include "hip/attention/score_gradients.h"
#include "hip/attention/tile_range.h"

namespace hipattn::kernels {

// Beside dK and dV, RDNA has VGPRs for one fragment less on its way from LDS.
template <DType Type>
struct KeySideAtom : MatrixAtom<Type> {
  static constexpr int kReadsAhead = MatrixAtom<Type>::kReadsAhead - 1;
};

template <DType Type, KernelPath Path, int Size, int Variant>
class AttentionBackward {
  using Product = Choose<is_rdna(kFamily) && ProductKind{kFamily, Path, Type}.is_matrix() &&
                             Variant == kKeySide && Size >= 64,
                         MatrixProduct<Type, KeySideAtom<Type>>, TileProduct<Type, Path>>;
  struct Layout {
    static constexpr BackwardTiles kTiles = backward_tiles({kFamily, Path, Type}, Size, Variant);
  };
  using Gradients = ScoreGradients<Product, Layout>;
  using Scores = typename Gradients::Scores;
  using Owned = typename Gradients::Owned;
  static constexpr int kRows = Layout::kTiles.rows();
  static constexpr int kWidth = Gradients::kWidth;
  static constexpr int kStreamed = Gradients::kStreamed;
  static constexpr int kScratch = Layout::kTiles.scratch();
  static constexpr bool kOwnsKeys = Gradients::kOwnsKeys;
  static constexpr bool kInSlices = kWidth < Size;
  // AMD runs too few of these wavefronts to hide a load behind one 16-bit product.
  static constexpr bool kFetchesBoth = Product::kKind.is_matrix() && Type != DType::f32 &&
                                       (is_cdna(kFamily) || (is_rdna(kFamily) && kOwnsKeys && kWidth > 64));
  // RDNA has no VGPRs for a slice in flight, nor has gfx90a beside its search for subnormals.
  static constexpr bool kPrefetchesSlices =
      is_cdna(kFamily) && Product::kKind.is_matrix() && Type != DType::f32 && !Gradients::kScalesGradOut;
  // No plan picks a scalar kernel beside matrix units, so there a second form of the step only slows the
  // build.
  static constexpr bool kHasInteriorLoop = Path == KernelPath::matrix || !has_matrix_product(kFamily, Type);
  using FirstLoader = TileLoader<typename Gradients::FirstTile, Gradients::kThreads>;
  using SecondLoader = TileLoader<typename Gradients::SecondTile, Gradients::kThreads>;
  using Sums = Accumulator<Product, Gradients::kWaveRows, kWidth>;

 public:
  using Args = BackwardArgs;
  static constexpr int kThreads = Gradients::kThreads;
  static constexpr int kWorkgroupsPerCu = Layout::kTiles.occupancy;
  static constexpr int kLdsBytes = Layout::kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const TileScheduler::Place place = args.order.place_of(workgroup);
    if (place.head >= args.order.heads) return;
    int index = place.head;
    const int column = args.slices.take_from(index) * kWidth;
    const int group = args.key_heads.take_from(index);
    const Owned owned(args.inputs, index, group, args.tile_at<kOwnsKeys, true>(index, group, place.tile));
    if (owned.written_rows() <= 0) return;

    AttentionBackward body(args, owned, kInSlices ? column : 0, lds);
    body.sum_gradients();
    body.sums_.store(args, owned, wave_index() * Sums::kRows, body.column_);
  }

 private:
  HIPATTN_DEVICE AttentionBackward(const Args& args, const Owned& owned, int column, char* lds)
      : args_(args), owned_(owned), column_(column), lds_(lds), operands_(lds) {}

  HIPATTN_DEVICE void sum_gradients() {
    const TileRange<kStreamed> range(owned_.visible_to_any(0, kRows), owned_.visible_to_all(0, kRows),
                                     args_.has_interior_tiles,
                                     Gradients::Side::streamed_tokens(owned_.sequence()).length);
    if (range.is_empty()) return;
    if constexpr (!kInSlices) operands_.load(args_, owned_, 0);
    const int heads = kOwnsKeys ? args_.inputs.group.value : 1;
    HIPATTN_NO_UNROLL
    for (int member = 0; member < heads; ++member) {
      Gradients tile(args_, owned_, owned_.key_head() * heads + member, lds_);
      const Range own{tile.first_row, tile.first_row + Scores::kRows};
      map_.for_each_run(args_.inputs, owned_, own, tile.head, range,
                        [&](const TileRange<kStreamed>& run) HIPATTN_LAMBDA { stream_run(tile, run); });
    }
  }

  HIPATTN_DEVICE void stream_run(Gradients& tile, const TileRange<kStreamed>& run) {
    if constexpr (kInSlices) {
      run.for_each_tile_as_edge([&](int first) HIPATTN_LAMBDA { step_in_slices(tile, first); });
    } else if constexpr (kFetchesBoth) {
      load_both<false>(tile, run.first(), true, []() HIPATTN_LAMBDA {});
      run.for_each_tile([&](auto interior, int first, bool is_last) HIPATTN_LAMBDA {
        constexpr bool kInterior = decltype(interior)::kValue;
        workgroup_sync();
        load_both<kInterior>(tile, first + kStreamed, !is_last,
                             [&]() HIPATTN_LAMBDA { add_loaded_tiles<kInterior>(tile, first); });
      });
    } else {
      SecondLoader loader;
      tile.second_rows.template begin_load<false>(loader, tile.second_tile, run.first());
      loader.finish(tile.second_tile);
      run.template for_each_tile<kHasInteriorLoop>(
          [&](auto interior, int first, bool is_last)
              HIPATTN_LAMBDA { step<decltype(interior)::kValue>(tile, first, is_last); });
    }
  }

  template <bool Interior>
  HIPATTN_DEVICE TileFlags flags_at(int first) const {
    return Interior ? TileFlags{} : map_.at(first);
  }

  // Starts with the second streamed tile written.
  template <bool Interior>
  HIPATTN_DEVICE void step(Gradients& tile, int first, bool is_last) {
    const TileFlags flags = flags_at<Interior>(first);
    const bool computes = Interior || tile.wave_sees(first, flags);
    workgroup_sync();
    FirstLoader first_loader;
    tile.first_rows.template begin_load<Interior>(first_loader, tile.first_tile, first);
    tile.side.begin_terms(first);
    Scores grads{};
    if (computes) Product::multiply(grads, operands_.second.operand(), tile.second_tile.rows_from());
    tile.side.finish_terms();
    first_loader.finish(tile.first_tile);
    workgroup_sync();
    if constexpr (!Interior) tile.clear_hidden(first, flags);

    SecondLoader second_loader;
    const auto prefetch = [&]() HIPATTN_LAMBDA {
      if (!is_last)
        tile.second_rows.template begin_load<Interior>(second_loader, tile.second_tile, first + kStreamed);
    };
    // RDNA can't hold the next tile in VGPRs beside a mask's loads.
    constexpr bool kPrefetchesFirst = !kOwnsKeys && (Interior || !is_rdna(kFamily));
    if constexpr (kPrefetchesFirst) prefetch();
    if (computes) {
      Scores scores{};
      Product::multiply(scores, operands_.first.operand(), tile.first_tile.rows_from());
      tile.template differentiate<Interior>(scores, grads, first, flags);
      add_to_second(tile, scores);
    }
    if constexpr (kOwnsKeys) workgroup_sync();
    if constexpr (!kPrefetchesFirst) prefetch();
    if (computes) add_to_first(tile, grads);
    if (!is_last) second_loader.finish(tile.second_tile);
  }

  // Replaces both streamed tiles with those from `first`, if they exist. `meanwhile` may read the old ones.
  template <bool Interior, class Work>
  HIPATTN_DEVICE void load_both(Gradients& tile, int first, bool exist, const Work& meanwhile) {
    FirstLoader first_loader;
    SecondLoader second_loader;
    auto first_source = tile.first_rows.source(first);
    auto second_source = tile.second_rows.source(first);
    if (!exist) first_source.rows = second_source.rows = 0;
    // RDNA can't hold the tiles in VGPRs beside a mask's loads.
    constexpr bool kLoadsLast = !Interior && is_rdna(kFamily);
    if constexpr (kLoadsLast) meanwhile();
    tile.side.begin_terms(first);
    if constexpr (Interior) {
      tile.first_rows.template begin_load<true>(first_loader, tile.first_tile, first);
      tile.second_rows.template begin_load<true>(second_loader, tile.second_tile, first);
    } else {
      first_loader.locate(first_source);
      second_loader.locate(second_source);
      first_loader.fetch(tile.first_tile, first_source);
      second_loader.fetch(tile.second_tile, second_source);
    }
    if constexpr (!kLoadsLast) meanwhile();
    if (!exist) return;
    workgroup_sync();
    tile.side.finish_terms();
    first_loader.finish(tile.first_tile);
    second_loader.finish(tile.second_tile);
    first_loader.copy_unfetched(tile.first_tile, first_source);
    second_loader.copy_unfetched(tile.second_tile, second_source);
  }

  template <bool Interior>
  HIPATTN_DEVICE void add_loaded_tiles(Gradients& tile, int first) {
    const TileFlags flags = flags_at<Interior>(first);
    if constexpr (!Interior) {
      tile.clear_hidden(first, flags);
      if (!tile.wave_sees(first, flags)) return;
    }
    Scores grads{};
    Product::multiply(grads, operands_.second.operand(), tile.second_tile.rows_from());
    Scores scores{};
    Product::multiply(scores, operands_.first.operand(), tile.first_tile.rows_from());
    tile.template differentiate<Interior>(scores, grads, first, flags);
    add_to_second(tile, scores);
    add_to_first(tile, grads);
  }

  // As Gradients::multiply_in_slices, for a whole tile where all four tensors have whole chunks. Each slice
  // loads while the one before is multiplied.
  HIPATTN_DEVICE void multiply_aligned_slices(Gradients& tile, int first, Scores& scores, Scores& grads) {
    const int widest = max_of(args_.inputs.head_size, args_.inputs.value_size);
    typename Gradients::Operands loaded(lds_);
    FirstLoader first_loader;
    SecondLoader second_loader;
    const auto fetch = [&](int next) HIPATTN_LAMBDA {
      const int column = next < widest ? next : column_;
      tile.first_rows.begin_whole(first_loader, tile.first_tile, first, column);
      tile.second_rows.begin_whole(second_loader, tile.second_tile, first, column);
      loaded.template load<true>(args_, owned_, next);
    };
    const auto land = [&]() HIPATTN_LAMBDA {
      workgroup_sync();
      first_loader.finish(tile.first_tile);
      second_loader.finish(tile.second_tile);
    };
    tile.side.begin_terms(first);
    fetch(0);
    land();
    tile.side.finish_terms();
    workgroup_sync();
    HIPATTN_NO_UNROLL
    for (int next = kWidth; next < widest + kWidth; next += kWidth) {
      const auto operands = loaded;
      fetch(next);
      Product::multiply(scores, operands.first.operand(), tile.first_tile.rows_from());
      Product::multiply(grads, operands.second.operand(), tile.second_tile.rows_from());
      land();
      workgroup_sync();
    }
  }

  HIPATTN_DEVICE void step_in_slices(Gradients& tile, int first) {
    Scores scores{};
    Scores grads{};
    const int length = Gradients::Side::streamed_tokens(owned_.sequence()).length;
    if (kPrefetchesSlices && args_.has_whole_chunks && first + kStreamed <= length) {
      multiply_aligned_slices(tile, first, scores, grads);
    } else {
      tile.multiply_in_slices(operands_, first, column_, scores, grads);
    }
    // Where one copy serves both products, other wavefronts may still be reading it for their scores.
    if constexpr (!kOwnsKeys && !Gradients::FirstTile::kTransposed) workgroup_sync();
    const TileFlags flags = map_.at(first);
    tile.clear_hidden(first, flags);
    if (!tile.wave_sees(first, flags)) return;
    tile.template differentiate<false>(scores, grads, first, flags);
    add_to_second(tile, scores);
    add_to_first(tile, grads);
  }

  // dQ or dK.
  HIPATTN_DEVICE void add_to_first(const Gradients& tile, Scores& grads) {
    sums_.first_scales.apply(grads, sums_.first);
    Product::multiply(sums_.first, Product::as_operand(grads, lds_ + kScratch),
                      tile.first_tile.columns_from());
  }

  // dV.
  HIPATTN_DEVICE void add_to_second([[maybe_unused]] const Gradients& tile,
                                    [[maybe_unused]] Scores& weights) {
    if constexpr (kOwnsKeys) {
      sums_.second_scales.apply(weights, sums_.second);
      Product::multiply(sums_.second, Product::as_operand(weights, lds_ + kScratch),
                        tile.second_tile.columns_from());
    }
  }

  const Args& args_;
  const Owned& owned_;
  int column_;
  char* lds_;
  typename Gradients::Operands operands_;
  TileMap<kStreamed> map_;
  GradientSums<Type, Scores, Sums, kOwnsKeys, Gradients::kScalesGradOut> sums_;
};

}  // namespace hipattn::kernels

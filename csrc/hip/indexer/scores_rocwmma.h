// Indexer scores through rocWMMA, or nvcuda::wmma. scores.h moves the data, as it does for the scalar path.
//
// The library doesn't say which lane holds which element. But accumulators of one shape agree, so the weights
// are loaded as one, with a leading dimension of 0 to repeat them for every key. Only the last sum, over 16
// columns of heads, goes through LDS:
//
//   scratch   [16 heads][wave keys], for each wavefront
#pragma once

#include "hip/arch/wmma_library.h"
#include "hip/indexer/scores.h"

namespace hipattn::kernels {

#if HIPATTN_HAS_WMMA_LIBRARY

// See HeadSums.
template <class Traits>
class RocwmmaHeadSums {
  static constexpr int kTile = kRocwmmaTile;
  static constexpr int kWaveKeys = Traits::kWaveKeys;
  static constexpr int kKeyTiles = kWaveKeys / kTile;
  static constexpr int kHeadTiles = kStepHeads / kTile;
  static constexpr int kPitch = Traits::kTiles.kind.pitch(Traits::kStepDepth);
  static constexpr bool kLosesSubnormals =
      Traits::kMayBeSubnormal && ProductKind{kFamily, KernelPath::matrix, Traits::kType}.flushes_subnormals();
  static_assert(kWaveKeys <= kWaveSize);

  using Input = Choose<Traits::kType == DType::f16, LibraryHalf, LibraryBfloat>;
  using KeyFragment =
      wmma_library::fragment<wmma_library::matrix_a, kTile, kTile, kTile, Input, wmma_library::row_major>;
  using HeadFragment =
      wmma_library::fragment<wmma_library::matrix_b, kTile, kTile, kTile, Input, wmma_library::col_major>;
  using Floats = wmma_library::fragment<wmma_library::accumulator, kTile, kTile, kTile, float>;

 public:
  static constexpr int kOwnedKeys = 1;
  static HIPATTN_DEVICE int owned_key(int /*index*/) { return lane_index(); }

  HIPATTN_DEVICE explicit RocwmmaHeadSums(char* scratch) : scratch_(reinterpret_cast<float*>(scratch)) {
    clear(sums_);
  }

  HIPATTN_DEVICE void clear_dots() {
    HIPATTN_UNROLL
    for (int h = 0; h < kHeadTiles; ++h) clear(dots_[h]);
  }

  template <class Operand>
  HIPATTN_DEVICE void multiply(const Operand& keys, const Operand& heads) {
    if constexpr (kLosesSubnormals) {
      Halves subnormals;
      multiply_fragments(
          keys, heads, [&](const auto& fragment) HIPATTN_LAMBDA { subnormals.scan(elements_of(fragment)); });
      if (HIPATTN_RARELY(subnormals.found()) && Halves::are_flushed()) add_missing(keys, heads);
    } else {
      multiply_fragments(keys, heads, [](const auto& /*fragment*/) HIPATTN_LAMBDA {});
    }
  }

  HIPATTN_DEVICE void add_heads(const float* weights) {
    HIPATTN_UNROLL
    for (int h = 0; h < kHeadTiles; ++h) {
      Floats weight;
      wmma_library::load_matrix_sync(weight, weights + h * kTile, 0, wmma_library::mem_row_major);
      HIPATTN_UNROLL
      for (int k = 0; k < kKeyTiles; ++k) {
        HIPATTN_UNROLL
        for (int e = 0; e < static_cast<int>(Floats::num_elements); ++e) {
          sums_[k].x[e] = fused_multiply_add(weight.x[e], doubled_relu(dots_[h][k].x[e]), sums_[k].x[e]);
        }
      }
    }
  }

  HIPATTN_DEVICE void take(float (&totals)[kOwnedKeys]) {
    wave_sync();  // the wavefront has read the last token's sums
    HIPATTN_UNROLL
    for (int k = 0; k < kKeyTiles; ++k) {
      wmma_library::store_matrix_sync(scratch_ + k * kTile, sums_[k], kWaveKeys, wmma_library::mem_col_major);
    }
    wave_sync();
    totals[0] = 0;
    HIPATTN_UNROLL
    for (int head = 0; head < kTile; ++head)
      totals[0] += scratch_[head * kWaveKeys + lane_index() % kWaveKeys];
    clear(sums_);
  }

 private:
  using Halves = Subnormals<Traits::kType>;
  using Term = SubnormalTerm<Traits::kType>;

  template <class Operand, class Visit>
  HIPATTN_DEVICE void multiply_fragments(const Operand& keys, const Operand& heads, const Visit& visit) {
    HIPATTN_UNROLL
    for (int depth = 0; depth < Traits::kStepDepth; depth += kTile) {
      KeyFragment left[kKeyTiles];
      HIPATTN_UNROLL
      for (int k = 0; k < kKeyTiles; ++k) {
        load(left[k], keys.address(k * kTile, depth));
        visit(left[k]);
      }
      HIPATTN_UNROLL
      for (int h = 0; h < kHeadTiles; ++h) {
        HeadFragment right;
        load(right, heads.address(h * kTile, depth));
        visit(right);
        HIPATTN_UNROLL
        for (int k = 0; k < kKeyTiles; ++k) wmma_library::mma_sync(dots_[h][k], left[k], right, dots_[h][k]);
      }
    }
  }

  // See tile/subnormal_products.h.
  template <class Operand>
  HIPATTN_DEVICE void add_missing(const Operand& keys, const Operand& heads) {
    HIPATTN_NO_UNROLL
    for (int index = 0; index < Traits::kStepDepth / kTile * Term::kCount; ++index) {
      const int depth = index / Term::kCount * kTile;
      const Term term{index % Term::kCount};
      HIPATTN_UNROLL
      for (int tile = 0; tile < kHeadTiles * kKeyTiles; ++tile) {
        const int h = tile / kKeyTiles;
        const int k = tile % kKeyTiles;
        KeyFragment left;
        HeadFragment right;
        if (!load_for_term(left, keys.address(k * kTile, depth), term.scales_left()) ||
            !load_for_term(right, heads.address(h * kTile, depth), term.scales_right()))
          continue;
        Floats products;
        wmma_library::fill_fragment(products, 0.0F);
        wmma_library::mma_sync(products, left, right, products);
        HIPATTN_UNROLL
        for (int e = 0; e < static_cast<int>(Floats::num_elements); ++e)
          dots_[h][k].x[e] = fused_multiply_add(products.x[e], term.weight(), dots_[h][k].x[e]);
      }
    }
  }

  // Returns false if the fragment would be all zeros.
  template <class Fragment>
  static HIPATTN_DEVICE bool load_for_term(Fragment& fragment, const uint16_t* first, bool lifts) {
    load(fragment, first);
    if (lifts && !Halves::are_in(elements_of(fragment))) return false;
    const auto operand = Term::operand(elements_of(fragment), lifts);
    HIPATTN_UNROLL
    for (int e = 0; e < static_cast<int>(Fragment::num_elements); ++e) fragment.x[e] = operand.at[e];
    return true;
  }

  template <class Fragment>
  static HIPATTN_DEVICE auto elements_of(const Fragment& fragment) {
    struct {
      Input at[Fragment::num_elements];
    } elements;
    HIPATTN_UNROLL
    for (int e = 0; e < static_cast<int>(Fragment::num_elements); ++e) elements.at[e] = fragment.x[e];
    return elements;
  }

  template <class Fragment>
  static HIPATTN_DEVICE void load(Fragment& fragment, const uint16_t* first) {
    wmma_library::load_matrix_sync(fragment, reinterpret_cast<const Input*>(first), kPitch);
  }

  static HIPATTN_DEVICE void clear(Floats (&fragments)[kKeyTiles]) {
    HIPATTN_UNROLL
    for (Floats& fragment : fragments) wmma_library::fill_fragment(fragment, 0.0F);
  }

  float* scratch_;
  Floats dots_[kHeadTiles][kKeyTiles];
  Floats sums_[kKeyTiles];
};

#else

// The other targets of a binary get the scalar body. The host refuses the path there.
template <class Traits>
using RocwmmaHeadSums = HeadSums<Traits>;

#endif

template <DType Type, KernelPath Path, int Depth, int Variant>
struct IndexerRocwmma : ScoresKernel<IndexerTraits<Type, Path, Depth, Variant>,
                                     RocwmmaHeadSums<IndexerTraits<Type, Path, Depth, Variant>>> {};

}  // namespace hipattn::kernels

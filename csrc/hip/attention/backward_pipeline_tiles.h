// The tiles of backward's pipeline for each family. The host plans from the same table that the device
// compiles.
#pragma once

#include "hip/attention/backward_tiles.h"

namespace hipattn::kernels {

// See NarrowTransposedTile.
constexpr bool has_narrow_copies(Family family) { return family == Family::cdna2 || family == Family::cdna3; }
// Tiles then go straight to LDS, where one copy serves sums over either index.
constexpr bool streams_directly(Family family) { return family == Family::nvidia || family == Family::cdna4; }

inline constexpr int kStreamedTermsBytes = 20;  // for each query: see StreamedTerms

struct BackwardPipelineTiles {
  ProductKind kind;
  int side;
  int waves, wave_rows;
  bool is_paired;  // two wavefronts share their rows and divide the products
  int streamed;    // keys or queries at a time
  int depth;       // the widest head
  int width;       // columns of the gradients that one workgroup covers
  int occupancy;

  constexpr int row_groups() const { return is_paired ? waves / 2 : waves; }
  constexpr int rows() const { return row_groups() * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }

  // Fragments on their way from LDS while one is multiplied. Wide heads leave RDNA few VGPRs for them.
  constexpr int reads_ahead() const {
    if (kind.family == Family::rdna3 && kind.dtype == DType::f16 && depth > 128 && side == kKeySide) return 0;
    if (kind.family == Family::cdna4 && kind.dtype == DType::f16 && depth > 256 && side == kQuerySide)
      return 0;
    if (is_rdna(kind.family)) return (kind.family == Family::rdna4 ? 3 : 2) - depth / 256;
    return kind.family != Family::nvidia ? 1 : has_one_barrier() ? 2 : 0;
  }

  // Of one buffer of a streamed tile. Only the key side sums over the rows of its second, dO.
  constexpr int buffer_bytes(bool sums_over_rows) const {
    if (kind.family == Family::cdna4) return streamed * depth * element_bytes(kind.dtype);
    const int row_major = kind.padded_bytes(streamed, depth);
    if (!sums_over_rows || streams_directly(kind.family)) return row_major;
    return row_major + (has_narrow_copies(kind.family) ? kind.unpadded_bytes(width, streamed)
                                                       : kind.padded_bytes(width, streamed));
  }
  constexpr int weights_bytes() const { return is_paired ? rows() * streamed * int{sizeof(float)} : 0; }
  // With a third buffer, and a second for P, pairs need just one barrier in a step.
  constexpr bool has_one_barrier() const {
    return is_paired && kind.family == Family::nvidia && depth == 128;
  }
  // A second buffer saves the barrier in the middle of a step, which paired wavefronts need anyway.
  constexpr int buffers() const {
    if (streams_directly(kind.family)) return has_one_barrier() ? 3 : 2;
    const int bytes = 2 * (buffer_bytes(true) + buffer_bytes(side == kKeySide) + terms_bytes());
    return !is_paired && bytes * occupancy <= lds_limit(kind.family) ? 2 : 1;
  }

  // Offsets in LDS, after the first streamed tile.
  constexpr int second_streamed() const { return buffers() * buffer_bytes(true); }
  constexpr int shared_weights() const {
    return second_streamed() + buffers() * buffer_bytes(side == kKeySide);
  }
  constexpr int row_terms() const { return shared_weights() + (has_one_barrier() ? 2 : 1) * weights_bytes(); }
  constexpr int terms_bytes() const { return side == kKeySide ? streamed * kStreamedTermsBytes : 0; }
  // Narrower heads leave masks, biases, softcap and dropout to backward.h, whose tiles cover them whole.
  constexpr bool takes_score_mods() const { return depth > 128; }
  constexpr int keep_bits() const { return row_terms() + max_of(2, buffers()) * terms_bytes(); }
  constexpr int main_loop_bytes() const { return keep_bits() + keep_bits_bytes(); }
  constexpr int keep_bits_bytes() const { return takes_score_mods() ? rows() * streamed / 8 : 0; }
  // Where the owned tiles reach their VGPRs through LDS, they do so first, and together if both fit.
  constexpr int owned_at_once() const {
    return 2 * kind.resident_bytes(rows(), depth) <= lds_limit(kind.family) ? 2 : 1;
  }
  // If there is room, they get LDS of their own, and load beside the first streamed tiles.
  constexpr int owned_tiles() const {
    const bool fit = main_loop_bytes() + 2 * kind.resident_bytes(rows(), depth) <= lds_limit(kind.family);
    return fit ? main_loop_bytes() : 0;
  }
  constexpr int lds_bytes() const {
    return max_of(main_loop_bytes(), owned_tiles() + owned_at_once() * kind.resident_bytes(rows(), depth));
  }
};

// The widest heads outgrow RDNA's VGPRs, and the LDS of CDNA before gfx950.
constexpr bool has_backward_pipeline(ProductKind kind, int size) {
  if (!kind.is_matrix() || kind.dtype == DType::f32 || size < 64) return false;
  return size <= 256 || streams_directly(kind.family);
}

// For the sizes 64, 128, 256 and 512.
constexpr BackwardPipelineTiles backward_pipeline_tiles(ProductKind kind, int size, int side) {
  const auto whole = [&](int waves, int wave_rows, int streamed, int width, int occupancy) {
    return BackwardPipelineTiles{kind, side, waves, wave_rows, false, streamed, size, width, occupancy};
  };
  const auto paired = [&](int waves, int wave_rows, int streamed, int width, int occupancy) {
    return BackwardPipelineTiles{kind, side, waves, wave_rows, true, streamed, size, width, occupancy};
  };
  const bool owns_keys = side == kKeySide;
  if (kind.family == Family::nvidia) {
    if (size == 64) return owns_keys ? whole(4, 16, 32, size, 3) : whole(4, 16, 32, size, 4);
    if (size == 128) return owns_keys ? paired(8, 32, 32, size, 1) : whole(4, 16, 64, size, 2);
    return size == 256 ? paired(8, 16, 32, size, 1) : paired(8, 16, 16, 128, 1);
  }
  if (is_cdna(kind.family)) {
    if (kind.flushes_subnormals() && size == 128)
      return owns_keys ? paired(8, 32, 32, size, 1) : whole(8, 16, 32, size, 1);
    if (size == 64)
      return kind.family == Family::cdna4 ? whole(4, 32, 32, size, 2) : whole(8, 32, 32, size, 1);
    if (size == 128) return owns_keys ? paired(8, 48, 32, size, 1) : whole(8, 32, 32, size, 1);
    if (size == 512) return paired(8, 16, 32, owns_keys ? 256 : size, 1);
    if (!owns_keys) return whole(8, 16, 32, size, 1);
    return kind.family == Family::cdna4 ? paired(8, 16, 32, size, 1) : whole(8, 16, 32, 128, 1);
  }
  if (kind.family == Family::rdna4) {
    if (size == 64) return whole(8, 16, 32, size, 1);
    if (size == 128) return owns_keys ? paired(16, 16, 32, size, 1) : whole(8, 16, 32, size, 1);
    return paired(16, 16, 16, size, 1);
  }
  if (size == 64 && !owns_keys) return whole(8, 16, 32, size, 1);
  return size <= 128 ? paired(8, 16, 32, size, 1) : paired(16, 16, 16, 128, 1);
}

}  // namespace hipattn::kernels

// The types and tile sizes of one score kernel, on the target being compiled.
#pragma once

#include "hip/indexer/convert.h"
#include "hip/tile/fp8_product.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Depth, int Variant, bool Pipelined = false>
struct IndexerTraits {
  // An fp8 kernel compiled for a target without that format's units widens, and so still has a real body.
  static constexpr bool kLacksUnits = is_fp8(Type) && !has_matrix_product(kFamily, Type);
  static constexpr DType kType = kLacksUnits ? DType::f16 : Type;
  static constexpr int kVariant = kLacksUnits ? kStoredAsFp8 : Variant;
  static constexpr DType kStored = stored_type(kType, kVariant);

  static constexpr IndexerTiles kTiles = indexer_tiles(kFamily, Path, kType, Depth, kVariant, Pipelined);
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kKeys = kTiles.keys();
  static constexpr int kWaveKeys = kTiles.wave_keys;
  static constexpr int kStepDepth = kTiles.step_depth;
  static constexpr int kSlices = kTiles.slices();
  static_assert(kTiles.lds_bytes() <= lds_limit(kFamily));

  static constexpr bool kTakesPackedKeys = is_fp8(kStored) && !Pipelined;
  static constexpr bool kTakesShuffledChunks = is_fp8(kStored) && Pipelined;

  // Widened fp8 is never subnormal.
  static constexpr bool kMayBeSubnormal = kVariant != kStoredAsFp8;
  using Product =
      Choose<is_fp8(kType), Fp8Product<kType>,
             Choose<kTiles.kind.is_matrix(), MatrixProduct<kType, MatrixAtom<kType>, kMayBeSubnormal>,
                    ScalarProduct<kType>>>;

  template <int Rows>
  using Tile = LdsTile<Product, Rows, kStepDepth, Sum::over_columns>;
  using QueryTile = Tile<kStepHeads>;
};

}  // namespace hipattn::kernels

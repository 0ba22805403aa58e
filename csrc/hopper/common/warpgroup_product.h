// The tile product of tile/product.h on wgmma. A warpgroup makes each call, at the same place in the code,
// and may go on before it ends:
//
//   Product::start<Adds>(sums, left, right);   // overwrites the sums unless it `Adds`
//   Product::wait<Pending>(sums);              // until no more than the latest `Pending` are in flight
//
// Columns come in multiples of 32. A left operand is in registers, or else a WgmmaTile of which each wave
// has 16 rows. Its depth may be less than the right one's.
#pragma once

#include "hip/tile/fp8_product.h"
#include "hip/tile/product.h"
#include "hopper/arch/wgmma.h"

namespace hipattn::kernels {

inline constexpr int kGroupWaves = 4;
inline constexpr int kGroupThreads = kGroupWaves * kWaveSize;

// A tile of `Rows` rows lies in panels of [Rows, 128 bytes], aligned to 1,024 bytes.
template <DType Type>
inline constexpr int kPanelColumns = 128 / element_bytes(Type);

template <DType Type, int Rows>
HIPATTN_DEVICE int swizzled_offset(unsigned row, unsigned column) {
  constexpr unsigned kWidth = kPanelColumns<Type>;
  return static_cast<int>(column / kWidth * (Rows * kWidth) + row * kWidth +
                          (column % kWidth ^ row % 8 * kChunkLength<Type>));
}

template <DType Type, int Rows, int Depth, bool DepthIsMinor>
struct SwizzledOperand {
  static constexpr int kDepth = Depth;
  static constexpr bool kDepthIsMinor = DepthIsMinor;
  static constexpr bool kInRegisters = false;

  const Element<Type>* tile;
  int first;

  // For the whole group, so `index` counts from the multiple of 64 at or below `first`.
  HIPATTN_DEVICE uint64_t descriptor(int index, int depth) const {
    const int start = (first & -64) * (DepthIsMinor ? kPanelColumns<Type> : Rows);
    const int step =
        DepthIsMinor ? swizzled_offset<Type, Rows>(index, depth) : swizzled_offset<Type, Rows>(depth, index);
    return matrix_descriptor(lds_address(tile + start), Rows * 128) + step / kChunkLength<Type>;
  }
};

// fp8 lies in a fragment as pairs of bytes, and only with its depth minor.
template <DType Type>
struct WarpgroupProduct
    : Choose<is_fp8(Type), Fp8Product<Type, MatrixAtom<DType::f16>>, MatrixProduct<Type>> {
  template <int Pending, class... Tiles>
  static HIPATTN_DEVICE void wait(Tiles&... tiles) {
    wgmma_wait<Pending>();
    (tiles.for_each([](float& sum, int, int) HIPATTN_LAMBDA { pin(sum); }), ...);
  }

  // A `Depth` other than 0 takes only that much of the left operand's.
  template <bool Adds, int Depth = 0, class Tile, class Left, class Right>
  static HIPATTN_DEVICE void start(Tile& tile, const Left& left, const Right& right) {
    constexpr int kDepth = Depth > 0 ? Depth : Left::kDepth;
    static_assert(kDepth <= Left::kDepth && kDepth / 16 <= Right::kDepth / kStepDepth && Tile::kRows == 16);
    wgmma_begin();
    issue_step<Adds>(tile, left, right, 0);
    HIPATTN_UNROLL
    for (int step = 1; step < kDepth / 16; ++step) issue_step<true>(tile, left, right, step);
    wgmma_close_group();
  }

  // The base's would run `mma.sync`.
  static void multiply() = delete;

 private:
  static constexpr int kStepDepth = 2 * kChunkLength<Type>;

  template <bool Adds, class Tile, class Left, class Right>
  static HIPATTN_DEVICE void issue_step(Tile& tile, const Left& left, const Right& right, int step) {
    // Each instruction reads a left operand in LDS again, so those are as wide as they come. With the
    // convolution's many threads, ptxas refuses one of 256 columns.
    constexpr int kDivisor = min_of(Tile::kColumns & -Tile::kColumns, 128);
    constexpr int kColumns = !Left::kInRegisters && Tile::kColumns == 192 ? 192 : kDivisor;
    static_assert(Tile::kColumns % kColumns == 0);
    HIPATTN_UNROLL
    for (int column = 0; column < Tile::kColumns; column += kColumns) {
      float *top = &tile.at[0][column / 4], *bottom = &tile.at[1][column / 4];
      if constexpr (Left::kInRegisters) {
        wgmma<Type, kColumns, Adds, Right::kDepthIsMinor>(top, bottom, left.fragment[0][step],
                                                          right.descriptor(column, kStepDepth * step));
      } else {
        const uint64_t rows = left.descriptor(0, 16 * step);
        wgmma<Type, kColumns, Adds, Right::kDepthIsMinor, Left::kDepthIsMinor>(
            top, bottom, rows, right.descriptor(column, kStepDepth * step));
      }
    }
  }
};

// An LdsTile for WarpgroupProduct, which reads it in either orientation. See fence_async_proxy.
template <DType Type, int Rows, int Columns>
class WgmmaTile {
  static_assert(Rows % 8 == 0 && Columns % kPanelColumns<Type> == 0);

 public:
  static constexpr DType kType = Type;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kBytes = Rows * Columns * element_bytes(Type);
  static constexpr bool kRowMajor = true;
  static constexpr bool kTransposed = false;
  static constexpr bool kHasGaps = false;

  HIPATTN_DEVICE explicit WgmmaTile(char* lds) : data_(reinterpret_cast<Element<Type>*>(lds)) {}

  HIPATTN_DEVICE SwizzledOperand<Type, Rows, Columns, true> rows_from(int first_row = 0) const {
    return {data_, first_row};
  }
  HIPATTN_DEVICE SwizzledOperand<Type, Rows, Rows, false> columns_from(int first_column = 0) const {
    return {data_, first_column};
  }

  static HIPATTN_DEVICE int row_of(unsigned element) {
    return static_cast<int>(element / kPanelColumns<Type> % Rows);
  }
  HIPATTN_DEVICE Element<Type>* row_major(int row, int column) const {
    return data_ + swizzled_offset<Type, Rows>(row, column);
  }

 private:
  Element<Type>* data_;
};

}  // namespace hipattn::kernels

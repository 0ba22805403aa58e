// One operand of the convolution's product on Hopper: `Extent` of its outer index, a step of the depth at a
// time. A tile's lines follow memory, so it is [Extent, depth] or [depth, Extent].
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/hints.h"
#include "hip/conv1x1/args.h"
#include "hip/hopper/ring.h"

namespace hipattn::kernels {

template <DType Type, int Extent>
class SwizzledGemmOperand {
  using Upright = SwizzledTile<Type, Extent, kHopperGemmDepth>;
  using Transposed = SwizzledTile<Type, kHopperGemmDepth, Extent>;
  static constexpr int kChunk = kChunkLength<Type>;

 public:
  static constexpr int kBytes = Upright::kBytes;

  // For the loading group. What lies from `outer_end` reads as 0.
  HIPATTN_DEVICE SwizzledGemmOperand(const StridedMatrix& matrix, int first_outer, int outer_end)
      : matrix_(matrix), first_outer_(first_outer), outer_end_(outer_end) {
    const int length = matrix.piece_bytes == kChunkBytes ? kChunk : kChunk / 2;
    const int along = thread_index() * length;
    const int outer =
        first_outer + (matrix.minor == Index::inner ? along / kHopperGemmDepth : along % Extent);
    first_ = matrix.data +
             matrix.offset(outer, matrix.minor == Index::inner ? along % kHopperGemmDepth : along / Extent);
  }

  HIPATTN_DEVICE void begin_load(char* slot, int depth, int depth_end) const {
    if (matrix_.minor == Index::inner) {
      copy<Upright, true>(slot, depth, depth_end);
    } else {
      copy<Transposed, false>(slot, depth, depth_end);
    }
  }

  // Calls `use` with the slot from the outer index `first`, as an operand of the product.
  template <class Use>
  static HIPATTN_DEVICE void read(const StridedMatrix& matrix, char* slot, int first, const Use& use) {
    if (matrix.minor == Index::inner) {
      use(Upright(slot).rows_from(first));
    } else {
      use(Transposed(slot).columns_from(first));
    }
  }

 private:
  template <class Tile, bool DepthIsMinor>
  HIPATTN_DEVICE void copy(char* slot, int depth, int depth_end) const {
    if (matrix_.piece_bytes == kChunkBytes) {
      copy_pieces<kChunk, DepthIsMinor>(Tile(slot), depth, depth_end);
    } else {
      copy_pieces<kChunk / 2, DepthIsMinor>(Tile(slot), depth, depth_end);
    }
  }

  // The threads cover some whole lines of the tile in each pass.
  template <int Length, bool DepthIsMinor, class Tile>
  HIPATTN_DEVICE void copy_pieces(const Tile& tile, int depth, int depth_end) const {
    constexpr int kPassLines = kGroupThreads * Length / Tile::kColumns;
    const auto along = static_cast<unsigned>(recomputed(thread_index())) * Length;
    const auto first_line = static_cast<int>(along / Tile::kColumns);
    const auto column = static_cast<int>(along % Tile::kColumns);
    const int outer_left = outer_end_ - first_outer_;
    const int depth_left = depth_end - depth;
    const bool has_column = column < (DepthIsMinor ? depth_left : outer_left);
    const int lines = has_column ? (DepthIsMinor ? outer_left : depth_left) - first_line : 0;

    if (HIPATTN_RARELY(matrix_.walk != Walk::even)) {
      HIPATTN_NO_UNROLL
      for (int skipped = 0; skipped < Tile::kRows; skipped += kPassLines) {
        const int line = first_line + skipped;
        const int64_t offset = matrix_.offset(first_outer_ + (DepthIsMinor ? line : column),
                                              depth + (DepthIsMinor ? column : line));
        copy_async<Length * element_bytes(Type)>(tile.upright(line, column), matrix_.data + offset,
                                                 skipped < lines);
      }
      return;
    }
    const char* first = first_ + depth * matrix_.inner_stride;
    HIPATTN_UNROLL
    for (int skipped = 0; skipped < Tile::kRows; skipped += kPassLines) {
      // The swizzle repeats every 8 lines.
      copy_async<Length * element_bytes(Type)>(
          tile.upright(first_line + skipped % 8, column) + skipped / 8 * 8 * kPanelColumns<Type>,
          first + uint64_t{matrix_.line_stride} * skipped, skipped < lines);
    }
  }

  const StridedMatrix& matrix_;
  int first_outer_, outer_end_;
  const char* first_;  // the thread's first piece of the first step
};

}  // namespace hipattn::kernels

// How the pipelined main loop keeps one step of an operand in LDS.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/conv1x1/tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// For tiles that pass through registers, where a loader can transpose them:
//
//   [chunk of the depth][outer index, in an order that depends on the chunk][8 elements]
//
// It has no padding, so that two workgroups with two stages each fit 64 KiB. The order keeps every AMD atom's
// reads free of bank conflicts, and AlignedLoader's two kinds of store too: 2 neighbouring rows x 4 chunks,
// and one chunk of 8 rows that lie 4 apart.
template <DType Type, int Extent, int Depth>
struct ChunkMajorTile {
  static constexpr int kDepth = Depth;
  static constexpr bool kDepthIsMinor = true;
  static constexpr bool kInRegisters = false;
  static constexpr int kLinePitch = kChunkLength<Type>;  // on average, and exactly over 32 lines
  static_assert(element_bytes(Type) == 2 && Depth == 32 && Extent % 32 == 0);

  char* data;
  int first_outer = 0;
  int first_depth = 0;

  // Of `outer` and `first_outer`, and likewise in depth, no bit is set in both. The lane's part is then
  // computed once, and the rest is a constant but for one XOR.
  HIPATTN_DEVICE Element<Type>* address(int outer, int depth) const {
    const uint32_t own = place(outer, depth) ^ swizzle(outer, depth) ^ swizzle(first_outer, first_depth);
    return reinterpret_cast<Element<Type>*>(data + (own + place(first_outer, first_depth)));
  }
  HIPATTN_DEVICE Chunk<Type> read(int outer, int depth) const {
    note_operand_read(address(outer, depth));
    return Chunk<Type>::load(address(outer, depth));
  }
  // From multiples of 16.
  HIPATTN_DEVICE ChunkMajorTile from(int outer, int depth) const {
    return {data, first_outer + outer, first_depth + depth};
  }
  // From a multiple of 32, which need not be a constant.
  HIPATTN_DEVICE ChunkMajorTile rows_from(int outer) const { return {data + outer * kChunkBytes}; }

 private:
  // Both in bytes.
  static HIPATTN_DEVICE uint32_t place(uint32_t outer, uint32_t depth) {
    return (depth / 8 * Extent + outer) * kChunkBytes + depth % 8 * 2;
  }
  static HIPATTN_DEVICE uint32_t swizzle(uint32_t outer, uint32_t depth) {
    return ((outer >> 3 & 1) * 5 ^ (outer >> 4 & 1) * 6 ^ depth / 8 * 2) * kChunkBytes;
  }
};

// For direct copies, which keep memory's lines: [line][chunks, in an order that depends on the line]. Copies
// into padded lines made the main loop 15 to 20% slower.
template <DType Type, int Extent, int Depth, bool DepthIsMinor>
struct LineMajorTile {
  static constexpr int kDepth = Depth;
  static constexpr bool kDepthIsMinor = DepthIsMinor;
  static constexpr bool kInRegisters = false;
  static constexpr int kLinePitch = DepthIsMinor ? Depth : Extent;

  char* data;
  int first_outer = 0;

  HIPATTN_DEVICE Element<Type>* address(int outer, int depth) const {
    const uint32_t line = DepthIsMinor ? outer : depth;
    const uint32_t along = DepthIsMinor ? depth : first_outer + outer;
    const uint32_t swizzle = (kLinePitch == 32 ? line / 2 % 4 : line % 8) * kChunkBytes;
    return reinterpret_cast<Element<Type>*>(data + (2 * along ^ swizzle) +
                                            2 * kLinePitch * (line + (DepthIsMinor ? first_outer : 0)));
  }
  // From a multiple of 8.
  HIPATTN_DEVICE LineMajorTile rows_from(int outer) const { return {data, outer}; }
};

template <DType Type, int Extent, int Depth, bool DepthIsMinor = true>
using StageTile = Choose<kCopiesDirectly, LineMajorTile<Type, Extent, Depth, DepthIsMinor>,
                         ChunkMajorTile<Type, Extent, Depth>>;

// Small dense images as they lie in memory: [image][channel][pixel], with room for kImageColumns pixels.
// Their lines are unaligned, so products read single elements. Columns past an image's pixels get any values.
template <DType Type, int Depth>
struct ImageTile {
  static constexpr int kDepth = Depth;
  static constexpr bool kInRegisters = false;
  static constexpr bool kReadsElements = true;

  const Element<Type>* data;
  int pixels;

  template <int Length = kChunkLength<Type>>
  HIPATTN_DEVICE Run<Type, Length> read(int column, int depth) const {
    const Element<Type>* first = from(column, depth).data;
    Run<Type, Length> run;
    HIPATTN_UNROLL
    for (int w = 0; w < Length / 2; ++w)
      run.word[w] = low_halves(first[2 * w * pixels], first[(2 * w + 1) * pixels]);
    return run;
  }
  // No bit may be set both in `column` and in a column that is added later.
  HIPATTN_DEVICE ImageTile from(int column, int depth) const {
    return {data + depth * pixels + pixel_in_image(column), pixels};
  }
  // From a multiple of kImageColumns.
  HIPATTN_DEVICE ImageTile rows_from(int outer) const { return {data + outer * Depth, pixels}; }
};

}  // namespace hipattn::kernels

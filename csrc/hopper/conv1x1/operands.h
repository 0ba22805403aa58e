// How a producer warpgroup brings one step of the convolution's operands into LDS. A copy's lines follow
// memory, so it is [outer, depth] or [depth, outer]. The depth is padded with zeros. Pixels and filters that
// don't exist may hold anything, because their sums are not stored.
#pragma once

#include "hip/arch/hints.h"
#include "hip/conv1x1/args.h"
#include "hopper/arch/memory.h"
#include "hopper/common/warpgroup_product.h"
#include "hopper/conv1x1/tiles.h"

namespace hipattn::kernels {

HIPATTN_DEVICE int thread_in_group() {
  return static_cast<int>(static_cast<unsigned>(thread_index()) % kGroupThreads);
}

// Read where it is used, so that nothing made from it holds registers elsewhere.
HIPATTN_DEVICE uint32_t line_stride_of(const StridedMatrix& matrix) {
  return static_cast<uint32_t>(recomputed(static_cast<int>(matrix.line_stride)));
}

template <DType Type, int Extent>
using RowMajorStep = WgmmaTile<Type, Extent, kGemmStepDepth>;
template <DType Type, int Extent>
using TransposedStep = WgmmaTile<Type, kGemmStepDepth, Extent>;

// Where a thread's first vector lies in a step's tile, whose lines have `line_length` elements.
struct FirstVector {
  HIPATTN_DEVICE FirstVector(const StridedMatrix& matrix, unsigned line_length) {
    const unsigned along = thread_in_group() * (matrix.vector_bytes == kChunkBytes ? 8 : 4);
    line = static_cast<int>(along / line_length);
    column = static_cast<int>(along % line_length);
    // A wave's four lines lie two apart, so that they are aligned alike.
    if (line_length == 64 && matrix.vector_bytes == kChunkBytes)
      line = (line & 8) + line % 4 * 2 + line / 4 % 2;
  }
  int line, column;
};

// Whether the wave's chunks should pass through L1, which they do only if their lines start inside a sector.
// That spares the other lines L1's small room.
HIPATTN_DEVICE bool needs_l1(const HopperGemmArgs& args, const char* first) {
  return args.plan.has_room_in_l1 &&
         any_lane(lane_index() == 0 && reinterpret_cast<uintptr_t>(first) % kSectorBytes != 0);
}

// Pixels that run in vectors of 16 or 8 bytes. The threads cover some whole lines of the tile in each pass.
template <DType Type>
class CopiedPixels {
  using RowMajor = RowMajorStep<Type, kGemmPixels>;
  using Transposed = TransposedStep<Type, kGemmPixels>;
  static constexpr int kChunk = kChunkLength<Type>;

 public:
  HIPATTN_DEVICE CopiedPixels(const HopperGemmArgs& args, int first_pixel) : args_(args) {
    if (args.left.minor == Index::inner) {
      const FirstVector piece(args.left, kGemmStepDepth);
      pixel_ = first_pixel + piece.line;
      depth_ = piece.column;
      in_slot_ = swizzled_offset<Type, kGemmPixels>(piece.line, piece.column);
    } else {
      const FirstVector piece(args.left, kGemmPixels);
      pixel_ = first_pixel + piece.column;
      depth_ = piece.line;
      in_slot_ = swizzled_offset<Type, kGemmStepDepth>(piece.line, piece.column);
    }
    first_ = args.left.data + args.left.offset(pixel_, depth_);
  }

  HIPATTN_DEVICE void load(char* slot, int depth) const {
    if (args_.left.minor == Index::inner) {
      copy<RowMajor, true>(slot, depth);
    } else {
      copy<Transposed, false>(slot, depth);
    }
  }

  // Calls `use` with a consumer warpgroup's part of the slot, as an operand of the product.
  template <class Use>
  static HIPATTN_DEVICE void read(const HopperGemmArgs& args, char* slot, int group, const Use& use) {
    if (args.left.minor == Index::inner) {
      use(RowMajor(slot).rows_from(group * kGroupPixels));
    } else {
      use(Transposed(slot).columns_from(group * kGroupPixels));
    }
  }

 private:
  template <class Tile, bool DepthIsMinor>
  HIPATTN_DEVICE void copy(char* slot, int depth) const {
    if (args_.left.vector_bytes != kChunkBytes) {
      copy_vectors<Tile, DepthIsMinor, kChunk / 2, CacheHint>(slot, depth);
    } else if (DepthIsMinor && HIPATTN_RARELY(needs_l1(args_, first_))) {
      copy_vectors<Tile, DepthIsMinor, kChunk, ThroughL1>(slot, depth);
    } else {
      copy_vectors<Tile, DepthIsMinor, kChunk, CacheHint>(slot, depth);
    }
  }

  template <class Tile, bool DepthIsMinor, int Length, class Hint>
  HIPATTN_DEVICE void copy_vectors(char* slot, int depth) const {
    constexpr int kPassLines = kGroupThreads * Length / Tile::kColumns;
    const StridedMatrix& matrix = args_.left;
    const Hint hint(args_.plan.evicts_pixels_first);
    const int pixels_left = args_.rows - pixel_;
    const int depth_left = args_.depth - depth - depth_;
    const int lines = min_of(pixels_left, depth_left) <= 0 ? 0 : DepthIsMinor ? pixels_left : depth_left;
    const auto copy_line = [&](int line, const char* from) HIPATTN_LAMBDA {
      // The swizzle repeats every 8 lines, and a thread's first line is among a pass's.
      const int place =
          (in_slot_ ^ line % 8 * (kPanelColumns<Type> + kChunk)) + line / 8 * 8 * kPanelColumns<Type>;
      copy_async<Length * element_bytes(Type)>(slot + place * element_bytes(Type), from, line < lines, hint);
    };
    if (HIPATTN_RARELY(matrix.walk != Walk::even)) {
      HIPATTN_NO_UNROLL
      for (int line = 0; line < Tile::kRows; line += kPassLines) {
        const int down = DepthIsMinor ? line : 0;
        copy_line(line, matrix.data + matrix.offset(pixel_ + down, depth + depth_ + line - down));
      }
      return;
    }
    const uint32_t stride = line_stride_of(matrix);
    const char* first = add_strides(first_, DepthIsMinor ? element_bytes(Type) : stride, depth);
    HIPATTN_UNROLL
    for (int line = 0; line < Tile::kRows; line += kPassLines)
      copy_line(line, add_strides(first, stride, line));
  }

  const HopperGemmArgs& args_;
  // These place the thread's first vector of the first step.
  int pixel_, depth_, in_slot_;
  const char* first_;
};

// Pixels at any strides. A thread reads one pixel, so a wave's loads follow memory, and each thread writes
// whole chunks of the depth, which must be a multiple of 8.
template <DType Type>
class GatheredPixels {
  using RowMajor = RowMajorStep<Type, kGemmPixels>;
  static constexpr int kChunk = kChunkLength<Type>;
  static_assert(kGemmPixels == kGroupThreads);

 public:
  HIPATTN_DEVICE GatheredPixels(const HopperGemmArgs& args, int first_pixel)
      : args_(args),
        pixel_(args.left.data + args.left.offset(min_of(first_pixel + thread_in_group(), args.rows - 1), 0)) {
  }

  HIPATTN_DEVICE void load(char* slot, int depth) const {
    const char* first = add_strides(pixel_, args_.left.line_stride, depth);
    if (args_.depth - depth >= kGemmStepDepth) return gather<kGemmStepDepth>(first, slot, 0);
    HIPATTN_NO_UNROLL
    for (int done = 0; done < kGemmStepDepth; done += kChunk) {
      if (depth + done < args_.depth) {
        gather<kChunk>(add_strides(first, args_.left.line_stride, done), slot, done);
      } else {
        Chunk<Type>{}.store(RowMajor(slot).row_major(thread_in_group(), done));
      }
    }
  }

  template <class Use>
  static HIPATTN_DEVICE void read(const HopperGemmArgs& /*args*/, char* slot, int group, const Use& use) {
    use(RowMajor(slot).rows_from(group * kGroupPixels));
  }

 private:
  template <int Count>
  HIPATTN_DEVICE void gather(const char* first, char* slot, int first_column) const {
    const CacheHint hint(args_.plan.evicts_pixels_first);
    const uint32_t stride = line_stride_of(args_.left);
    uint32_t elements[Count];
    HIPATTN_UNROLL
    for (uint32_t e = 0; e < Count; ++e) elements[e] = load_half_word(add_strides(first, stride, e), hint);
    const auto row = static_cast<int>(static_cast<unsigned>(recomputed(thread_index())) % kGroupThreads);
    HIPATTN_UNROLL
    for (int e = 0; e < Count; e += kChunk) {
      Chunk<Type> chunk;
      HIPATTN_UNROLL
      for (int w = 0; w < chunk.kWords; ++w)
        chunk.word[w] = low_halves(elements[e + 2 * w], elements[e + 2 * w + 1]);
      chunk.store(RowMajor(slot).row_major(row, first_column + e));
    }
  }

  const HopperGemmArgs& args_;
  const char* pixel_;
};

// A tile's weights, in panels of 64 filters.
template <DType Type, int Width>
class CopiedWeights {
  static constexpr int kSide = kPanelColumns<Type>;

 public:
  HIPATTN_DEVICE CopiedWeights(const HopperGemmArgs& args, int first_filter, int filters) : args_(args) {
    const FirstVector piece(args.right, kSide);
    const int filter = is_row_major() ? piece.line : piece.column;
    const int depth = is_row_major() ? piece.column : piece.line;
    filters_left_ = recomputed(filters - filter);
    depth_left_ = recomputed(args.depth - depth);
    in_slot_ = recomputed(swizzled_offset<Type, kSide>(piece.line, piece.column) * element_bytes(Type));
    first_ = args.right.data + args.right.linear_offset(first_filter + filter, depth);
  }

  HIPATTN_DEVICE void load(char* slot, int depth) const {
    if (args_.right.vector_bytes != kChunkBytes) {
      copy<kChunkLength<Type> / 2, NoCacheHint>(slot + in_slot_, depth);
    } else if (HIPATTN_RARELY(needs_l1(args_, first_))) {
      copy<kChunkLength<Type>, ThroughL1>(slot + in_slot_, depth);
    } else {
      copy<kChunkLength<Type>, NoCacheHint>(slot + in_slot_, depth);
    }
  }

 private:
  HIPATTN_DEVICE bool is_row_major() const { return args_.right.minor == Index::inner; }

  template <int Length, class Hint>
  HIPATTN_DEVICE void copy(char* to, int depth) const {
    const Hint hint(false);
    constexpr int kPassLines = kGroupThreads * Length / kSide;
    constexpr int kBytes = Length * element_bytes(Type);
    constexpr int kLineBytes = kSide * element_bytes(Type);
    const uint32_t stride = line_stride_of(args_.right);
    const int depth_left = depth_left_ - depth;
    if (is_row_major()) {
      const char* from = add_strides(first_, element_bytes(Type), depth);
      const int lines = depth_left > 0 ? filters_left_ : 0;
      const auto copy_lines = [&](int first, int end) HIPATTN_LAMBDA {
        HIPATTN_UNROLL
        for (int line = first; line < end; line += kPassLines) {
          copy_async<kBytes>(to + line * kLineBytes, add_strides(from, stride, line), line < lines, hint);
        }
      };
      copy_lines(0, Width);
      if (filters_left_ > Width) copy_lines(Width, Width + kExtraFilters);
      return;
    }
    const char* from = add_strides(first_, stride, depth);
    HIPATTN_UNROLL
    for (int filter = 0; filter < Width; filter += kSide) {
      const int lines = filter < filters_left_ ? depth_left : 0;
      HIPATTN_UNROLL
      for (int line = 0; line < kSide; line += kPassLines) {
        copy_async<kBytes>(to + (filter + line) * kLineBytes,
                           add_strides(from, stride, line) + filter * element_bytes(Type), line < lines,
                           hint);
      }
    }
  }

  const HopperGemmArgs& args_;
  // These place the thread's first vector of the first step.
  int filters_left_, depth_left_, in_slot_;
  const char* first_;
};

}  // namespace hipattn::kernels

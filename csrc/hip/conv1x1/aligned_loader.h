// The pipelined main loop's loader for an operand that runs in aligned vectors, along an index that is known
// at compile time.
//
// A thread takes one vector from each of a few lines, at offsets from a base that the whole workgroup shares.
// A step moves only the base. The offsets are found anew where that won't do: at a tile's first step, at a
// jump along the depth, and at the end. A vector that does not exist gets the offset kAbsent, and reads as
// zeros.
//
// For kSmallImages, an image's channels of one step form one run of whole chunks, which is copied as it lies.
#pragma once

#include "hip/arch/bounded_buffer.h"
#include "hip/arch/hints.h"
#include "hip/conv1x1/gemm_workgroup.h"
#include "hip/conv1x1/stage_layouts.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

// `Side` is kLeft or kRight. The operand must lie within kMaxPipelinedSpan bytes from its first element on.
template <class Config, int Side>
class AlignedLoader {
  static constexpr DType kType = Config::kType;
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kExtent = Config::kTiles.extent(Side);
  static constexpr bool kTakesImages = Side == kRight && Config::kTiles.variant == kSmallImages;
  static constexpr bool kDepthIsMinor = (Config::kTiles.variant & Side) == 0;
  static constexpr bool kTransposes = !kDepthIsMinor && !kCopiesDirectly && !kTakesImages;
  static constexpr int kLength = Config::kTiles.vector_bytes(Side) / element_bytes(kType);
  static constexpr int kLines = kExtent * kDepth / kThreads / kLength;
  static constexpr int kVectorsInLine = (kDepthIsMinor ? kDepth : kExtent) / kLength;
  // Between a thread's lines.
  static constexpr int kLineStep = kTransposes ? 1 : kThreads / kVectorsInLine;
  static constexpr int kOuterStep = kDepthIsMinor ? kLineStep : 0;
  static constexpr int kDepthStep = kDepthIsMinor ? 0 : kLineStep;
  static_assert(kMaxPipelinedSpan < kAbsent && (kCopiesDirectly || !kDepthIsMinor || kLineStep % 32 == 0));

  using Tile = StageTile<kType, kExtent, kDepth, kDepthIsMinor>;
  using Loaded = Run<kType, kLength>;

 public:
  // What lies from `outer_end` reads as 0.
  HIPATTN_DEVICE AlignedLoader(const StridedMatrix& matrix, int outer_end)
      : matrix_(matrix), outer_end_(outer_end) {}

  // The operand's part of a stage, which starts at `lds`.
  HIPATTN_DEVICE auto tile(char* lds) const {
    if constexpr (kTakesImages) {
      return ImageTile<kType, kDepth>{reinterpret_cast<const Element<kType>*>(lds), image_pixels()};
    } else {
      return Tile{lds};
    }
  }

  // Makes the next step the one at (first_outer, first_depth), from where `depth_left` exists. Returns how
  // deep the offsets hold.
  HIPATTN_DEVICE int locate(int first_outer, int first_depth, int depth_left) {
    moved_ = 0;
    if constexpr (kTakesImages) return locate_images(first_outer, first_depth, depth_left);
    const StridedMatrix& matrix = reread(matrix_);
    const Place own = place(recomputed(thread_index()));
    const int outer = first_outer + own.outer;
    const int depth = first_depth + own.depth;
    const bool lines_jump = matrix.jumping == (kDepthIsMinor ? Index::outer : Index::inner);
    auto first = static_cast<uint32_t>(matrix.linear_offset(outer, depth));
    if (!lines_jump && matrix.jumping != Index::neither)
      first += jumps_before(matrix, kDepthIsMinor ? depth : outer);
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      uint32_t offset =
          first + static_cast<uint32_t>(matrix.linear_offset(line * kOuterStep, line * kDepthStep));
      if (lines_jump) offset += jumps_before(matrix, (kDepthIsMinor ? outer : depth) + line * kLineStep);
      const bool exists =
          outer + line * kOuterStep < outer_end_ && own.depth + line * kDepthStep < depth_left;
      offsets_[line] = exists ? offset : kAbsent;
    }
    if (matrix.jumping != Index::inner) return depth_left;
    const Divisor& period = matrix.jumps[0].period;
    return min_of(depth_left, period.value - period.remainder(first_depth));
  }

  // Makes the next step one that does not exist.
  HIPATTN_DEVICE void stop() {
    HIPATTN_UNROLL
    for (uint32_t& offset : offsets_) offset = kAbsent;
  }

  // Starts to read the next step. Nobody may still be reading `lds` if the copy is direct.
  HIPATTN_DEVICE void fetch([[maybe_unused]] char* lds) {
    const char* base = data_ + moved_;
    moved_ += step_bytes_;
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      if constexpr (kCopiesDirectly) {
        copy_async<sizeof(Loaded)>(address_of(lds, line), add_bytes(base, offsets_[line]),
                                   offsets_[line] < kAbsent);
      } else {
        vectors_[line] = BoundedBuffer{base, kMaxPipelinedSpan}.load<Loaded>(offsets_[line]);
      }
    }
  }

  // Writes the last step fetched to LDS, if it waits in registers.
  HIPATTN_DEVICE void deliver([[maybe_unused]] char* lds) const {
    if constexpr (kTransposes) {
      const Place own = place(thread_index());
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e)
        column_of(vectors_, e).store(Tile{lds}.address(own.outer + e, own.depth));
    } else if constexpr (!kCopiesDirectly) {
      HIPATTN_UNROLL
      for (int line = 0; line < kLines; ++line) vectors_[line].store(address_of(lds, line));
    }
  }

 private:
  struct Place {
    int outer, depth;
  };

  // Of a thread's first vector, in the tile.
  static HIPATTN_DEVICE Place place(int thread) {
    const auto take_digit = [&](unsigned radix) HIPATTN_LAMBDA {
      const auto index = static_cast<unsigned>(thread);
      thread = static_cast<int>(index / radix);
      return static_cast<int>(index % radix);
    };
    if constexpr (kTransposes) {
      // Lanes that store together fill one chunk of 8 rows. The next take the 32 rows that follow.
      const int vector = take_digit(8);
      const int part = take_digit(kChunkLength<kType> / kLines);
      const int slab = take_digit(kVectorsInLine / 8);
      return {(8 * slab + vector) * kLength, thread * kChunkLength<kType> + part * kLines};
    } else {
      const int along = take_digit(kVectorsInLine) * kLength;
      return kDepthIsMinor ? Place{thread, along} : Place{along, thread};
    }
  }

  static HIPATTN_DEVICE Element<kType>* address_of(char* lds, int line) {
    if constexpr (kTakesImages)
      return reinterpret_cast<Element<kType>*>(lds) + (line * kThreads + thread_index()) * kLength;
    // Swizzles repeat every 8 lines, which leaves most of the address a constant.
    const Place own = place(thread_index());
    return Tile{lds}.address(own.outer + line * kOuterStep % 8, own.depth + line * kDepthStep % 8) +
           line * kLineStep / 8 * 8 * Tile::kLinePitch;
  }

  HIPATTN_DEVICE int image_pixels() const {
    return static_cast<int>(step_bytes_ / (kDepth * element_bytes(kType)));
  }

  HIPATTN_DEVICE int locate_images(int first_column, int first_depth, int depth_left) {
    constexpr unsigned kImageElements = kImageColumns * kDepth;
    const int thread = recomputed(thread_index());
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const auto element = static_cast<unsigned>(line * kThreads + thread) * kLength;
      const int column = first_column + static_cast<int>(element / kImageElements) * kImageColumns;
      const auto in_image = static_cast<int>(element % kImageElements);
      const bool exists = column < outer_end_ && in_image < min_of(depth_left, kDepth) * image_pixels();
      offsets_[line] = exists ? static_cast<uint32_t>(reread(matrix_).offset(column, first_depth)) +
                                    in_image * element_bytes(kType)
                              : kAbsent;
    }
    return depth_left;
  }

  static HIPATTN_DEVICE uint32_t jumps_before(const StridedMatrix& matrix, int index) {
    return static_cast<uint32_t>(matrix.jumps_before(index));
  }

  const StridedMatrix& matrix_;
  const char* data_ = matrix_.data;
  uint32_t moved_ = 0;  // bytes, since the offsets were found
  uint32_t step_bytes_ = kDepth * static_cast<uint32_t>(matrix_.inner_stride);
  int outer_end_;
  uint32_t offsets_[kLines] = {};
  Loaded vectors_[kCopiesDirectly ? 1 : kLines];
};

}  // namespace hipattn::kernels

// Streams the tiles of an operand that runs in aligned pieces into stages of LDS. Which index it runs along
// is known when the kernel is compiled.
//
// A thread takes one piece from each of a few lines, at offsets from a base that the whole workgroup shares.
// A step moves only the base. The offsets are found anew where that won't do: at the first tile, at a jump
// along the depth, and at the end. A piece that does not exist gets the offset kAbsent, and reads as zeros.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/bounded_buffer.h"
#include "hip/arch/hints.h"
#include "hip/conv1x1/args.h"
#include "hip/conv1x1/stage_layouts.h"
#include "hip/conv1x1/tiles.h"

namespace hipattn::kernels {

// `Side` is kLeft or kRight. The operand must lie within kMaxAlignedSpan bytes from its first element on.
template <class Tiling, int Side>
class AlignedLoader {
  static constexpr GemmTiles kTiles = Tiling::kTiles;
  static constexpr DType kType = kTiles.kind.dtype;
  static constexpr int kExtent = kTiles.extent(Side);
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kThreads = kTiles.threads;
  static constexpr bool kDirect = kTiles.copies_directly(Side);
  static constexpr bool kDepthIsMinor = !kTiles.runs_along_outer(Side);
  static constexpr bool kTransposes = !kDepthIsMinor && !kDirect;
  static constexpr int kLength = kTiles.aligned_piece_bytes(Side) / element_bytes(kType);
  static constexpr int kLines = kExtent * kDepth / kThreads / kLength;
  static constexpr int kPiecesInLine = (kDepthIsMinor ? kDepth : kExtent) / kLength;
  // Between a thread's lines.
  static constexpr int kLineStep = kTransposes ? 1 : kThreads / kPiecesInLine;
  static constexpr int kOuterStep = kDepthIsMinor ? kLineStep : 0;
  static constexpr int kDepthStep = kDepthIsMinor ? 0 : kLineStep;
  static_assert(kMaxAlignedSpan < kAbsent && (kDirect || kTransposes || kLineStep % 32 == 0));

 public:
  using Tile = Choose<kDirect, LineMajorTile<kType, kExtent, kDepth, kDepthIsMinor>,
                      ChunkMajorTile<kType, kExtent, kDepth>>;

  // The tiles start at `first_outer`. What lies from `outer_end` reads as 0.
  HIPATTN_DEVICE AlignedLoader(const StridedMatrix& matrix, int first_outer, int outer_end)
      : matrix_(matrix),
        step_bytes_(kDepth * static_cast<uint32_t>(matrix.inner_stride)),
        first_outer_(first_outer),
        outer_end_(outer_end) {}

  // Makes the next tile the one at `first_depth`, of which `depth_left` exists. Returns how deep the offsets
  // hold.
  HIPATTN_DEVICE int locate(int first_depth, int depth_left) {
    const StridedMatrix& matrix = reread(matrix_);
    const Place own = place(recomputed(thread_index()));
    const int outer = first_outer_ + own.outer;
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
    moved_ = 0;
    if (matrix.jumping != Index::inner) return depth_left;
    const Divisor& period = matrix.jumps[0].period;
    return min_of(depth_left, period.value - period.remainder(first_depth));
  }

  // Makes the next tile one that does not exist.
  HIPATTN_DEVICE void stop() {
    HIPATTN_UNROLL
    for (uint32_t& offset : offsets_) offset = kAbsent;
  }

  // Starts to read the next tile. Nobody may still be reading `tile` if the copy is direct.
  HIPATTN_DEVICE void fetch([[maybe_unused]] const Tile& tile) {
    const char* base = data_ + moved_;
    moved_ += step_bytes_;
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      if constexpr (kDirect) {
        copy_async<kChunkBytes>(address_of(tile, line), add_bytes(base, offsets_[line]),
                                offsets_[line] != kAbsent);
      } else {
        pieces_[line] = BoundedBuffer{base, kMaxAlignedSpan}.load<Piece>(offsets_[line]);
      }
    }
  }

  // After the next workgroup_sync, everybody may read the last tile fetched.
  HIPATTN_DEVICE void deliver([[maybe_unused]] const Tile& tile) const {
    if constexpr (kDirect) {
      wait_for_copies();
    } else if constexpr (kTransposes) {
      const Place own = place(thread_index());
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) column(e).store(tile.address(own.outer + e, own.depth));
    } else {
      HIPATTN_UNROLL
      for (int line = 0; line < kLines; ++line) pieces_[line].store(address_of(tile, line));
    }
  }

 private:
  using Piece = Run<kType, kLength>;

  struct Place {
    int outer, depth;
  };

  // Of a thread's first piece, in the tile.
  static HIPATTN_DEVICE Place place(int thread) {
    const auto digit = [&](unsigned radix) HIPATTN_LAMBDA {
      const auto index = static_cast<unsigned>(thread);
      thread = static_cast<int>(index / radix);
      return static_cast<int>(index % radix);
    };
    if constexpr (kTransposes) {
      // Lanes that store together fill one chunk of 8 rows. The next take the 32 rows that follow.
      const int piece = digit(8);
      const int part = digit(kChunkLength<kType> / kLines);
      const int slab = digit(kPiecesInLine / 8);
      return {(8 * slab + piece) * kLength, thread * kChunkLength<kType> + part * kLines};
    } else {
      const int along = digit(kPiecesInLine) * kLength;
      return kDepthIsMinor ? Place{thread, along} : Place{along, thread};
    }
  }

  static HIPATTN_DEVICE Element<kType>* address_of(const Tile& tile, int line) {
    const Place own = place(thread_index());
    return tile.address(own.outer, own.depth) + line * kLineStep * Tile::kLinePitch;
  }

  static HIPATTN_DEVICE uint32_t jumps_before(const StridedMatrix& matrix, int index) {
    return static_cast<uint32_t>(matrix.jumps_before(index));
  }

  // Element `e` of each line's piece.
  HIPATTN_DEVICE Run<kType, kLines> column(int e) const {
    Run<kType, kLines> run;
    HIPATTN_UNROLL
    for (int w = 0; w < kLines / 2; ++w) {
      const uint32_t first = pieces_[2 * w].word[e / 2];
      const uint32_t second = pieces_[2 * w + 1].word[e / 2];
      run.word[w] = e % 2 == 0 ? low_halves(first, second) : high_halves(first, second);
    }
    return run;
  }

  const StridedMatrix& matrix_;
  const char* data_ = matrix_.data;
  uint32_t moved_ = 0;  // bytes, since the offsets were found
  uint32_t step_bytes_;
  int first_outer_, outer_end_;
  uint32_t offsets_[kLines] = {};
  Piece pieces_[kDirect ? 1 : kLines];
};

}  // namespace hipattn::kernels

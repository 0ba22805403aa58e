// The general main loop's loader. It streams one operand's tiles, each Extent x Depth, from any strides into
// stages of LDS.
//
// A thread takes one vector along the index that is minor in memory, from each of some consecutive lines of
// the other index. So neighbouring lanes read neighbouring bytes, and a thread needs one offset.
//
// A stage is [Extent][Depth], padded. Where the depth is not minor, the thread transposes its vectors in
// registers. Only a direct copy can't: its stage is then [Depth][Extent], and the product reads across it.
//
// No load into registers stands under a branch of its own, where AMD's compiler would wait for the loads
// before it. A line that does not exist repeats another's load, and is zeroed on its way to LDS.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/hints.h"
#include "hip/conv1x1/args.h"
#include "hip/conv1x1/tiles.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

// `Side` is kLeft or kRight.
template <class Config, int Side>
class StridedLoader {
  static constexpr GemmTiles kTiles = Config::kTiles;
  static constexpr DType kType = kTiles.kind.dtype;
  static constexpr int kExtent = kTiles.extent(Side);
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kPitch = kTiles.kind.pitch(kDepth);
  static constexpr int kAcrossPitch = kTiles.kind.pitch(kExtent);
  static constexpr int kStageElements = kTiles.tile_bytes(Side) / element_bytes(kType);
  static constexpr bool kHasGaps = kTiles.kind.gap_bytes() > 0;
  static constexpr bool kDirect = kTiles.copies_directly(Side);

  // A thread's share of a tile is kLines vectors of kLength. A direct copy can also take twice as many
  // halves.
  static constexpr int kShare = kExtent * kDepth / kTiles.threads;
  static constexpr int kLength = kTiles.gathers(Side) ? 1 : kChunkLength<kType>;
  static constexpr int kLines = kShare / kLength;

  // Lanes follow a minor outer index this far. Going further would transpose them into the same banks.
  static constexpr int kSlab = kDirect || kLength == 1 ? kExtent : 4 * kLength;

  static_assert(kShare >= kChunkLength<kType> && kDepth % (kDirect ? 2 * kLines : kLines) == 0);
  static_assert(!kDirect || kDepth * kAcrossPitch <= kStageElements);

 public:
  // The tiles start at (first_outer, first_depth). What lies from `outer_end` or `depth_end` reads as 0.
  HIPATTN_DEVICE StridedLoader(const StridedMatrix& matrix, char* lds, int first_outer, int outer_end,
                               int first_depth, int depth_end)
      : matrix_(matrix),
        hot_(matrix),
        stages_(reinterpret_cast<Element<kType>*>(lds)),
        depth_end_(depth_end) {
    if (copies_halves()) {
      place<kDirect ? kLength / 2 : kLength>();
    } else {
      place<kLength>();
    }
    stage_offset_ = lies_across() ? depth_ * kAcrossPitch + outer_ : start_of(outer_) + depth_;
    outer_ += first_outer;
    depth_ += first_depth;
    outer_lines_ = depth_is_minor() || outer_ >= outer_end ? outer_end - outer_ : kShare;
    offset_ = matrix.linear_offset(outer_, depth_);
    if (matrix.jumping == Index::outer && !depth_is_minor()) offset_ += matrix.jumps_before(outer_);
  }

  // Starts to read the next tile. Nobody may still be reading `stage` if the copy is direct.
  HIPATTN_DEVICE void fetch(int stage) {
    const int depth_left = depth_end_ - depth_;
    lines_ = depth_is_minor() && depth_left > 0 ? outer_lines_ : min_of(depth_left, outer_lines_);
    if constexpr (!kDirect) {
      load_lines();
    } else if (copies_halves()) {
      copy_lines<kLength / 2>(share_of(stage));
    } else {
      copy_lines<kLength>(share_of(stage));
    }
    offset_ += kDepth * hot_.inner_stride;
    depth_ += kDepth;
  }

  // Writes the last tile fetched to its stage, if it waits in registers.
  HIPATTN_DEVICE void deliver(int stage) {
    if constexpr (!kDirect) {
      for_each_word([](uint32_t& word, int /*line*/) HIPATTN_LAMBDA { await_load(word); });
      if (kLength == 1 && HIPATTN_RARELY(lines_are_uneven())) return gather_uneven_lines(share_of(stage));
      if (HIPATTN_RARELY(any_lane(lines_ < kLines))) {
        for_each_word([&](uint32_t& word, int line) HIPATTN_LAMBDA { word = line < lines_ ? word : 0; });
      }
      if (depth_is_minor()) {
        HIPATTN_UNROLL
        for (int line = 0; line < kLines; ++line) vectors_[line].store(share_of(stage) + start_of(line));
      } else {
        store_transposed(share_of(stage));
      }
    }
  }

  // Calls `use` with the stage from the outer index `first` and from `depth`, as an operand of the product.
  template <int Depth = kDepth, class Use>
  HIPATTN_DEVICE void read(int stage, int first, int depth, const Use& use) const {
    const Element<kType>* tile = stages_ + stage * kStageElements;
    if constexpr (kDirect) {
      if (lies_across())
        return use(LdsOperand<kType, Depth, kAcrossPitch, false>{tile + depth * kAcrossPitch + first});
    }
    use(LdsOperand<kType, Depth, kPitch, true, kHasGaps>{tile + start_of(first) + depth});
  }

 private:
  using Loaded = Run<kType, kLength>;

  // A thread's lines and vectors start at multiples of their count, so its gaps lie as a first thread's do.
  static HIPATTN_DEVICE int start_of(int outer) { return row_start<kType, kPitch, kHasGaps>(outer); }

  HIPATTN_DEVICE bool depth_is_minor() const { return hot_.minor == Index::inner; }
  HIPATTN_DEVICE bool copies_halves() const { return kDirect && matrix_.vector_bytes != kChunkBytes; }
  HIPATTN_DEVICE bool lies_across() const { return kDirect && !depth_is_minor(); }
  HIPATTN_DEVICE Element<kType>* share_of(int stage) const {
    return stages_ + stage * kStageElements + stage_offset_;
  }

  // Finds the thread's first vector in the tile.
  template <int Length>
  HIPATTN_DEVICE void place() {
    constexpr unsigned kCount = kShare / Length;
    const auto thread = static_cast<unsigned>(thread_index());
    if (depth_is_minor()) {
      constexpr unsigned kAcross = kDepth / Length;
      unsigned group = thread / kAcross;
      // Lines of 64 bytes that are written together miss each other's banks when they lie four apart.
      if (kAcross == 4 && kCount == 2) group = (group & ~3U) | (group & 1U) << 1 | (group & 2U) >> 1;
      outer_ = static_cast<int>(group * kCount);
      depth_ = static_cast<int>(thread % kAcross * Length);
    } else {
      constexpr unsigned kAcross = kSlab / Length;
      const unsigned line = thread / kAcross * kCount;
      outer_ = static_cast<int>(line / kDepth * kSlab + thread % kAcross * Length);
      depth_ = static_cast<int>(line % kDepth);
    }
  }

  HIPATTN_DEVICE bool lines_are_uneven() const { return hot_.walk == Walk::uneven_lines; }

  // Of the first line, where lines lie evenly apart.
  HIPATTN_DEVICE int64_t even_offset() const {
    if (HIPATTN_RARELY(hot_.walk == Walk::uneven_tiles)) return offset_ + matrix_.jumps_before(depth_);
    return offset_;
  }

  // Of any line of the tile at `depth`, in any walk.
  HIPATTN_DEVICE int64_t offset_of(int line, int depth) const {
    const int down = depth_is_minor() ? line : 0;
    return matrix_.offset(outer_ + down, depth + line - down);
  }

  template <int Length>
  HIPATTN_DEVICE void copy_lines(Element<kType>* share) const {
    const int pitch = lies_across() ? kAcrossPitch : kPitch;
    const auto copy = [&](int line, const char* address) HIPATTN_LAMBDA {
      copy_async<Length * sizeof(*share)>(share + line * pitch, address, line < lines_);
    };
    if (HIPATTN_RARELY(lines_are_uneven())) {
      HIPATTN_NO_UNROLL
      for (int line = 0; line < kShare / Length; ++line) copy(line, matrix_.data + offset_of(line, depth_));
      return;
    }
    const char* first = matrix_.data + even_offset();
    HIPATTN_UNROLL
    for (int line = 0; line < kShare / Length; ++line)
      copy(line, first + int64_t{line} * matrix_.line_stride);
  }

  HIPATTN_DEVICE void load_lines() {
    const bool reads = lines_ > 0 && !lines_are_uneven();
    const uint32_t last = reads ? lines_ - 1 : 0;
    const int64_t offset = even_offset();
    const char* first = hot_.data + (reads ? offset : 0);
    int64_t offsets[kLines];
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      offsets[line] = static_cast<int64_t>(uint64_t{min_of<uint32_t>(line, last)} * hot_.line_stride);
    }
    if (kLength > 1 && HIPATTN_RARELY(lines_are_uneven())) {
      HIPATTN_UNROLL
      for (int line = 0; line < kLines; ++line) offsets[line] = line < lines_ ? offset_of(line, depth_) : 0;
    }
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const auto* address = reinterpret_cast<const Element<kType>*>(first + offsets[line]);
      if constexpr (kLength == 1) {
        vectors_[line].word[0] = *address;
      } else {
        vectors_[line] = Loaded::load(address);
      }
    }
  }

  // An address for each of so many lines would take too many registers, so these are not read ahead.
  HIPATTN_DEVICE void gather_uneven_lines(Element<kType>* share) const {
    constexpr int kBatch = 4;
    HIPATTN_NO_UNROLL
    for (int first = 0; first < kLines; first += kBatch) {
      Element<kType> elements[kBatch];
      HIPATTN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int64_t offset = offset_of(first + i, depth_ - kDepth);
        elements[i] =
            *reinterpret_cast<const Element<kType>*>(matrix_.data + (first + i < lines_ ? offset : 0));
      }
      HIPATTN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        share[depth_is_minor() ? start_of(first + i) : first + i] = first + i < lines_ ? elements[i] : 0;
      }
    }
  }

  template <class Visit>
  HIPATTN_DEVICE void for_each_word(const Visit& visit) {
    HIPATTN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      HIPATTN_UNROLL
      for (int w = 0; w < Loaded::kWords; ++w) visit(vectors_[line].word[w], line);
    }
  }

  HIPATTN_DEVICE void store_transposed(Element<kType>* share) const {
    using Column = Run<kType, min_of(kLines, kChunkLength<kType>)>;
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      HIPATTN_UNROLL
      for (int line = 0; line < kLines; line += Column::kLength) {
        Column column;
        HIPATTN_UNROLL
        for (int w = 0; w < Column::kWords; ++w) {
          if constexpr (kType == DType::f32 || kLines == 1) {
            column.word[w] = vectors_[line + w][e];
          } else {
            const uint32_t first = vectors_[line + 2 * w].word[e / 2];
            const uint32_t second = vectors_[line + 2 * w + 1].word[e / 2];
            column.word[w] = e % 2 == 0 ? low_halves(first, second) : high_halves(first, second);
          }
        }
        column.store(share + start_of(e) + line);
      }
    }
  }

  const StridedMatrix& matrix_;
  HotArgument<StridedMatrix> hot_;  // the same, for the fields that every step reads
  Element<kType>* stages_;
  int depth_end_;
  int outer_ = 0;  // these two place the thread's first vector of the next tile
  int depth_ = 0;
  int64_t offset_;   // of that vector
  int outer_lines_;  // how many of the thread's lines the outer index allows
  int lines_ = 0;    // how many of those last fetched exist
  int stage_offset_;
  Loaded vectors_[kDirect ? 1 : kLines];
};

}  // namespace hipattn::kernels

// A stream (stream_source.h) for a family that can't read LDS across rows. A tile waits in VGPRs, and is
// written both row-major and transposed. With one buffer, each copy is written in the half of a step that
// reads the other. With two, `land` writes both, and starts to load the tile after.
#pragma once

#include "hip/attention/backward_pipeline_tiles.h"
#include "hip/attention/stream_source.h"
#include "hip/tile/narrow_transposed_tile.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

// The `Threads` threads from a multiple of `Threads` make the calls that load, and `MostLoaders` do the work.
template <class Product, int Rows, int Columns, int Width, bool SumsOverRows, int Buffers, int Threads,
          int MostLoaders>
class TransposingStream {
  static constexpr DType kType = Product::kKind.dtype;
  using Piece = Chunk<kType>;
  using RowMajor = LdsTile<Product, Rows, Columns, Sum::over_columns>;
  using Transposed = Choose<has_narrow_copies(kFamily), NarrowTransposedTile<kType, Width>,
                            LdsTile<Product, Rows, Width, Sum::over_rows>>;
  static_assert(Rows == 32 || !has_narrow_copies(kFamily));

  // As in TileLoader, a thread takes the same chunk of a group of consecutive rows.
  static constexpr int kChunksInRow = Columns / Piece::kLength;
  static constexpr int kShare = Rows * kChunksInRow / MostLoaders;
  static constexpr int kGroup = !SumsOverRows ? 1 : clamp_to(kShare, 2, 4);
  static constexpr int kPasses = ceil_div(kShare, kGroup) + (kShare == 0 ? 1 : 0);
  static constexpr int kLoaders = Rows * kChunksInRow / kGroup / kPasses;
  static constexpr int kThreadsInRow = min_of(kLoaders * kGroup / Rows, SumsOverRows ? 4 : 16);
  static constexpr int kThreadsInStripe = Rows / kGroup * kThreadsInRow;
  static constexpr int kPassColumns = Columns / kPasses;
  // Wider heads have no VGPRs for a fifth word beside each chunk.
  static constexpr bool kPrefetchesUnaligned = Columns == 64;
  static_assert(kLoaders % kWaveSize == 0 && kLoaders % kThreadsInStripe == 0);

 public:
  HIPATTN_DEVICE TransposingStream(const StreamSource& source, char* lds)
      : tokens_(source.rows<kType>()),
        lds_(lds),
        data_(reinterpret_cast<const char*>(tokens_.source(0).row_address(0))),
        row_bytes_(static_cast<uint32_t>(source.view.position_stride) * kElementBytes),
        is_unaligned_(kPrefetchesUnaligned && !source.has_whole_chunks && source.has_contiguous_rows() &&
                      row_bytes_ >= 2 * kChunkBytes),
        // An unaligned row's last words reach towards the next row, so the last row has to be gathered.
        whole_rows_(source.has_whole_chunks ? source.tokens.length
                    : is_unaligned_         ? source.tokens.length - 1
                                            : 0),
        first_column_(source.first_column),
        end_(source.end) {}

  HIPATTN_DEVICE void start(int first) {
    const auto source = tokens_.source(first);
    const int thread = recomputed(thread_index());
    const uint32_t skew = is_unaligned_ ? reinterpret_cast<uintptr_t>(data_) % 4 : 0;
    data_ -= skew;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = own_column(pass, thread);
      HIPATTN_UNROLL
      for (int r = 0; r < kGroup; ++r) {
        offsets_[pass][r] = takes_part() && column < source.columns
                                ? (own_row(thread) + r) * row_bytes_ + column * kElementBytes + skew
                                : kAbsent;
      }
    }
    fetch<false>(first);
    next_ = first;
  }

  template <bool Interior>
  HIPATTN_DEVICE void begin_step(int next, bool /*exists*/) {
    next_ = next;
    if constexpr (Buffers == 1) {
      if (takes_part()) write_transposed(0);
      fetch<Interior>(next);
    }
  }

  template <bool Interior>
  HIPATTN_DEVICE void land() {
    write<Interior>(kLastOffset - offset_, next_);
  }
  HIPATTN_DEVICE void end_step(int buffer) { offset_ = buffer * kLastOffset; }

  template <int Depth>
  HIPATTN_DEVICE auto rows() const {
    return row_major(offset_).template rows_from<Depth>();
  }
  HIPATTN_DEVICE auto columns() const { return transposed(offset_).columns_from(); }
  HIPATTN_DEVICE LdsBytes columns_bytes() const {
    return {lds_ + offset_ + RowMajor::kBytes, Transposed::kBytes};
  }

 private:
  static constexpr uint32_t kElementBytes = element_bytes(kType);
  static constexpr int kLastOffset =
      (Buffers - 1) * (RowMajor::kBytes + (SumsOverRows ? Transposed::kBytes : 0));

  HIPATTN_DEVICE RowMajor row_major(int offset) const { return RowMajor(lds_ + (Buffers == 1 ? 0 : offset)); }
  HIPATTN_DEVICE Transposed transposed(int offset) const {
    return Transposed(lds_ + (Buffers == 1 ? 0 : offset) + RowMajor::kBytes);
  }

  // A small tile leaves some wavefronts out. Their loads read nothing.
  static HIPATTN_DEVICE bool takes_part() {
    return kLoaders == Threads ||
           !HIPATTN_RARELY(static_cast<unsigned>(thread_index()) % Threads >= kLoaders);
  }
  // Outside the main loop, `thread` is `recomputed`, so that the results hold no VGPRs through it.
  static HIPATTN_DEVICE int own_row(unsigned thread = thread_index()) {
    return static_cast<int>(thread % kThreadsInStripe / kThreadsInRow) * kGroup;
  }
  static HIPATTN_DEVICE int own_column(int pass, unsigned thread = thread_index()) {
    const unsigned chunk = thread % kLoaders / kThreadsInStripe * kThreadsInRow + thread % kThreadsInRow;
    return static_cast<int>(chunk) * Piece::kLength + pass * kPassColumns;
  }

  // Tiles go in order, so a row that is past the end stays so.
  template <bool Interior>
  HIPATTN_DEVICE void fetch(int first) {
    if (Interior && end_ != kEndless) first = min_of(first, end_ - Rows);
    const char* start = data_ + uint64_t{row_bytes_} * static_cast<unsigned>(first);
    if (!Interior && HIPATTN_RARELY(first > whole_rows_ - Rows)) {
      const int rows = whole_rows_ - first - own_row(recomputed(thread_index()));
      HIPATTN_UNROLL
      for (int index = 0; index < kPasses * kGroup; ++index) {
        if (index % kGroup >= rows) offsets_[index / kGroup][index % kGroup] = kAbsent;
      }
    }
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      HIPATTN_UNROLL
      for (int r = 0; r < kGroup; ++r) {
        constexpr bool kMayBeUnaligned = !Interior && kPrefetchesUnaligned;
        const uint32_t offset = kMayBeUnaligned ? offsets_[pass][r] & ~3U : offsets_[pass][r];
        chunks_[pass][r] = load_or_zeros<WordsInFlight>(start, 0, offset);
        if constexpr (kMayBeUnaligned)
          fifth_words_[pass][r] = load_or_zeros<Piece>(start, 4, is_unaligned_ ? offset : kAbsent).word[3];
      }
    }
  }

  template <bool Interior>
  HIPATTN_DEVICE void write(int offset, int first) {
    if (takes_part()) {
      if (!Interior && is_unaligned_ && first <= whole_rows_ - Rows) {
        shift_into_place();
      } else if (!Interior && HIPATTN_RARELY(whole_rows_ == 0 || is_unaligned_)) {
        gather(tokens_.source(first));
      }
      HIPATTN_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) store(row_major(offset), own_column(pass), pass);
      if constexpr (Buffers == 2) write_transposed(offset);
    }
    if constexpr (Buffers == 2) fetch<Interior>(first + Rows);
  }

  HIPATTN_DEVICE void write_transposed([[maybe_unused]] int offset) const {
    if constexpr (SumsOverRows) {
      HIPATTN_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = own_column(pass) - first_column_;
        if (Width == Columns || Range{0, Width}.contains(column)) store(transposed(offset), column, pass);
      }
    }
  }

  template <class Tile>
  HIPATTN_DEVICE void store(const Tile& tile, int column, int pass) const {
    Piece group[kGroup];
    HIPATTN_UNROLL
    for (int r = 0; r < kGroup; ++r) group[r] = bit_cast<Piece>(chunks_[pass][r]);
    tile.store(own_row(), column, group);
  }

  HIPATTN_DEVICE void shift_into_place() {
    HIPATTN_UNROLL
    for (int index = 0; index < kPasses * kGroup; ++index) {
      const int pass = index / kGroup;
      const int r = index % kGroup;
      const int length = tokens_.source(0).columns - own_column(pass);
      auto chunk = bit_cast<Piece>(chunks_[pass][r]);
      HIPATTN_UNROLL
      for (int w = 0; w < Piece::kWords; ++w) {
        const uint32_t kept = length > 2 * w + 1 ? ~0U : length > 2 * w ? 0xffffU : 0;
        const uint32_t after = w + 1 < Piece::kWords ? chunk.word[w + 1] : fifth_words_[pass][r];
        chunk.word[w] = shifted_word(chunk.word[w], after, offsets_[pass][r]) & kept;
      }
      chunks_[pass][r] = bit_cast<WordsInFlight>(chunk);
    }
  }

  // VGPRs can't be indexed, so each chunk enters at the end and moves down to its place.
  template <class Source>
  HIPATTN_DEVICE void gather(const Source& source) {
    constexpr int kLast = kPasses * kGroup - 1;
    const auto chunk = [&](int index) HIPATTN_LAMBDA -> WordsInFlight& {
      return chunks_[index / kGroup][index % kGroup];
    };
    const int thread = recomputed(thread_index());
    const int row = own_row(thread);
    const int column = own_column(0, thread);
    HIPATTN_NO_UNROLL
    for (int index = 0; index <= kLast; ++index) {
      HIPATTN_UNROLL
      for (int to = 0; to < kLast; ++to) chunk(to) = chunk(to + 1);
      chunk(kLast) = bit_cast<WordsInFlight>(
          source.gather(row + index % kGroup, column + index / kGroup * kPassColumns));
    }
  }

  TokenRows<kType> tokens_;
  char* lds_;
  const char* data_;
  uint32_t row_bytes_;
  bool is_unaligned_;
  int whole_rows_;  // the first rows, which load in chunks
  int first_column_, end_;
  int next_ = 0;  // the first row of the next step's tile
  int offset_ = kLastOffset;
  uint32_t offsets_[kPasses][kGroup] = {};
  WordsInFlight chunks_[kPasses][kGroup] = {};
  uint32_t fifth_words_[kPasses][kGroup] = {};
};

}  // namespace hipattn::kernels

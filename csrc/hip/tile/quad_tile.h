// A tile of a 16-bit matrix in LDS, for products that sum over its rows on CDNA before gfx950:
//
//   [quad of rows][column][4 rows]
//
// A chunk is then the right operands of two instructions, for an even column and the next. Neighbouring lanes
// read and write neighbouring chunks, so it needs neither padding nor a swizzle.
#pragma once

#include "hip/arch/bounded_buffer.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type, int Rows, int Columns>
class QuadTile {
 public:
  static constexpr DType kType = Type;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kBytes = Rows * Columns * element_bytes(Type);
  static_assert(element_bytes(Type) == 2 && Rows % 32 == 0 && Columns % 32 == 0);

  HIPATTN_DEVICE explicit QuadTile(char* lds) : data_(reinterpret_cast<Element<Type>*>(lds)) {}

  HIPATTN_DEVICE Element<Type>* data() const { return data_; }
  static HIPATTN_DEVICE int row_of(unsigned element) {
    return static_cast<int>(element / (4 * Columns) * 4 + element % 4);
  }

  // Goes with one half of a left fragment of the 32 rows from `first_row`. The chunk's first half gives the
  // even ones of a lane's 8 columns of the span from `first_column`, and its second half the odd ones.
  HIPATTN_DEVICE Chunk<Type> read_32_columns(int first_row, int half, int first_column) const {
    const int lane = lane_index();
    const Element<Type>* address = data_ + (lane / 16 * 8 * Columns + lane % 16 * 8) +
                                   ((first_row + 4 * half) * Columns + 4 * first_column);
    note_operand_read(address);
    return Chunk<Type>::load(address);
  }

 private:
  Element<Type>* data_;
};

// Works as SwizzledLoader does. A lane's part is one word of each row of a quad, which it transposes.
template <class Tile, int Waves>
class QuadLoader {
  static constexpr DType kType = Tile::kType;
  static constexpr int kThreads = Waves * kWaveSize;
  static constexpr unsigned kWordsInRow = Tile::kColumns / 2;
  static_assert(Tile::kBytes % (kThreads * kChunkBytes) == 0);

 public:
  static constexpr int kParts = Tile::kBytes / kChunkBytes / kThreads;

  HIPATTN_DEVICE QuadLoader(uint32_t row_stride, int columns) {
    HIPATTN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Place own = place(part, thread_index());
      HIPATTN_UNROLL
      for (int r = 0; r < 4; ++r) {
        offsets_[part][r] =
            own.column < columns ? ((own.row + r) * row_stride + own.column) * element_bytes(kType) : kAbsent;
      }
    }
  }

  HIPATTN_DEVICE void fetch(int part, const BoundedBuffer& rows, const Tile& /*tile*/) {
    HIPATTN_UNROLL
    for (int r = 0; r < 4; ++r) words_[part][r] = rows.load<uint32_t>(offsets_[part][r]);
  }

  HIPATTN_DEVICE void store(int part, const Tile& tile) const {
    const uint32_t* rows = words_[part];
    const Chunk<kType> chunk{{low_halves(rows[0], rows[1]), low_halves(rows[2], rows[3]),
                              high_halves(rows[0], rows[1]), high_halves(rows[2], rows[3])}};
    chunk.store(address(part, thread_index(), tile));
  }

  template <class Source>
  HIPATTN_DEVICE void gather(const Source& source, const Tile& tile) const {
    const int thread = recomputed(thread_index());
    HIPATTN_NO_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Place own = place(part, thread);
      if (source.rows <= 0 || own.column >= source.columns) continue;
      // As in TileSource::gather, what lies outside repeats a load from inside.
      const bool has_second = own.column + 1 < source.columns;
      Chunk<kType> chunk{};
      HIPATTN_UNROLL
      for (int r = 0; r < 4; ++r) {
        const auto* first =
            source.row_address(min_of(own.row + r, source.rows - 1)) + own.column * source.column_stride;
        const Element<kType> pair[2] = {first[0], first[has_second ? source.column_stride : 0]};
        chunk.insert(r, own.row + r < source.rows ? pair[0] : 0);
        chunk.insert(4 + r, own.row + r < source.rows && has_second ? pair[1] : 0);
      }
      chunk.store(address(part, thread, tile));
    }
  }

 private:
  struct Place {
    int row, column;
  };

  static HIPATTN_DEVICE Place place(int part, int thread) {
    const auto index = static_cast<unsigned>(part * kThreads + thread);
    return {static_cast<int>(index / kWordsInRow) * 4, static_cast<int>(index % kWordsInRow) * 2};
  }
  static HIPATTN_DEVICE Element<kType>* address(int part, int thread, const Tile& tile) {
    return tile.data() + thread * kChunkLength<kType> + part * kThreads * kChunkLength<kType>;
  }

  uint32_t offsets_[kParts][4];
  uint32_t words_[kParts][4] = {};
};

}  // namespace hipattn::kernels

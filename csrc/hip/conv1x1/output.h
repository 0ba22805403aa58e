// Writes one wave's sums. They are rounded into the wave's own part of LDS, [rows of a pass][columns], and
// read back along the rows, so that stores are coalesced whatever the output's alignment.
#pragma once

#include "hip/conv1x1/args.h"
#include "hip/conv1x1/tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Tiling>
class GemmOutput {
  static constexpr GemmTiles kTiles = Tiling::kTiles;
  static constexpr DType kType = kTiles.kind.dtype;
  static constexpr int kColumns = kTiles.wave_columns;
  static constexpr int kPasses = kTiles.output_passes;
  static constexpr int kPassRows = kTiles.wave_rows() / kPasses;
  static constexpr int kPitch = kTiles.output_pitch();
  static constexpr int kWide = kChunkLength<kType>;
  using Word = Run<kType, kWide / 4>;

 public:
  // The wave's first element is at (row, column) of the output.
  HIPATTN_DEVICE GemmOutput(const GemmArgs& args, int row, int column)
      : args_(args), row_(row), column_(column) {}

  // Stores `finish(sum, row, column)`, counted from the wave's corner. No wave may be using `lds` for
  // anything else.
  template <class Sums, class Finish>
  HIPATTN_DEVICE void store(const Sums& sums, char* lds, int wave, const Finish& finish) const {
    constexpr int kPassSlots = Sums::kRowSlots / kPasses;
    static_assert(kPassSlots * kPasses == Sums::kRowSlots);
    auto* staged = reinterpret_cast<Element<kType>*>(lds) + wave * kPassRows * kPitch;
    HIPATTN_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      sums.template emit<DType::f32>([&](int slot, int column, const auto& run) HIPATTN_LAMBDA {
        if (slot / kPassSlots != pass) return;
        constexpr int kLength = sizeof(run) / sizeof(float);
        float values[kLength];
        HIPATTN_UNROLL
        for (int e = 0; e < kLength; ++e) {
          values[e] = finish(bit_cast<float>(run.word[e]), Sums::row(slot), column + e);
        }
        round_run<kType, kLength>(values).store(staged + Sums::row(slot % kPassSlots) * kPitch + column);
      });
      wave_sync();
      const int row = row_ + pass * kPassRows;
      if (args_.out.piece_bytes == kChunkBytes) {
        copy_out<kWide>(staged, row);
      } else if (args_.out.piece_bytes == kChunkBytes / 2) {
        copy_out<kWide / 2>(staged, row);
      } else {
        copy_out<1>(staged, row);
      }
      wave_sync();
    }
  }

  // `partials` is the split's first row. Its pitch leaves room for a last run that passes the columns.
  template <class Sums>
  HIPATTN_DEVICE void store_partials(const Sums& sums, float* partials) const {
    sums.template emit<DType::f32>([&](int slot, int column, const auto& run) HIPATTN_LAMBDA {
      const int row = row_ + Sums::row(slot);
      if (row >= args_.rows || column_ + column >= args_.columns) return;
      run.store(reinterpret_cast<uint32_t*>(partials) + int64_t{row} * args_.partial_pitch + column_ +
                column);
    });
  }

 private:
  template <int Length>
  HIPATTN_DEVICE void copy_out(const Element<kType>* staged, int first_row) const {
    constexpr int kAcross = min_of(kColumns / Length, kWaveSize);
    constexpr int kDown = kWaveSize / kAcross;
    const StridedMatrix& out = args_.out;
    const int lane_row = lane_index() / kAcross;
    const int rows = min_of(kPassRows, args_.rows - first_row);
    const int columns = min_of(kColumns, args_.columns - column_);
    HIPATTN_NO_UNROLL
    for (int c = lane_index() % kAcross * Length; c < columns; c += kAcross * Length) {
      char* line = out.data + out.linear_offset(first_row + lane_row, column_ + c);
      if (out.jumping == Index::inner) line += out.jumps_before(column_ + c);
      const auto copy_row = [&](int r, int64_t jumps) HIPATTN_LAMBDA {
        const Element<kType>* from = staged + r * kPitch + c;
        auto* to = reinterpret_cast<Element<kType>*>(line + jumps);
        if constexpr (Length == 1) {
          // By whole words, which keeps gfx11's loads from sharing registers.
          const int in_word = c & (Word::kLength - 1);
          *to = static_cast<Element<kType>>(Word::load(from - in_word).word[0] >> in_word * Word::kBits);
        } else {
          Run<kType, Length>::load(from).store(to);
        }
        line += kDown * out.outer_stride;
      };
      if (rows == kPassRows && kPassRows % kDown == 0 && out.jumping != Index::outer) {
        HIPATTN_UNROLL
        for (int r = 0; r < kPassRows; r += kDown) copy_row(lane_row + r, 0);
      } else {
        HIPATTN_NO_UNROLL
        for (int r = lane_row; r < rows; r += kDown) {
          copy_row(r, out.jumping == Index::outer ? out.jumps_before(first_row + r) : 0);
        }
      }
    }
  }

  const GemmArgs& args_;
  int row_;
  int column_;
};

}  // namespace hipattn::kernels

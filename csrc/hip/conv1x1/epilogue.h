// The epilogue of both main loops. Each wavefront adds the bias to its accumulator, rounds it into its own
// part of LDS, and reads it back along the rows, so that stores are coalesced whatever the output's
// alignment.
//
//   LDS   for each wavefront: the fp32 bias of its rows and columns, and then [rows of a pass][columns],
//   padded
#pragma once

#include "hip/arch/hints.h"
#include "hip/arch/lds_sync.h"
#include "hip/conv1x1/gemm_workgroup.h"

namespace hipattn::kernels {

template <class Config>
class GemmEpilogue {
  using Sums = typename Config::Sums;
  static constexpr DType kType = Config::kType;
  static constexpr int kRows = Config::kWaveRows;
  static constexpr int kColumns = Config::kWaveColumns;
  static constexpr int kPasses = Config::kTiles.epilogue_passes;
  static constexpr int kPassRows = kRows / kPasses;
  static constexpr int kPassSlots = Sums::kRowSlots / kPasses;
  static constexpr int kPitch = Config::kTiles.epilogue_pitch();
  static constexpr int kChunk = kChunkLength<kType>;
  static constexpr int kBiasesInLane = ceil_div(max_of(kRows, kColumns), kWaveSize);
  static constexpr bool kTakesImages = Config::kTiles.variant == kSmallImages;
  static_assert(kPassSlots * kPasses == Sums::kRowSlots &&
                4 * (kRows + kColumns) <= kPassRows * kPitch * element_bytes(kType));

 public:
  // Starts to load the bias. All tiles of a persistent workgroup have the same filters.
  HIPATTN_DEVICE explicit GemmEpilogue(const GemmWorkgroup<Config>& workgroup)
      : workgroup_(workgroup), args_(workgroup.args) {
    const int filters = args_.bias_index == Index::neither ? 0 : biases_rows() ? args_.rows : args_.columns;
    HIPATTN_UNROLL
    for (int i = 0; i < kBiasesInLane; ++i) {
      const int filter = (biases_rows() ? first_row() : first_column()) + i * kWaveSize + lane_index();
      bias_[i] =
          filter < filters ? static_cast<const Element<kType>*>(args_.bias)[filter * args_.bias_stride] : 0;
    }
  }

  // The whole workgroup calls this. It passes a barrier, and may then overwrite `lds`.
  HIPATTN_DEVICE void store(Sums& sums, float row_sum, char* lds) const {
    if (Config::kTiles.takes_partials() && args_.partials != nullptr) return store_partials(sums, row_sum);
    lds_sync();
    if (!workgroup_.wave_has_output()) return;
    // Addresses that were computed before the main loop would hold registers through it.
    auto* staged = reinterpret_cast<Element<kType>*>(lds) + recomputed(wave_index() * kPassRows * kPitch);
    add_bias(sums, reinterpret_cast<float*>(staged));
    HIPATTN_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      wave_sync();
      stage(sums, pass, staged);
      wave_sync();
      const int row = first_row() + pass * kPassRows;
      if constexpr (kTakesImages) {
        copy_out_image(staged, row);
      } else if (args_.out.vector_bytes == kChunkBytes) {
        copy_out<kChunk>(staged, row);
      } else if (args_.out.vector_bytes == kChunkBytes / 2) {
        copy_out<kChunk / 2>(staged, row);
      } else {
        copy_out<1>(staged, row);
      }
    }
  }

 private:
  HIPATTN_DEVICE int first_row() const { return workgroup_.tile.row + workgroup_.wave_row; }
  HIPATTN_DEVICE int first_column() const { return workgroup_.tile.column + workgroup_.wave_column; }
  HIPATTN_DEVICE bool biases_rows() const { return args_.bias_index == Index::outer; }
  HIPATTN_DEVICE int image_pixels() const {
    return static_cast<int>(args_.out.outer_stride) / element_bytes(kType);
  }

  // The index without a bias gets ones, so that one exact multiply-add serves either orientation.
  HIPATTN_DEVICE void add_bias(Sums& sums, float* of_rows) const {
    float* of_columns = of_rows + kRows;
    HIPATTN_UNROLL
    for (int i = 0; i < kBiasesInLane; ++i) {
      const int index = i * kWaveSize + recomputed(lane_index());
      if (index < kRows) of_rows[index] = biases_rows() ? to_float<kType>(bias_[i]) : 1;
      if (index < kColumns) of_columns[index] = biases_rows() ? 1 : to_float<kType>(bias_[i]);
    }
    wave_sync();
    sums.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA {
      sum = unpaired(fused_multiply_add(of_rows[Sums::row(r)], of_columns[Sums::column(c)], sum));
    });
  }

  HIPATTN_DEVICE void stage(const Sums& sums, int pass, Element<kType>* staged) const {
    sums.template emit<DType::f32>([&](int slot, int column, const auto& run) HIPATTN_LAMBDA {
      if (slot / kPassSlots != pass) return;
      constexpr int kLength = sizeof(run) / sizeof(float);
      float values[kLength];
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) values[e] = bit_cast<float>(run.word[e]);
      const auto rounded = round_run<kType, kLength>(values);
      const int row = Sums::row(slot % kPassSlots);
      if constexpr (kTakesImages) {
        // The rows lie end to end, as in memory. Columns past the image go to a spare place behind them.
        const int pixels = image_pixels();
        HIPATTN_UNROLL
        for (int e = 0; e < kLength; ++e) {
          const int pixel = pixel_in_image(column) + pixel_in_image(e);
          staged[pixel < pixels ? recomputed(row) * pixels + pixel : kPassRows * kColumns] = rounded[e];
        }
      } else {
        rounded.store(staged + row * kPitch + column);
      }
    });
  }

  // Any 8 filters of a dense image make whole chunks.
  HIPATTN_DEVICE void copy_out_image(const Element<kType>* staged, int row) const {
    static_assert(kColumns == kImageColumns);
    auto* image = reinterpret_cast<Element<kType>*>(args_.out.data + args_.out.offset(row, first_column()));
    const int elements = min_of(kPassRows, args_.rows - row) * image_pixels();
    HIPATTN_UNROLL
    for (int first = 0; first < kPassRows * kColumns; first += kWaveSize * kChunk) {
      const int index = first + lane_index() * kChunk;
      const auto chunk = Chunk<kType>::load(staged + index);
      if (index < elements) chunk.store(image + index);
    }
  }

  template <int Length>
  HIPATTN_DEVICE void copy_out(const Element<kType>* staged, int row) const {
    constexpr int kAcross = min_of(kColumns / Length, kWaveSize);
    constexpr int kDown = kWaveSize / kAcross;
    // Reads from LDS that are in flight together.
    constexpr int kBatch = clamp_to(kPassRows / kDown, 1, 8);
    const StridedMatrix& out = reread(args_.out);
    const int lane = recomputed(lane_index());
    const int rows = min_of(kPassRows, args_.rows - row);
    const int columns = min_of(kColumns, args_.columns - first_column());
    HIPATTN_NO_UNROLL
    for (int c = lane % kAcross * Length; c < columns; c += kAcross * Length) {
      int r = lane / kAcross;
      char* line = out.data + out.linear_offset(row + r, first_column() + c);
      if (out.jumping == Index::inner) line += out.jumps_before(first_column() + c);
      const auto write = [&](const Run<kType, Length>& run, int64_t jumps) HIPATTN_LAMBDA {
        run.store(reinterpret_cast<Element<kType>*>(line + jumps));
        line += kDown * out.outer_stride;
      };
      HIPATTN_NO_UNROLL
      for (; r + (kBatch - 1) * kDown < rows && out.jumping != Index::outer; r += kBatch * kDown) {
        Run<kType, Length> runs[kBatch];
        HIPATTN_UNROLL
        for (int i = 0; i < kBatch; ++i) runs[i] = read<Length>(staged + (r + i * kDown) * kPitch, c);
        HIPATTN_UNROLL
        for (const auto& run : runs) write(run, 0);
      }
      HIPATTN_NO_UNROLL
      for (; r < rows; r += kDown) {
        write(read<Length>(staged + r * kPitch, c),
              out.jumping == Index::outer ? out.jumps_before(row + r) : 0);
      }
    }
  }

  template <int Length>
  static HIPATTN_DEVICE Run<kType, Length> read(const Element<kType>* row, int column) {
    if constexpr (Length == 1) {
      // Reading whole words keeps gfx11's loads from sharing registers.
      using Word = Run<kType, kChunk / 4>;
      const int in_word = column & (Word::kLength - 1);
      return {{Word::load(row + column - in_word).word[0] >> in_word * Word::kBits}};
    } else {
      return Run<kType, Length>::load(row + column);
    }
  }

  // The pitch leaves room for a last run that passes the columns.
  HIPATTN_DEVICE void store_partials(const Sums& sums, float row_sum) const {
    const int64_t pitch = args_.partial_pitch;
    const int corner_row = recomputed(first_row()), corner_column = recomputed(first_column());
    float* partials = args_.partials + workgroup_.split * pitch * args_.rows;
    sums.template emit<DType::f32>([&](int slot, int column, const auto& run) HIPATTN_LAMBDA {
      const int row = corner_row + Sums::row(slot);
      if (row >= args_.rows || corner_column + column >= args_.columns) return;
      run.store(reinterpret_cast<uint32_t*>(partials) + row * pitch + corner_column + column);
    });
    const int row = workgroup_.tile.row + recomputed(thread_index());
    if (workgroup_.sums_row() && row < args_.rows) partials[row * pitch + args_.row_sum_column] = row_sum;
  }

  const GemmWorkgroup<Config>& workgroup_;
  const GemmArgs& args_;
  Element<kType> bias_[kBiasesInLane];
};

}  // namespace hipattn::kernels

// What the MFMA and WMMA atoms share. Both compute the transposed product, so that a lane owns one of 16
// rows:
//
//   lane l    row l % 16, and the 8 columns from 8 * (l / 16) of each span (4 for fp32)
//
// The right operand is the instruction's A. Its rows are permuted as they are read from LDS, which is what
// makes a lane's columns consecutive. An accumulator's span then packs straight into a left fragment.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type>
struct AmdAtom {
  static constexpr int kSlotsPerSpan = Type == DType::f32 ? 4 : 8;
  static constexpr int kSpan = kWaveSize / 16 * kSlotsPerSpan;
  static constexpr int kGatheredLength = kSlotsPerSpan;
  static constexpr int kFirstRowPeer = 16;
  static constexpr int kLanesPerRow = kWaveSize / 16;
  // Right fragments that are on their way from LDS while one is multiplied.
  static constexpr int kReadsAhead = kFamily == Family::rdna4 ? 3 : kFamily == Family::rdna3 ? 2 : 1;

  // LDS reads and matrix instructions stay on their side of this. Other arithmetic may cross, to run beside
  // them.
  static HIPATTN_DEVICE void keep_order() {
    constexpr int kVectorScalarAndTranscendental = 0x2 | 0x4 | 0x400;
    __builtin_amdgcn_sched_barrier(kVectorScalarAndTranscendental);
  }

  static HIPATTN_DEVICE int row(int slot, int lane = lane_index()) { return lane % 16 + 16 * slot; }
  static HIPATTN_DEVICE int column(int slot, int lane = lane_index()) {
    return lane / 16 * kSlotsPerSpan + slot / kSlotsPerSpan * kSpan + slot % kSlotsPerSpan;
  }

  // Ends a product. The compiler would move WMMAs past a branch to the first use of their sums, and keep all
  // their operands until then.
  template <class Tile>
  static HIPATTN_DEVICE void complete([[maybe_unused]] const Tile& tile) {
#if defined(HIPATTN_WMMA) && defined(__HIPCC__)
    HIPATTN_UNROLL
    for (int r = 0; r < Tile::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Tile::kColumnSlots; c += kSlotsPerSpan) asm volatile("" ::"v"(tile.at[r][c]));
    }
#endif
  }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    constexpr int kLength = min_of(kChunkLength<Out>, kSlotsPerSpan);
    HIPATTN_UNROLL
    for (int r = 0; r < Tile::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Tile::kColumnSlots; c += kLength) {
        visit(r, column(c), round_run<Out, kLength>(&tile.at[r][c]));
      }
    }
  }

 protected:
  static HIPATTN_DEVICE Chunk<Type> pack_span(const float* values) {
    Chunk<Type> chunk;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w) chunk.word[w] = pack_operand<Type>(values[2 * w], values[2 * w + 1]);
    return chunk;
  }
};

}  // namespace hipattn::kernels

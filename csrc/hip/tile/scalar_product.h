// The tile product made of FMAs. See product.h. Both operands stay in LDS, and each chunk that a lane reads
// serves a whole row or column of its register tile:
//
//   lane l    every (wave size / 8)th row from l / 8, and every 8th column from l % 8
#pragma once

#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <DType Type>
struct ScalarProduct {
  static constexpr ProductKind kKind{kFamily, KernelPath::scalar, Type};
  static constexpr int kFirstRowPeer = 1;
  static constexpr int kLanesPerRow = 8;

  static HIPATTN_DEVICE int row(int slot) { return lane_index() / 8 + slot * (kWaveSize / 8); }
  static HIPATTN_DEVICE int column(int slot) { return lane_index() % 8 + slot * 8; }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    HIPATTN_UNROLL
    for (int r = 0; r < Tile::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Tile::kColumnSlots; ++c) visit(r, column(c), round_run<Out, 1>(&tile.at[r][c]));
    }
  }

  template <int Rows, class Operand>
  static HIPATTN_DEVICE Operand hold(const Operand& operand) {
    return operand;
  }

  template <class Tile>
  static HIPATTN_DEVICE auto as_operand(const Tile& tile, char* scratch) {
    constexpr int kPitch = kKind.pitch(Tile::kColumns);
    auto* rows = reinterpret_cast<Element<Type>*>(scratch) + wave_index() * Tile::kRows * kPitch;
    wave_sync();  // the wave has read the last operand that lay here
    emit<Type>(tile,
               [&](int r, int c, const auto& run) HIPATTN_LAMBDA { run.store(rows + row(r) * kPitch + c); });
    wave_sync();
    return LdsOperand<Type, Tile::kColumns, kPitch>{rows};
  }

  template <class Tile, class Left, class Right>
  static HIPATTN_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
    static_assert(Left::kDepth == Right::kDepth && Left::kDepth % kLength == 0);
    HIPATTN_NO_UNROLL
    for (int depth = 0; depth < Left::kDepth; depth += kLength) {
      Floats lefts[Tile::kRowSlots];
      HIPATTN_UNROLL
      for (int r = 0; r < Tile::kRowSlots; ++r) lefts[r] = widen(left.read(row(r), depth));
      HIPATTN_UNROLL
      for (int c = 0; c < Tile::kColumnSlots; ++c) {
        const Floats rights = widen(right.read(column(c), depth));
        HIPATTN_UNROLL
        for (int r = 0; r < Tile::kRowSlots; ++r)
          tile.at[r][c] = add_products(tile.at[r][c], lefts[r], rights);
      }
    }
  }

 private:
  static constexpr int kLength = kChunkLength<Type>;
  struct Floats {
    float at[kLength];
  };

  static HIPATTN_DEVICE Floats widen(const Chunk<Type>& chunk) {
    Floats floats;
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) floats.at[e] = to_float<Type>(chunk[e]);
    return floats;
  }

  // fp32 sums each chunk apart, which halves the rounding error of a long sum.
  static HIPATTN_DEVICE float add_products(float sum, const Floats& a, const Floats& b) {
    constexpr bool kApart = Type == DType::f32;
    float part = kApart ? a.at[0] * b.at[0] : fused_multiply_add(a.at[0], b.at[0], sum);
    HIPATTN_UNROLL
    for (int e = 1; e < kLength; ++e) part = fused_multiply_add(a.at[e], b.at[e], part);
    return kApart ? sum + part : part;
  }
};

}  // namespace hipattn::kernels

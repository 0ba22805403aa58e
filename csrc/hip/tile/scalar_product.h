// The tile product made of FMAs, or of packed fp16 dot products. See product.h. Both operands stay in LDS,
// and each chunk that a lane reads serves a whole row or column of its register tile:
//
//   lane l    every (wavefront size / 8)th row from l / 8, and every 8th column from l % 8
#pragma once

#include "hip/arch/hints.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <DType Type>
struct ScalarProduct {
  static constexpr ProductKind kKind{kFamily, KernelPath::scalar, Type};
  static constexpr int kFirstRowPeer = 1;
  static constexpr int kLanesPerRow = 8;

  static HIPATTN_DEVICE int row(int slot, int lane = lane_index()) {
    return lane / 8 + slot * (kWaveSize / 8);
  }
  static HIPATTN_DEVICE int column(int slot, int lane = lane_index()) { return lane % 8 + slot * 8; }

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
    wave_sync();  // the wavefront has read the last operand that lay here
    emit<Type>(tile,
               [&](int r, int c, const auto& run) HIPATTN_LAMBDA { run.store(rows + row(r) * kPitch + c); });
    wave_sync();
    return LdsOperand<Type, Tile::kColumns, kPitch>{rows};
  }

  template <class Tile, class Left, class Right>
  static HIPATTN_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
    static_assert(Left::kDepth == Right::kDepth && Left::kDepth % kLength == 0);
    if constexpr (Type != DType::f32 || Left::kDepth % kBlockDepth != 0) {
      add_depths(tile.at, left, right, 0, 0, Left::kDepth);
    } else {
      constexpr int kSlots = min_of(Tile::kColumnSlots, kMostInBlock / Tile::kRowSlots);
      static_assert(Tile::kColumnSlots % kSlots == 0);
      HIPATTN_UNROLL
      for (int first = 0; first < Tile::kColumnSlots; first += kSlots) {
        HIPATTN_NO_UNROLL
        for (int depth = 0; depth < Left::kDepth; depth += kBlockDepth) {
          float block[Tile::kRowSlots][kSlots] = {};
          add_depths(block, left, right, first, depth, kBlockDepth);
          HIPATTN_UNROLL
          for (int r = 0; r < Tile::kRowSlots; ++r) {
            HIPATTN_UNROLL
            for (int c = 0; c < kSlots; ++c) tile.at[r][first + c] += block[r][c];
          }
        }
      }
    }
  }

 private:
  static constexpr int kLength = kChunkLength<Type>;
  // fp32 sums each chunk apart, and each block of this depth, because the rounding error of one chain grows
  // with its length. A product's bits are then the same in slices of any multiple of this depth.
  static constexpr int kBlockDepth = 32;
  static constexpr int kMostInBlock = 32;  // a lane's sums
  static constexpr int kReadsAtOnce = 4;
  static constexpr bool kInPairs = Type == DType::f16 && kHasHalfDot;

  struct Floats {
    float at[kLength];
  };

  template <int Rows, int Columns, class Left, class Right>
  static HIPATTN_DEVICE void add_depths(float (&sums)[Rows][Columns], const Left& left, const Right& right,
                                        int first_slot, int first_depth, int count) {
    HIPATTN_NO_UNROLL
    for (int depth = first_depth; depth < first_depth + count; depth += kLength) {
      Choose<kInPairs, Chunk<Type>, Floats> lefts[Rows];
      HIPATTN_UNROLL
      for (int r = 0; r < Rows; ++r) lefts[r] = unpack(left.read(row(r), depth));
      HIPATTN_UNROLL
      for (int c = 0; c < Columns; ++c) {
        const auto rights = unpack(right.read(column(first_slot + c), depth));
        HIPATTN_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] = add_products(sums[r][c], lefts[r], rights);
        if (Columns > kReadsAtOnce && c % kReadsAtOnce == kReadsAtOnce - 1) end_batch_of_loads();
      }
    }
  }

  static HIPATTN_DEVICE auto unpack(const Chunk<Type>& chunk) {
    if constexpr (kInPairs) {
      return chunk;
    } else {
      Floats floats;
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) floats.at[e] = to_float<Type>(chunk[e]);
      return floats;
    }
  }

  static HIPATTN_DEVICE float add_products(float sum, const Chunk<Type>& a, const Chunk<Type>& b) {
    HIPATTN_UNROLL
    for (int w = 0; w < Chunk<Type>::kWords; ++w) sum = add_half_dot(sum, a.word[w], b.word[w]);
    return sum;
  }

  static HIPATTN_DEVICE float add_products(float sum, const Floats& a, const Floats& b) {
    constexpr bool kApart = Type == DType::f32;
    float part = kApart ? a.at[0] * b.at[0] : fused_multiply_add(a.at[0], b.at[0], sum);
    HIPATTN_UNROLL
    for (int e = 1; e < kLength; ++e) part = fused_multiply_add(a.at[e], b.at[e], part);
    return kApart ? sum + part : part;
  }
};

}  // namespace hipattn::kernels

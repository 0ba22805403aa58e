// NVIDIA's atom: 16 rows x 16 columns x 16 deep, as two mma.sync instructions.
//
//   lane l    rows l / 4 and l / 4 + 8, and the 2 columns from 2 * (l % 4) of every 8
//
// ldmatrix reads LDS in either orientation, so tiles are never stored transposed.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type>
struct MatrixAtom {
  static constexpr int kSpan = 16;
  static constexpr int kGatheredLength = 2;
  static constexpr int kFirstRowPeer = 1;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kReadsAhead = 0;

  static HIPATTN_DEVICE void keep_order() {}
  template <class Tile>
  static HIPATTN_DEVICE void complete(const Tile& /*tile*/) {}

  using Left = Chunk<Type>;
  using Right = Chunk<Type>;

  static HIPATTN_DEVICE int row(int slot, int lane = lane_index()) { return lane / 4 + 8 * slot; }
  static HIPATTN_DEVICE int column(int slot, int lane = lane_index()) {
    return lane % 4 * 2 + slot / 2 * 8 + slot % 2;
  }

  // `read(row, depth)` gives the pair there.
  template <class Read>
  static HIPATTN_DEVICE Left gather_left(const Read& read) {
    Left left;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w) left.word[w] = read(row(w % 2), column(w / 2 * 2)).word[0];
    return left;
  }

  template <class Operand>
  static HIPATTN_DEVICE Left read_left(const Operand& operand, int row, int depth) {
    const int quarter = lane_index() / 8;
    return load_quarters(operand, row + quarter % 2 * 8, depth + quarter / 2 * 8);
  }

  // For the lanes whose first row is `row`.
  static HIPATTN_DEVICE int right_index(int row, int line) { return row + 8 * line; }

  static HIPATTN_DEVICE Right right_from(const Run<Type, 4> (&lines)[2]) {
    return {{lines[0].word[0], lines[0].word[1], lines[1].word[0], lines[1].word[1]}};
  }

  // For an operand whose lines are too unaligned for ldmatrix.
  template <class Operand, bool = Operand::kReadsElements>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    const Operand own = operand.from(lane_index() / 4, lane_index() % 4 * 2);
    Right right;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w)
      right.word[w] = own.template read<2>(column + w / 2 * 8, depth + w % 2 * 8).word[0];
    return right;
  }

  template <class Operand, bool = Operand::kDepthIsMinor, class = void>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    const int quarter = lane_index() / 8;
    return load_quarters(operand, column + quarter / 2 * 8, depth + quarter % 2 * 8);
  }

  template <class Tile>
  static HIPATTN_DEVICE Left left_from(const Tile& tile, int block, int span) {
    Left left;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w) {
      const float* pair = &tile.at[2 * block + w % 2][4 * span + w / 2 * 2];
      left.word[w] = pack_operand<Type>(pair[0], pair[1]);
    }
    return left;
  }

  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    HIPATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int c = 4 * span + 2 * half;
      mma(&tile.at[2 * block][c], &tile.at[2 * block + 1][c], left, &right.word[2 * half]);
    }
  }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    HIPATTN_UNROLL
    for (int r = 0; r < Tile::kRowSlots; ++r) {
      if constexpr (Out == DType::f32) {
        HIPATTN_UNROLL
        for (int c = 0; c < Tile::kColumnSlots; c += 2)
          visit(r, column(c), round_run<Out, 2>(&tile.at[r][c]));
      } else {
        static_assert(Tile::kColumns % 32 == 0);
        HIPATTN_UNROLL
        for (int c = 0; c < Tile::kColumnSlots; c += 8) {
          visit(r, 4 * c + lane_index() % 4 * 8, transpose_in_quad(round_run<Out, 8>(&tile.at[r][c])));
        }
      }
    }
  }

 private:
  // Each 8 lanes name one 8x8 quarter, by its first index and depth.
  template <class Operand>
  static HIPATTN_DEVICE Chunk<Type> load_quarters(const Operand& operand, int index, int depth) {
    Chunk<Type> f;
    const int line = lane_index() % 8;
    if constexpr (Operand::kDepthIsMinor) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(lds_address(operand.address(index + line, depth))));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(lds_address(operand.address(index, depth + line))));
    }
    return f;
  }

  static HIPATTN_DEVICE void mma(float* top, float* bottom, const Left& a, const uint32_t* b) {
#define HIPATTN_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])         \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (Type == DType::f16) {
      HIPATTN_MMA("f16");
    } else {
      HIPATTN_MMA("bf16");
    }
#undef HIPATTN_MMA
  }

  // Word w of a quad's lane l goes to word l of lane w, which leaves each lane 16 consecutive bytes to store.
  template <class Words>
  static HIPATTN_DEVICE Words transpose_in_quad(Words run) {
    swap_across<1>(run.word[0], run.word[1]);
    swap_across<1>(run.word[2], run.word[3]);
    swap_across<2>(run.word[0], run.word[2]);
    swap_across<2>(run.word[1], run.word[3]);
    return run;
  }

  template <int Mask>
  static HIPATTN_DEVICE void swap_across(uint32_t& first, uint32_t& second) {
    const bool is_upper = (lane_index() & Mask) != 0;
    const uint32_t received = exchange<Mask>(is_upper ? first : second);
    first = is_upper ? received : first;
    second = is_upper ? second : received;
  }
};

}  // namespace hipattn::kernels

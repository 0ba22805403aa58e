// The tile product on matrix units, from the target's atom. See product.h.
#pragma once

#include "hip/arch/matrix_atom.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <DType Type>
struct MatrixProduct {
  using Atom = MatrixAtom<Type>;
  static constexpr ProductKind kKind{kFamily, KernelPath::matrix, Type};
  static constexpr int kSpan = Atom::kSpan;
  static constexpr int kFirstRowPeer = Atom::kFirstRowPeer;
  static constexpr int kLanesPerRow = Atom::kLanesPerRow;

  template <int Rows, int Depth>
  struct Registers {
    static constexpr int kDepth = Depth;
    static constexpr bool kInRegisters = true;
    typename Atom::Left fragment[Rows / 16][Depth / kSpan];

    // `make(block, span)` gives each fragment.
    template <class Make>
    static HIPATTN_DEVICE Registers of(const Make& make) {
      Registers operand;
      HIPATTN_UNROLL
      for (int block = 0; block < Rows / 16; ++block) {
        HIPATTN_UNROLL
        for (int span = 0; span < Depth / kSpan; ++span) operand.fragment[block][span] = make(block, span);
      }
      return operand;
    }
  };

  static HIPATTN_DEVICE int row(int slot) { return Atom::row(slot); }
  static HIPATTN_DEVICE int column(int slot) { return Atom::column(slot); }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    Atom::template emit<Out>(tile, visit);
  }

  template <int Rows, class Operand>
  static HIPATTN_DEVICE auto hold(const Operand& operand) {
    return Registers<Rows, Operand::kDepth>::of([&](int block, int span) HIPATTN_LAMBDA {
      return Atom::read_left(operand, 16 * block, kSpan * span);
    });
  }

  template <class Tile>
  static HIPATTN_DEVICE auto as_operand(const Tile& tile, char* /*scratch*/) {
    return Registers<Tile::kRows, Tile::kColumns>::of(
        [&](int block, int span) HIPATTN_LAMBDA { return Atom::left_from(tile, block, span); });
  }

  template <class Tile, class Left, class Right>
  static HIPATTN_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
    static_assert(Left::kDepth == Right::kDepth && Left::kDepth % kSpan == 0 && Tile::kColumns % kSpan == 0);
    constexpr int kBlocks = Tile::kRows / 16;
    HIPATTN_UNROLL
    for (int step = 0; step < Left::kDepth / kSpan; ++step) {
      typename Atom::Left lefts[kBlocks];
      HIPATTN_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        if constexpr (Left::kInRegisters) {
          lefts[block] = left.fragment[block][step];
        } else {
          lefts[block] = Atom::read_left(left, 16 * block, kSpan * step);
        }
      }
      HIPATTN_UNROLL
      for (int span = 0; span < Tile::kColumns / kSpan; ++span) {
        const auto fragment = Atom::read_right(right, kSpan * span, kSpan * step);
        HIPATTN_UNROLL
        for (int block = 0; block < kBlocks; ++block)
          Atom::multiply(tile, block, span, lefts[block], fragment);
      }
    }
  }
};

}  // namespace hipattn::kernels

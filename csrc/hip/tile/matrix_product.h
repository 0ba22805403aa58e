// The tile product on matrix units, from the target's atom. See product.h.
#pragma once

#include "hip/arch/matrix_atom.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <DType Type, class AtomType = MatrixAtom<Type>>
struct MatrixProduct {
  using Atom = AtomType;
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
    constexpr int kSpans = Tile::kColumns / kSpan;
    constexpr int kFragments = Left::kDepth / kSpan * kSpans;
    // Left to itself, AMD's scheduler starts every read at once, and spills what they bring.
    constexpr int kAhead = Atom::kReadsAhead;
    typename Atom::Left lefts[kAhead + 1][kBlocks];
    typename Atom::Right rights[kAhead + 1];
    HIPATTN_UNROLL
    for (int next = 0; next < kFragments + kAhead; ++next) {
      if (next < kFragments) {
        const int step = next / kSpans;
        HIPATTN_UNROLL
        for (int block = 0; block < kBlocks; ++block) {
          if (next % kSpans == 0) lefts[step % (kAhead + 1)][block] = left_fragment(left, block, step);
        }
        rights[next % (kAhead + 1)] = Atom::read_right(right, next % kSpans * kSpan, step * kSpan);
      }
      const int due = next - kAhead;
      if (due < 0) continue;
      Atom::keep_order();
      HIPATTN_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        Atom::multiply(tile, block, due % kSpans, lefts[due / kSpans % (kAhead + 1)][block],
                       rights[due % (kAhead + 1)]);
      }
      Atom::keep_order();
    }
    Atom::complete(tile);
  }

 private:
  template <class Left>
  static HIPATTN_DEVICE typename Atom::Left left_fragment(const Left& left, int block, int step) {
    if constexpr (Left::kInRegisters) {
      return left.fragment[block][step];
    } else {
      return Atom::read_left(left, 16 * block, kSpan * step);
    }
  }
};

}  // namespace hipattn::kernels

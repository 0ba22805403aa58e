// The tile product on matrix units, from the target's atom. See product.h.
#pragma once

#include "hip/arch/matrix_atom.h"
#include "hip/tile/lds_tile.h"
#include "hip/tile/subnormal_products.h"

namespace hipattn::kernels {

// `MayBeSubnormal` is about the operands' elements. If none can be, gfx90a need not look for them.
template <DType Type, class AtomType = MatrixAtom<Type>, bool MayBeSubnormal = true>
struct MatrixProduct {
  using Atom = AtomType;
  static constexpr ProductKind kKind{kFamily, KernelPath::matrix, Type};
  static constexpr int kSpan = Atom::kSpan;
  static constexpr int kFirstRowPeer = Atom::kFirstRowPeer;
  static constexpr int kLanesPerRow = Atom::kLanesPerRow;
  static constexpr bool kRestoresSubnormals = MayBeSubnormal && kKind.flushes_subnormals();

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

  // Registers that many products use, and that are searched for subnormals just once.
  template <int Rows, int Depth>
  struct Searched : Registers<Rows, Depth> {
    SubnormalFragments<Type, Rows / 16, Depth / kSpan> subnormals;
  };
  template <int Rows, int Depth>
  using Held = Choose<kRestoresSubnormals, Searched<Rows, Depth>, Registers<Rows, Depth>>;

  // Call it whenever the fragments of a `Held` have changed.
  template <class Operand>
  static HIPATTN_DEVICE void find_subnormals([[maybe_unused]] Operand& held) {
    if constexpr (kRestoresSubnormals) {
      held.subnormals = {};
      int block = 0;
      HIPATTN_UNROLL
      for (const auto& fragments : held.fragment) {
        HIPATTN_UNROLL
        for (int step = 0; step < Operand::kDepth / kSpan; ++step)
          held.subnormals.note(fragments[step], block, step);
        ++block;
      }
    }
  }

  static HIPATTN_DEVICE int row(int slot, int lane = lane_index()) { return Atom::row(slot, lane); }
  static HIPATTN_DEVICE int column(int slot, int lane = lane_index()) { return Atom::column(slot, lane); }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    Atom::template emit<Out>(tile, visit);
  }

  template <int Rows, class Operand>
  static HIPATTN_DEVICE auto hold(const Operand& operand) {
    return hold<Rows, Operand::kDepth>([&](int block, int span) HIPATTN_LAMBDA {
      return Atom::read_left(operand, 16 * block, kSpan * span);
    });
  }

  // `make(block, span)` gives each fragment.
  template <int Rows, int Depth, class Make>
  static HIPATTN_DEVICE Held<Rows, Depth> hold(const Make& make) {
    if constexpr (kRestoresSubnormals) {
      Searched<Rows, Depth> held{Registers<Rows, Depth>::of(make), {}};
      find_subnormals(held);
      return held;
    } else {
      return Registers<Rows, Depth>::of(make);
    }
  }

  // Its subnormals may count as 0: callers scale their values to the top of fp16's range.
  template <class Tile>
  static HIPATTN_DEVICE auto as_operand(const Tile& tile, char* /*scratch*/) {
    return Registers<Tile::kRows, Tile::kColumns>::of(
        [&](int block, int span) HIPATTN_LAMBDA { return Atom::left_from(tile, block, span); });
  }

  template <class Tile, class Left, class Right>
  static HIPATTN_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
    static_assert(Left::kDepth == Right::kDepth && Left::kDepth % kSpan == 0 && Tile::kColumns % kSpan == 0);
    if constexpr (kRestoresSubnormals) {
      multiply_with_subnormals(tile, left, right);
    } else {
      multiply_fragments(tile, left, right, [](const auto&... /*fragments*/) HIPATTN_LAMBDA {});
    }
  }

  // Adds the product of two fragments to one block and span of the sums. `left` is searched for
  // subnormals only on request, as with `as_operand`.
  template <bool SearchesLeft, class Tile>
  static HIPATTN_DEVICE void multiply_span(Tile& tile, int block, int span, const typename Atom::Left& left,
                                           const typename Atom::Right& right) {
    Atom::multiply(tile, block, span, left, right);
    if constexpr (kRestoresSubnormals) {
      SubnormalFragments<Type, 1, 1> in_left, in_right;
      if constexpr (SearchesLeft) in_left.note(left, 0, 0);
      in_right.note(right, 0, 0);
      struct {
        float* at[1];
      } sums{{&tile.at[block][span * Atom::kSlotsPerSpan]}};
      add_subnormal_products<Atom>(
          sums, in_left, in_right, [&](int, int) HIPATTN_LAMBDA { return left; },
          [&](int, int) HIPATTN_LAMBDA { return right; });
    }
  }

 private:
  // Calls `visit(lefts, right, step, span)` with the fragments of each step and span.
  template <class Tile, class Left, class Right, class Visit>
  static HIPATTN_DEVICE void multiply_fragments(Tile& tile, const Left& left, const Right& right,
                                                const Visit& visit) {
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
      visit(lefts[due / kSpans % (kAhead + 1)], rights[due % (kAhead + 1)], due / kSpans, due % kSpans);
      Atom::keep_order();
    }
    Atom::complete(tile);
  }

  template <class Tile, class Left, class Right>
  static HIPATTN_DEVICE void multiply_with_subnormals(Tile& tile, const Left& left, const Right& right) {
    constexpr int kBlocks = Tile::kRows / 16;
    constexpr int kSteps = Left::kDepth / kSpan;
    SubnormalFragments<Type, kBlocks, kSteps> in_left = found_in<kBlocks, kSteps>(left);
    SubnormalFragments<Type, Tile::kColumns / kSpan, kSteps> in_right;
    const auto note = [&](const auto& lefts, const auto& fragment, int step, int span) HIPATTN_LAMBDA {
      HIPATTN_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        if (!Left::kInRegisters && span == 0) in_left.note(lefts[block], block, step);
      }
      in_right.note(fragment, span, step);
    };
    multiply_fragments(tile, left, right, note);
    add_subnormal_products<Atom>(
        tile, in_left, in_right,
        [&](int block, int step) HIPATTN_LAMBDA { return left_fragment_at_any(left, block, step); },
        [&](int span, int step)
            HIPATTN_LAMBDA { return Atom::read_right(right, span * kSpan, step * kSpan); });
  }

  template <int Blocks, int Steps, class Left>
  static HIPATTN_DEVICE SubnormalFragments<Type, Blocks, Steps> found_in(const Left& /*left*/) {
    return {};
  }
  template <int Blocks, int Steps>
  static HIPATTN_DEVICE auto found_in(const Searched<16 * Blocks, kSpan * Steps>& left) {
    return left.subnormals;
  }

  // For a `step` that is known only at run time, by which registers can't be indexed.
  template <class Left>
  static HIPATTN_DEVICE typename Atom::Left left_fragment_at_any(const Left& left, int block, int step) {
    if constexpr (Left::kInRegisters) {
      typename Atom::Left chosen = left.fragment[block][0];
      HIPATTN_UNROLL
      for (int other = 1; other < Left::kDepth / kSpan; ++other) {
        const typename Atom::Left fragment = left.fragment[block][other];
        HIPATTN_UNROLL
        for (int w = 0; w < Atom::Left::kWords; ++w) {
          const uint32_t mask = other == step ? ~0U : 0;
          chosen.word[w] = (fragment.word[w] & mask) | (chosen.word[w] & ~mask);
        }
      }
      return chosen;
    } else {
      return left_fragment(left, block, step);
    }
  }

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

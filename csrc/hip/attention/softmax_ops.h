// Turns 32 x 32 scores into P V's operand, in small operations that a pipeline places between its matrix
// instructions.
//
// Scores go in pairs, a pair of each of a lane's two rows in turn. An op takes about as long as a matrix
// instruction leaves free, and never needs the result of the instruction before it:
//
//   exponent of the first, count the last pair's second | its exp2 | pack the last pair |
//   exponent of the second, count the first | its exp2
#pragma once

#include "hip/attention/lazy_softmax.h"
#include "hip/attention/output_accumulator.h"

namespace hipattn::kernels {

template <DType Type, class Scores, class Output>
class SoftmaxOps {
  using Softmax = LazySoftmax<Type, Scores>;
  static constexpr int kPairs = 8;
  static constexpr int kOpsInPair = 5;
  static_assert(Scores::kRowSlots == 2 && Scores::kColumnSlots == kPairs);

 public:
  static constexpr int kOps = kPairs * kOpsInPair + 3;

  Scores scores{};
  PackedWeights<Type> packed{};

  // One slot's share of the ops from `First` up to `End`. Slots from `Slots` on have none.
  template <int First, int End, int Slots>
  HIPATTN_DEVICE void run(int slot, Softmax& softmax) {
    if (slot >= Slots) return;
    const int first = First + (End - First) * slot / Slots;
    const int end = First + (End - First) * (slot + 1) / Slots;
    for_each_slot<0, ceil_div(End - First, Slots)>([&](int taken) HIPATTN_LAMBDA {
      if (first + taken < end) run_op(first + taken, softmax);
    });
  }

  // After all the ops, calls `amend()`, in which `word_of` holds two neighbouring weights of a row.
  template <class Amend>
  HIPATTN_DEVICE void amend_packed(const Amend& amend) {
    arrange_all();
    amend();
    arrange_all();
  }
  HIPATTN_DEVICE uint32_t& word_of(int r, int c) { return packed.block[r].word[c / 2]; }

 private:
  // It is its own inverse.
  HIPATTN_DEVICE void arrange_all() {
    HIPATTN_UNROLL
    for (int word = 0; word < kPairs / 2; ++word) Output::arrange(packed, word);
  }

  static HIPATTN_DEVICE int row_of(int index) { return index / 2 % 2; }
  HIPATTN_DEVICE float& score(int index) { return scores.at[row_of(index)][index / 4 * 2 + index % 2]; }

  HIPATTN_DEVICE void run_op(int op, Softmax& softmax) {
    const int pair = op / kOpsInPair, part = op % kOpsInPair;
    const int index = 2 * pair + part / 3;
    if (part == 0 || part == 3) {
      if (pair < kPairs) score(index) = softmax.exponent(score(index), row_of(index));
      if (index > 0) softmax.count(score(index - 1), row_of(index - 1));
    } else if (pair == kPairs) {
      if (part == 1) pack(kPairs - 1);
      if (part == 2) Output::arrange(packed, kPairs / 2 - 1);
    } else if (part == 2) {
      if (pair % 2 == 1 && pair > 1) Output::arrange(packed, pair / 2 - 1);
      if (pair > 0) pack(pair - 1);
    } else {
      score(index) = fast_exp2(score(index));
    }
  }

  HIPATTN_DEVICE void pack(int pair) {
    uint32_t& word = packed.block[pair % 2].word[pair / 2];
    word = pack_operand<Type>(score(2 * pair), score(2 * pair + 1));
    pin(word);
  }
};

}  // namespace hipattn::kernels

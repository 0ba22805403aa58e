// Merges two partial results of attention by their lse. `Type` is the result's. Path, size and variant mean
// nothing to it.
//
// A workgroup takes a few whole rows, or a piece of a long one, and a thread 8 columns. It writes only the
// elements of out that it has read of the parts, so out may be one of them. It uses no LDS.
#pragma once

#include "hip/merge/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Weights come from the difference of the parts' lse, and not from the merged one, which a huge lse rounds.
struct PartWeights {
  bool has_a, has_b;  // whether the part saw a key
  float a, b, lse;

  static HIPATTN_DEVICE PartWeights of(float lse_a, float lse_b) {
    constexpr float kLog2E = 1.4426950408889634F, kLn2 = 0.6931471805599453F;
    const bool has_a = magnitude(lse_a) != kInfinity, has_b = magnitude(lse_b) != kInfinity;
    if (!has_a) lse_a = -kInfinity;
    if (!has_b) lse_b = -kInfinity;
    const float lead = has_a || has_b ? lse_a - lse_b : 0;
    const float ratio = fast_exp2(-magnitude(lead) * kLog2E);
    const float high = 1 / (1 + ratio), low = ratio * high;
    const float lse = fused_multiply_add(precise_log2(1 + ratio), kLn2, larger(lse_a, lse_b));
    return {has_a, has_b, lead < 0 ? low : high, lead < 0 ? high : low, lse};
  }

  HIPATTN_DEVICE float merge(float value_a, float value_b) const {
    return fused_multiply_add(a, has_a ? value_a : 0, b * (has_b ? value_b : 0));
  }
};

template <DType Type, KernelPath, int, int>
class MergeParts {
  static constexpr int kColumns = kMergePartsColumns;

 public:
  using Args = MergePartsArgs;
  static constexpr int kThreads = kMergePartsThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    auto index = static_cast<int>(workgroup);
    const int piece = args.row_pieces.take_from(index);
    const int column = (piece * kThreads + (thread_index() & ((1 << args.row_shift) - 1))) * kColumns;
    index = index * args.rows_per_workgroup() + (thread_index() >> args.row_shift);
    if (index >= args.rows) return;
    const int head = args.heads.take_from(index);
    const int token = args.tokens.take_from(index);
    const MergedRow row{index, token, head};

    const float lse_a = *args.lse_a.row<float>(row), lse_b = *args.lse_b.row<float>(row);
    const Columns a = load(args.out_a, row, column, args.columns);
    const Columns b = load(args.out_b, row, column, args.columns);
    const PartWeights weights = PartWeights::of(lse_a, lse_b);
    float merged[kColumns];
    HIPATTN_UNROLL
    for (int e = 0; e < kColumns; ++e)
      merged[e] = weights.merge(a.at(e, type_of(args.out_a)), b.at(e, type_of(args.out_b)));
    store(args.out, row, column, args.columns, merged);
    if (column == 0) *args.lse.row<float>(row) = weights.lse;
  }

 private:
  // A thread's share of a part, as it is stored: converting it at once would wait for its load.
  struct Columns {
    uint32_t word[kColumns];

    HIPATTN_DEVICE float at(int e, DType dtype) const {
      const auto half = static_cast<uint16_t>(word[e / 2] >> (e % 2 * 16));
      const float narrow = dtype == DType::f16 ? to_float<DType::f16>(half) : to_float<DType::bf16>(half);
      return dtype == DType::f32 ? to_float<DType::f32>(word[e]) : narrow;
    }
  };

  // Only a float32 result may have narrower parts.
  static HIPATTN_DEVICE DType type_of(const MergedTensor& part) {
    return Type == DType::f32 ? part.dtype : Type;
  }

  static HIPATTN_DEVICE Columns load(const MergedTensor& part, MergedRow row, int column, int columns) {
    return type_of(part) == DType::f32 ? load_as<DType::f32>(part, row, column, columns)
                                       : load_as<DType::f16>(part, row, column, columns);
  }

  // Only the width of `Stored` matters. Elements past the row's end repeat the last one's load.
  template <DType Stored>
  static HIPATTN_DEVICE Columns load_as(const MergedTensor& part, MergedRow row, int column, int columns) {
    constexpr int kLength = kChunkLength<Stored>;
    const Element<Stored>* elements = part.row<Element<Stored>>(row);
    Columns held{};
    HIPATTN_UNROLL
    for (int c = 0; c < kColumns / kLength; ++c) {
      const int first = column + c * kLength;
      Chunk<Stored> chunk{};
      if (part.is_aligned && first + kLength <= columns) {
        chunk = Chunk<Stored>::load(elements + first);
      } else if (first < columns) {
        HIPATTN_UNROLL
        for (int e = 0; e < kLength; ++e)
          chunk.insert(e, elements[min_of(first + e, columns - 1) * part.column_stride]);
      }
      HIPATTN_UNROLL
      for (int w = 0; w < Chunk<Stored>::kWords; ++w)
        held.word[c * Chunk<Stored>::kWords + w] = chunk.word[w];
    }
    return held;
  }

  static HIPATTN_DEVICE void store(const MergedTensor& out, MergedRow row, int column, int columns,
                                   const float (&values)[kColumns]) {
    constexpr int kLength = kChunkLength<Type>;
    Element<Type>* elements = out.row<Element<Type>>(row);
    HIPATTN_UNROLL
    for (int c = 0; c < kColumns / kLength; ++c) {
      const int first = column + c * kLength;
      const Chunk<Type> chunk = round_run<Type, kLength>(values + c * kLength);
      if (out.is_aligned && first + kLength <= columns) {
        chunk.store(elements + first);
        continue;
      }
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) {
        if (first + e < columns) elements[(first + e) * out.column_stride] = chunk[e];
      }
    }
  }
};

}  // namespace hipattn::kernels

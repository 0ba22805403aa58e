// Streams q and the weights through two stages of LDS. A stage holds one step: some heads of one token,
// to the depth of one slice. Heads and columns past the end are zeros.
#pragma once

#include "hip/arch/hints.h"
#include "hip/indexer/traits.h"

namespace hipattn::kernels {

// Walks the workgroup's tokens, each token's heads, and each head's slices.
template <class Traits>
struct IndexerStep {
  int token;
  int head = 0;
  int slice = 0;

  HIPATTN_DEVICE IndexerStep next(const IndexerScoresArgs& args) const {
    if (Traits::kSlices > 1 && (slice + 1) * Traits::kStepDepth < args.head_size)
      return {token, head, slice + 1};
    if (head + kStepHeads < args.heads) return {token, head + kStepHeads, 0};
    return {token + 1, 0, 0};
  }
};

template <class Traits>
class QueryStages {
  using Tile = typename Traits::QueryTile;
  static constexpr int kHeads = Tile::kRows;
  using Stored = Element<Traits::kStored>;

 public:
  HIPATTN_DEVICE QueryStages(const IndexerScoresArgs& args, int batch, int first_token, char* lds)
      : args_(args),
        has_whole_rows_(args.has_whole_rows),
        q_(args.q.address<Stored>(batch, first_token)),
        weights_(static_cast<const uint8_t*>(args.weights.data) +
                 (args.weights.offset(batch, first_token) + thread_index() * args.weights.stride[2]) *
                     element_bytes(args.weights.dtype)),
        weight_bytes_(element_bytes(args.weights.dtype)),
        lds_(lds),
        loader_(args.q.dtype) {}

  // Nobody may still be reading the stage.
  HIPATTN_DEVICE void begin(int stage, const IndexerStep<Traits>& step) {
    const Strided<4>& q = args_.q;
    const int token = step.token;
    const int depth = step.slice * Traits::kStepDepth;
    const int heads = args_.heads - step.head;
    const Stored* first = q_ + token * q.stride[1] + step.head * q.stride[2] + depth * q.stride[3];
    if (heads >= kHeads && has_whole_rows_) {
      loader_.begin_whole(tile(stage), first, q.stride[2], args_.head_size - depth);
    } else {
      const auto row_address = [&](int row) HIPATTN_LAMBDA { return first + row * q.stride[2]; };
      loader_.begin(tile(stage), tile_source<Traits::kStored>(row_address, heads, args_.head_size - depth,
                                                              q.stride[3], q.access));
    }

    HIPATTN_UNROLL
    for (uint32_t& part : weight_parts_) part = 0;
    if (thread_index() < min_of(heads, kHeads)) {
      load_weight(token * args_.weights.stride[1] + step.head * args_.weights.stride[2]);
    }
  }

  // Call it on every path to the next `begin`. Having waited only under `finish`'s branches, AMD's compiler
  // would wait again there, for the loads that it has just started.
  HIPATTN_DEVICE void await_loads() {
    HIPATTN_UNROLL
    for (uint32_t& part : weight_parts_) await_load(part);
  }

  // After the next workgroup_sync, everybody may read the stage.
  HIPATTN_DEVICE void finish(int stage) {
    if (thread_index() < kHeads)
      weights(stage)[thread_index()] = weight_from<Traits::kStored>(weight_bits(), args_.weights.dtype);
    loader_.finish(tile(stage));
  }

  HIPATTN_DEVICE auto heads(int stage) const { return tile(stage).rows_from(); }
  HIPATTN_DEVICE float* weights(int stage) const {
    return reinterpret_cast<float*>(lds_ + stage * kStageBytes + Tile::kBytes);
  }

 private:
  static constexpr int kStageBytes = Traits::kTiles.stage_bytes();
  // AMD's compiler waits between loads that stand in two branches. So there a weight of any type comes in
  // parts of the narrowest, and those past its end repeat the first.
  static constexpr bool kLoadsParts = kFamily != Family::nvidia;
  using WeightPart = Choose<is_fp8(Traits::kStored), uint8_t, uint16_t>;
  static constexpr int kPartBytes = sizeof(WeightPart);
  static constexpr int kWeightParts = kLoadsParts ? 4 / kPartBytes : 1;

  HIPATTN_DEVICE Tile tile(int stage) const { return Tile(lds_ + stage * kStageBytes); }

  // Decoding is left to `finish`, so that nothing waits for this load.
  HIPATTN_DEVICE void load_weight(int64_t index) {
    if constexpr (kLoadsParts) {
      const auto* parts = reinterpret_cast<const WeightPart*>(weights_ + index * weight_bytes_);
      HIPATTN_UNROLL
      for (int p = 0; p < kWeightParts; ++p) weight_parts_[p] = parts[p * kPartBytes < weight_bytes_ ? p : 0];
    } else {
      weight_parts_[0] = whole_weight(index);
    }
  }

  HIPATTN_DEVICE uint32_t weight_bits() const {
    uint32_t bits = 0;
    HIPATTN_UNROLL
    for (int p = 0; p < kWeightParts; ++p) bits |= weight_parts_[p] << 8 * kPartBytes * p;
    return bits;
  }

  HIPATTN_DEVICE uint32_t whole_weight(int64_t index) const {
    const DType dtype = args_.weights.dtype;
    if (dtype == DType::f32) return reinterpret_cast<const uint32_t*>(weights_)[index];
    if (is_fp8(Traits::kStored) && is_fp8(dtype)) return weights_[index];
    return reinterpret_cast<const uint16_t*>(weights_)[index];
  }

  const IndexerScoresArgs& args_;
  HotArgument<bool> has_whole_rows_;
  const Stored* q_;
  const uint8_t* weights_;  // this thread's, in the first step
  int weight_bytes_;
  char* lds_;
  ConvertingLoader<Tile, Traits::kThreads, Traits::kStored> loader_;
  uint32_t weight_parts_[kWeightParts] = {};
};

}  // namespace hipattn::kernels

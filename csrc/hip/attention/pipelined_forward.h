// The main loop of CDNA's plain forward: a software pipeline whose products never wait for the softmax.
//
// A wavefront owns 32 packed query rows, with Q and the output in registers. K and V pass through two stages
// of LDS (key_stages.h). A step takes 32 keys. It is a row of slots, each a matrix instruction and the work
// that hides behind it:
//
//   matrix   |  Q K^T of step b + 1          |  P V of step b                            |
//   vector   |  the late weights of step b   |  peaks of b + 1  (1)  its early weights   | (2)
//   LDS      |  fragments of K, of V, and of the next K, each a little before its use    |
//   memory   |  the next stage, part by part                                   barrier   |
//
// At (1), a rare branch masks the scores and raises the softmax (lazy_softmax.h). At (2), once the old
// weights are used, another rescales the output. The barrier follows a stage's last read, while the fragments
// in hand keep the matrix pipe busy.
//
// Q K^T takes MatrixAtom's instructions in its order, so scores have the bits that backward recomputes.
// Another shape would round its sums elsewhere, and at huge logits one bit of a score outweighs the whole
// row.
#pragma once

#include "hip/attention/forward_output.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/key_stages.h"
#include "hip/attention/lazy_softmax.h"
#include "hip/attention/masking.h"
#include "hip/attention/output_accumulator.h"
#include "hip/attention/softmax_ops.h"
#include "hip/attention/tile_range.h"
#include "hip/tile/resident_operand.h"

namespace hipattn::kernels {

template <DType Type, int Size>
class PipelinedForward {
  using Product = MatrixProduct<Type>;
  static constexpr ForwardTiles kTiles = forward_tiles(Product::kKind, Size, kPlainForward);
  static constexpr int kRows = kTiles.rows();
  static constexpr int kWaveRows = kTiles.wave_rows;

  using Scores = Accumulator<Product, kWaveRows, kStepKeys>;
  using Softmax = LazySoftmax<Type, Scores>;
  using Output = OutputAccumulator<Type, Size>;
  using Weights = SoftmaxOps<Type, Scores, Output>;
  using Stages = KeyStages<Type, Output, kTiles.waves, kTiles.keys, kTiles.staged_columns()>;
  static_assert(kTiles.lds_bytes(kPlainForward) == Stages::kBytes && !Product::kRestoresSubnormals);

  // A round of the loop has two steps, after which scores and weights are back in the same registers.
  static constexpr int kRoundKeys = 2 * kStepKeys;
  static constexpr int kStepsInStage = kTiles.keys / kStepKeys;
  static constexpr int kSpans = Size / 32;
  static constexpr int kFragments = 2 * kSpans;  // of each product
  static constexpr int kStepFragments = 2 * kFragments;
  static constexpr int kReadsAhead = 2;
  static constexpr int kReadsTogether = kLoadsToLds || Size <= 128 ? 2 : 1;  // as registers allow

  static constexpr int kFragmentSlots = 2 * kMfmaSteps;
  static constexpr int kProductSlots = kFragments * kFragmentSlots;
  // Of P V's slots, those before (1). The first wait for Q K^T to end.
  static constexpr int kPeakSlots = clamp_to(kProductSlots / 5, 4, kProductSlots - 1);
  // Of a stage's slots, those that move the next one on. Loads to LDS start early, to land within the stage.
  static constexpr int kCopySlots =
      kLoadsToLds && Size <= 128 ? kProductSlots : (kStepFragments - kReadsAhead) * kFragmentSlots;
  // Of the softmax's operations, those that stand in P V. Its 32 x 32 instructions leave more room.
  static constexpr int kEarlyOps = kReadsTransposed ? 20 : 18;

 public:
  HIPATTN_DEVICE PipelinedForward(const AttentionArgs& args, const QueryTile<kRows>& queries,
                                  int /*first_value*/, char* lds)
      : args_(args),
        queries_(queries),
        first_row_(wave_index() * kWaveRows),
        unmasked_(uniform(queries.visible_to_all(first_row_, kWaveRows))),
        stages_(args, queries.sequence().keys, queries.key_head(), lds),
        q_(lds),
        softmax_(args) {}

  HIPATTN_DEVICE void invalidate() { softmax_.invalidate(); }

  HIPATTN_DEVICE void attend(const TileRange<kTiles.keys>& tiles) {
    key_ = uniform(tiles.first());
    const int workgroup_end = uniform(queries_.visible_to_any(0, kRows).end);
    prologue(workgroup_end);
    // The last step's next keys are all masked, and weigh nothing.
    const int wave_end = uniform(queries_.visible_to_any(first_row_, kWaveRows).end);
    place_output();
    HIPATTN_NO_UNROLL
    while (key_ < wave_end) {
      const uint32_t is_edge = needs_mask(key_ + kStepKeys, kRoundKeys);
      step<0>(is_edge);
      step<1>(is_edge);
    }
    place_output();
    // A wavefront whose rows see no more keys only helps to load.
    set_priority<0>();
    HIPATTN_NO_UNROLL
    for (int stage = 0; stage < ceil_div(workgroup_end - key_, kRoundKeys) * (kRoundKeys / kTiles.keys);
         ++stage) {
      stages_.copy_stage();
      stages_.swap_stages();
    }
  }

  HIPATTN_DEVICE void store(const ForwardArgs& args, int /*split*/) {
    if (first_row_ >= queries_.written_rows()) return;
    auto out = out_.finish();
    softmax_.finish(out);
    store_finished<Type>(args, queries_, first_row_, 0, softmax_, out);
  }

 private:
  // Does for the first keys what a step does for the next.
  HIPATTN_DEVICE void prologue(int workgroup_end) {
    stages_.open({key_, workgroup_end}, [&]() HIPATTN_LAMBDA {
      q_.begin(queries_.template source<Type>(args_.q, 0, args_.head_size));
    });
    Product::multiply(weights_.scores, q_.operand(), stages_.keys().template rows_from<Size>());
    mask_and_raise();
    weights_.template run<0, kEarlyOps, 1>(0, softmax_);
    stages_.swap_stages();
    HIPATTN_UNROLL
    for (int index = 0; index < kReadsAhead; ++index) fragments_[index] = read_keys(0, index);
  }

  template <int Step>
  HIPATTN_DEVICE void step(uint32_t is_edge) {
    Scores next{};
    for_each_slot<0, kProductSlots>([&](int slot) HIPATTN_LAMBDA {
      add_scores<Step>(slot, next);
      weights_.template run<kEarlyOps, Weights::kOps, kProductSlots - 1>(slot, softmax_);
      copy_part_of_stage<Step>(slot);
    });
    softmax_.settle();
    const PackedWeights<Type> weights = weights_.packed;
    weights_.scores = next;
    key_ += kStepKeys;

    uint64_t needs_rescale_or_mask = is_edge;
    for_each_slot<0, kPeakSlots>([&](int slot) HIPATTN_LAMBDA {
      add_values<Step>(slot, weights);
      const int r = slot - (kPeakSlots - 3);
      if (r == 0 || r == 1) needs_rescale_or_mask |= lanes_where(!softmax_.admits(weights_.scores, r));
      copy_part_of_stage<Step>(kProductSlots + slot);
    });
    typename Softmax::Factors factors;
    factors.any_rose = false;
    if (HIPATTN_RARELY(needs_rescale_or_mask != 0)) factors = mask_and_raise();

    for_each_slot<kPeakSlots, kProductSlots>([&](int slot) HIPATTN_LAMBDA {
      add_values<Step>(slot, weights);
      weights_.template run<0, kEarlyOps, kProductSlots - kPeakSlots>(slot - kPeakSlots, softmax_);
      copy_part_of_stage<Step>(kProductSlots + slot);
    });
    softmax_.settle();
    if (HIPATTN_RARELY(factors.any_rose)) {
      place_output();
      out_.scale(factors.of_row);
      place_output();
    }
    HIPATTN_UNROLL
    for (int index = 0; index < kReadsAhead; ++index) fragments_[index] = fragments_[kStepFragments + index];
  }

  template <int Step>
  HIPATTN_DEVICE void add_scores(int slot, Scores& scores) {
    const int fragment = slot / kFragmentSlots, block = slot % 2, half = slot % kFragmentSlots / 2;
    read_ahead<Step>(slot);
    mfma_16x16<Type>(&scores.at[block][4 * (fragment % 2)], q_.operand().fragment[block][fragment / 2], half,
                     fragments_[fragment], half);
    end_slot();
  }

  template <int Step>
  HIPATTN_DEVICE void add_values(int slot, const PackedWeights<Type>& weights) {
    const int fragment = slot / kFragmentSlots;
    read_ahead<Step>(kProductSlots + slot);
    out_.multiply(fragment / kSpans, fragment % kSpans, slot % kFragmentSlots, weights,
                  fragments_[kFragments + fragment]);
    end_slot();
  }

  // Here and below, slots and fragments count through the whole step.
  template <int Step>
  HIPATTN_DEVICE void read_ahead(int slot) {
    if (slot % (kReadsTogether * kFragmentSlots) != 0) return;
    const int index = slot / kFragmentSlots + kReadsAhead;
    if (index == kStepFragments && (Step + 1) % kStepsInStage == 0) {
      softmax_.settle();
      stages_.swap_stages();
    }
    keep_pace((Step * kStepFragments + index) % (kStepsInStage * kStepFragments));
    // The later one goes first, so that one wait serves both.
    if constexpr (kReadsTogether == 2) read<Step>(index + 1);
    read<Step>(index);
  }

  template <int Step>
  HIPATTN_DEVICE void read(int index) {
    const int first_key = (Step + index / kStepFragments) % kStepsInStage * kStepKeys;
    const int fragment = index % kFragments;
    fragments_[index] = index / kFragments == 1 ? stages_.values().read_32_columns(
                                                      first_key, fragment / kSpans, fragment % kSpans * 32)
                                                : read_keys(first_key, fragment);
    end_slot();
  }

  HIPATTN_DEVICE Chunk<Type> read_keys(int first_key, int fragment) const {
    return stages_.keys().read_rows(first_key, fragment % 2, fragment / 2 * 32);
  }

  // Where a SIMD holds two of the workgroup's wavefronts, a wavefront's priority falls as it nears the
  // barrier. The older would else get there long before the other, which then has nobody to fill its gaps.
  static HIPATTN_DEVICE void keep_pace(int fragments_read) {
    constexpr int kReads = kStepsInStage * kStepFragments / kReadsTogether;
    if constexpr (kTiles.waves > 4) {
      const int reads = fragments_read / kReadsTogether;
      if (reads == 0) set_priority<3>();
      if (reads == kReads / 2) set_priority<2>();
      if (reads == kReads * 3 / 4) set_priority<1>();
      if (reads == kReads * 7 / 8) set_priority<0>();
    }
  }

  template <int Step>
  HIPATTN_DEVICE void copy_part_of_stage(int slot) {
    constexpr int kApart = kCopySlots / Stages::kParts;
    const int part = slot / kApart;
    if (Step % kStepsInStage == 0 && part < Stages::kParts) {
      if (slot % kApart == 0) stages_.advance(part);
      if (slot % kApart == (kApart - 1) / 2) stages_.store(part);
      if (slot % kApart == kApart - 1) stages_.fetch(part);
    }
    end_slot();
  }

  // Around each use of the sums by vector instructions, where a wavefront has all of a SIMD's registers.
  HIPATTN_DEVICE void place_output() {
    if constexpr (kTiles.waves * kTiles.occupancy == 4) out_.return_to_accumulators();
  }

  // 1 or 0. A comparison would become a number by way of a VGPR.
  HIPATTN_DEVICE uint32_t needs_mask(int first_key, int keys) const {
    return static_cast<uint32_t>((first_key - unmasked_.begin) | (unmasked_.end - keys - first_key)) >> 31;
  }

  HIPATTN_DEVICE typename Softmax::Factors mask_and_raise() {
    if (!unmasked_.covers(key_, kStepKeys))
      apply_window_mask(QueriesByKeys<Scores>(reread(args_), queries_, first_row_, key_), weights_.scores);
    return softmax_.raise(weights_.scores);
  }

  const AttentionArgs& args_;
  const QueryTile<kRows>& queries_;
  int first_row_;
  int key_ = 0;     // the first of those being weighed
  Range unmasked_;  // the keys that all the wavefront's rows see
  Stages stages_;
  ResidentInRegisters<Product, kTiles.waves, kWaveRows, Size> q_;
  Softmax softmax_;
  Weights weights_;
  Chunk<Type> fragments_[kStepFragments + kReadsAhead];  // only a few are live at a time
  Output out_;
};

}  // namespace hipattn::kernels

// The main loop of CDNA's plain and score-mod forward: a software pipeline whose products never wait for the
// softmax.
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
// The score-mod variant changes the scores just before their peaks, and drops weights between the two
// products. The SIMD's other wavefront multiplies meanwhile.
//
// Q K^T takes MatrixAtom's instructions in its order, so scores have the bits that backward recomputes.
// Another shape would round its sums elsewhere, and at huge logits one bit of a score outweighs the whole
// row.
#pragma once

#include "hip/attention/forward_output.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/hidden_keys.h"
#include "hip/attention/key_stages.h"
#include "hip/attention/lazy_softmax.h"
#include "hip/attention/output_accumulator.h"
#include "hip/attention/rounded_weights.h"
#include "hip/attention/score_mods.h"
#include "hip/attention/softmax_ops.h"
#include "hip/attention/tile_range.h"
#include "hip/tile/resident_operand.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class PipelinedForward {
  using Product = MatrixProduct<Type>;
  static constexpr ForwardTiles kTiles = forward_tiles(Product::kKind, Size, Variant);
  static constexpr bool kModifies = Variant == kScoreModForward;
  static constexpr int kRows = kTiles.rows();
  static constexpr int kWaveRows = kTiles.wave_rows;

  using Scores = Accumulator<Product, kWaveRows, kStepKeys>;
  using Softmax = LazySoftmax<Type, Scores>;
  using Output = OutputAccumulator<Type, Size>;
  using Weights = SoftmaxOps<Type, Scores, Output>;
  using Stages = KeyStages<Type, Output, kTiles.waves, kTiles.keys, kTiles.staged_columns()>;
  static_assert(kTiles.lds_bytes(Variant) == Stages::kBytes && !Product::kRestoresSubnormals);

  // A round of the loop has two steps, after which scores and weights are back in the same registers.
  static constexpr int kRoundKeys = 2 * kStepKeys;
  static constexpr int kStepsInStage = kTiles.keys / kStepKeys;
  static constexpr int kSpans = Size / 32;
  static constexpr int kFragments = 2 * kSpans;  // of each product
  static constexpr int kStepFragments = 2 * kFragments;
  static constexpr bool kHasSpareVgprs = kLoadsToLds || Size <= (kModifies ? 64 : 128);
  static constexpr int kReadsAhead = 2;
  static constexpr int kReadsTogether = kHasSpareVgprs ? 2 : 1;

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
        softmax_(args),
        mods_(args, queries, first_row_, 0, nullptr) {}

  HIPATTN_DEVICE void invalidate() { softmax_.invalidate(); }

  HIPATTN_DEVICE void attend(const TileRange<kTiles.keys>& tiles, int /*whole_keys*/) {
    if constexpr (kModifies) load_queries();
    bool is_first = true;
    map_.for_each_run(args_, queries_, {first_row_, first_row_ + kWaveRows}, 0, tiles,
                      [&](const TileRange<kTiles.keys>& run) HIPATTN_LAMBDA {
                        if (!is_first) workgroup_sync();
                        attend_to_run(run);
                        is_first = false;
                      });
  }

  HIPATTN_DEVICE void store(const ForwardArgs& args, const Split& /*split*/) {
    if (first_row_ >= queries_.written_rows()) return;
    auto out = out_.finish();
    if constexpr (kModifies) {
      HIPATTN_UNROLL
      for (int r = 0; r < Scores::kRowSlots; ++r) rounded_.lane_excess(r) -= softmax_.lane_sum(r);
      if (args.inputs.has(kFineBias)) rounded_.renormalize(softmax_, out);
    }
    softmax_.finish(out);
    store_finished<Type>(args, queries_, first_row_, 0, softmax_, out);
  }

 private:
  HIPATTN_DEVICE void attend_to_run(const TileRange<kTiles.keys>& tiles) {
    key_ = uniform(tiles.first());
    int workgroup_end = uniform(queries_.visible_to_any(0, kRows).end);
    if constexpr (kModifies) {
      run_end_ = workgroup_end = min_of(workgroup_end, uniform(tiles.end()));
      mods_.fetch(key_, map_.at(key_));
    }
    prologue(workgroup_end);
    // The last step's next keys are all masked, and weigh nothing.
    int wave_end = uniform(queries_.visible_to_any(first_row_, kWaveRows).end);
    if constexpr (kModifies) wave_end = min_of(wave_end, run_end_);
    place_output();
    HIPATTN_NO_UNROLL
    while (key_ < wave_end) {
      if constexpr (kModifies) {
        if (!take_unmasked_rounds()) take_round<EdgeStep>();
      } else {
        take_round<PlainStep>();
      }
    }
    place_output();
    // A wavefront whose rows see no more keys only helps to load.
    set_priority<0>();
    HIPATTN_NO_UNROLL
    for (int stage = 0; stage < ceil_div(workgroup_end - key_, kRoundKeys) * (kRoundKeys / kTiles.keys);
         ++stage) {
      stages_.copy_stage();
      swap_stages<EdgeStep>();
    }
  }

  // Takes the rounds whose scores lie in the next stretch of unmasked tiles, and says whether there were any.
  // A loop for each other form would double the time that the kernel takes to compile.
  HIPATTN_DEVICE bool take_unmasked_rounds() {
    const int tile = static_cast<unsigned>(key_ + kStepKeys) / kTiles.keys;
    if (!UnmaskedStep::takes(flags_at(key_ + kStepKeys)) || !stages_.are_fetched()) return false;
    const int end = map_.begin_stretch(tile, static_cast<unsigned>(run_end_) / kTiles.keys) * kTiles.keys;
    const int last = end - kStepKeys - kRoundKeys;
    if (key_ > last) return false;
    HIPATTN_NO_UNROLL
    do {
      take_round<UnmaskedStep>();
    } while (key_ <= last);
    fetch_mask();
    return true;
  }

  template <class Form>
  HIPATTN_DEVICE void take_round() {
    const uint32_t is_edge = kModifies ? 0 : needs_mask(key_ + kStepKeys, kRoundKeys);
    step<Form, 0>(is_edge);
    step<Form, 1>(is_edge);
  }

  HIPATTN_DEVICE void load_queries() {
    q_.begin(queries_.template source<Type>(args_.q, 0, args_.head_size));
  }

  // Does for the first keys what a step does for the next.
  HIPATTN_DEVICE void prologue(int workgroup_end) {
    stages_.open({key_, workgroup_end}, [&]() HIPATTN_LAMBDA {
      if constexpr (!kModifies) load_queries();
    });
    weights_.scores = {};
    Product::multiply(weights_.scores, q_.operand(), stages_.keys().template rows_from<Size>());
    const TileFlags flags = flags_at(key_);
    modify_scores(flags);
    if constexpr (kModifies) softmax_.admits(weights_.scores);
    [[maybe_unused]] const typename Softmax::Factors factors = mask_and_raise(flags);
    if constexpr (kModifies) out_.scale(factors.of_row);  // of the earlier runs
    fetch_mask();
    weights_.template run<0, kEarlyOps, 1>(0, softmax_);
    swap_stages<EdgeStep>();
    HIPATTN_UNROLL
    for (int index = 0; index < kReadsAhead; ++index) fragments_[index] = read_keys(0, index);
  }

  template <class Form, int Step>
  HIPATTN_DEVICE void step(uint32_t is_edge) {
    Scores next{};
    for_each_slot<0, kProductSlots>([&](int slot) HIPATTN_LAMBDA {
      add_scores<Form, Step>(slot, next);
      weights_.template run<kEarlyOps, Weights::kOps, kProductSlots - 1>(slot, softmax_);
      copy_part_of_stage<Step>(slot);
    });
    softmax_.settle();
    const TileFlags flags = flags_in<Form>(key_ + kStepKeys);
    if constexpr (kModifies) {
      const TileFlags rules = Form::known({rules_});
      if (HIPATTN_RARELY(rules.has(kFineBias | kDrops))) amend_weights(rules);
    }
    const PackedWeights<Type> weights = weights_.packed;
    weights_.scores = next;
    key_ += kStepKeys;

    uint64_t needs_rescale_or_mask = kModifies ? flags.bits & kCutsWindow : is_edge;
    for_each_slot<0, kPeakSlots>([&](int slot) HIPATTN_LAMBDA {
      add_values<Form, Step>(slot, weights);
      const int r = slot - (kPeakSlots - 3);
      if (r == 0) modify_scores(flags);
      if (r == 0 || r == 1) needs_rescale_or_mask |= lanes_where(!softmax_.admits(weights_.scores, r));
      copy_part_of_stage<Step>(kProductSlots + slot);
    });
    typename Softmax::Factors factors;
    factors.any_rose = false;
    if constexpr (kModifies) factors.of_row[0] = factors.of_row[1] = any_value();
    if (HIPATTN_RARELY(needs_rescale_or_mask != 0)) factors = mask_and_raise(flags);

    if constexpr (!Form::kValue) fetch_mask();
    for_each_slot<kPeakSlots, kProductSlots>([&](int slot) HIPATTN_LAMBDA {
      add_values<Form, Step>(slot, weights);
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

  template <class Form, int Step>
  HIPATTN_DEVICE void add_scores(int slot, Scores& scores) {
    const int fragment = slot / kFragmentSlots, block = slot % 2, half = slot % kFragmentSlots / 2;
    read_ahead<Form, Step>(slot);
    mfma_16x16<Type>(&scores.at[block][4 * (fragment % 2)], q_.operand().fragment[block][fragment / 2], half,
                     fragments_[fragment], half);
    end_slot();
  }

  template <class Form, int Step>
  HIPATTN_DEVICE void add_values(int slot, const PackedWeights<Type>& weights) {
    const int fragment = slot / kFragmentSlots;
    read_ahead<Form, Step>(kProductSlots + slot);
    out_.multiply(fragment / kSpans, fragment % kSpans, slot % kFragmentSlots, weights,
                  fragments_[kFragments + fragment]);
    end_slot();
  }

  // Here and below, slots and fragments count through the whole step.
  template <class Form, int Step>
  HIPATTN_DEVICE void read_ahead(int slot) {
    if (slot % (kReadsTogether * kFragmentSlots) != 0) return;
    const int index = slot / kFragmentSlots + kReadsAhead;
    if (index == kStepFragments && (Step + 1) % kStepsInStage == 0) {
      softmax_.settle();
      swap_stages<Form>();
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

  // Keys past the run show nothing.
  HIPATTN_DEVICE TileFlags flags_at(int first_key) const {
    return kModifies ? map_.at(first_key).unless(first_key >= run_end_) : TileFlags{};
  }

  template <class Form>
  HIPATTN_DEVICE TileFlags flags_in(int first_key) const {
    if constexpr (kModifies && Form::kValue) return Form::known(map_.stretch());
    return flags_at(first_key);
  }

  HIPATTN_DEVICE void modify_scores([[maybe_unused]] TileFlags flags) {
    if constexpr (kModifies) {
      mods_.cap(weights_.scores, flags);
      mods_.bias(weights_.scores, key_, flags);
    }
  }

  HIPATTN_DEVICE void fetch_mask() {
    if constexpr (kModifies) mods_.fetch(key_ + kStepKeys, flags_at(key_ + kStepKeys));
  }

  HIPATTN_DEVICE typename Softmax::Factors mask_and_raise([[maybe_unused]] TileFlags flags) {
    Scores& scores = weights_.scores;
    if (kModifies ? flags.has(kCutsWindow) : !unmasked_.covers(key_, kStepKeys))
      apply_window_mask(QueriesByKeys<Scores>(reread(args_), queries_, first_row_, key_), scores);
    const typename Softmax::Factors factors = softmax_.raise(scores);
    if constexpr (kModifies) rounded_.rescale(factors);
    return factors;
  }

  // Once the weights have been counted and packed. Until the end, `rounded_` has their whole sums.
  HIPATTN_DEVICE void amend_weights(TileFlags rules) {
    weights_.amend_packed([&]() HIPATTN_LAMBDA {
      if (rules.has(kFineBias)) {
        HIPATTN_UNROLL
        for (int index = 0; index < 2 * Scores::kColumnSlots; ++index) {
          const int r = index % 2, c = index / 2;
          rounded_.lane_excess(r) += to_float<Type>(Run<Type, 2>{weights_.word_of(r, c)}[c % 2]);
        }
      }
      if (!rules.has(kDrops)) return;
      mods_.dropout().draw(key_, [&](bool is_kept, int r, int c) HIPATTN_LAMBDA {
        uint32_t& word = weights_.word_of(r, c);
        word = is_kept ? word : word & (c % 2 == 0 ? 0xffff0000U : 0xffffU);
      });
    });
  }

  template <class Form>
  HIPATTN_DEVICE void swap_stages() {
    stages_.template swap_stages<!kModifies || !Form::kValue>();
    if constexpr (kModifies) {
      const int first_key = stages_.first_value_key();
      const TileFlags flags = flags_in<Form>(first_key);
      if (!HIPATTN_RARELY(flags.has(kHides))) return;
      const auto values = stages_.values();
      clear_non_finite<Type, kTiles.threads()>(
          values.data(), values.kRows * values.kColumns, thread_index(), [&](int index) HIPATTN_LAMBDA {
            return !is_seen_by_any(reread(args_), queries_, first_key + values.row_of(index));
          });
      workgroup_sync();
    }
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
  // For the score-mod variant.
  int run_end_ = 0;
  HotArgument<uint32_t> rules_ = args_.rules;
  Choose<kModifies, TileMap<kTiles.keys, true>, NoTileMap<kTiles.keys>> map_;
  Choose<kModifies, ResidentScoreMods<Type, Scores, QueryTile<kRows>, kHasSpareVgprs>,
         LeanScoreMods<Scores, QueryTile<kRows>>>
      mods_;
  RoundedWeights<Product, Scores> rounded_;
};

}  // namespace hipattn::kernels

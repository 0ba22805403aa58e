// Flash attention, backward, as a pipeline. It takes 16-bit calls. `Size` bounds the head sizes, and
// `Variant` is a BackwardSide, which needs kWithScoreMods for masks, biases, softcap and dropout up to a size
// of 128.
//
// A workgroup keeps `rows` queries or keys in VGPRs, and streams the other side past them, as in backward.h.
// backward_sides.h names the operands, and backward_pipeline_tiles.h has the sizes.
//
//   LDS    two streamed tiles [streamed, depth]    in one to three buffers (stream_source.h)
//          P [rows, streamed], in fp32             if the wavefronts are paired
//          the streamed queries' RowTerms          on the key side, in two or three buffers
//          each row group's MaskTile               with kWithScoreMods, where the family needs that
//
// A step has two halves, and the next tiles load during both. On the key side it is:
//
//                 weights                 gradients
//   first half    S = K Q', P = exp(S)    dP = V dO' - delta
//   barrier                                                      unless unpaired wavefronts have two buffers
//   second half   dV += P dO              dS = P dP, dK += dS Q
//   barrier                                                      unless pairs have three buffers
//
// One wavefront does all of that if its VGPRs allow. Otherwise a pair of wavefronts shares the rows, and each
// keeps one owned operand and one sum. They can then be taller, which saves reads from LDS, or take wider
// heads.
//
// Either way, a SIMD's two wavefronts take turns on CDNA: one multiplies while the other does its arithmetic.
// Products have priority, and the earlier ones the most. A barrier stands before a product's last
// instructions, which cover the first reads after it.
#pragma once

#include "hip/arch/lds_sync.h"
#include "hip/arch/schedule.h"
#include "hip/attention/backward.h"
#include "hip/attention/direct_streams.h"
#include "hip/attention/step_score_mods.h"
#include "hip/attention/step_terms.h"
#include "hip/attention/transposing_stream.h"
#include "hip/tile/staged_product.h"

namespace hipattn::kernels {

// Which of the two columns in the table above a wavefront computes.
enum class BackwardRole : uint8_t { both, weights, gradients };

template <DType Type, int Size, int Variant, BackwardRole Role>
class BackwardWave {
  using Product = MatrixProduct<Type, Choose<kLoadsToLds, SwizzledAtom<Type>, MatrixAtom<Type>>>;
  using SumsProduct = Choose<kLoadsToLds, MatrixProduct<Type, TransposingAtom<Type>>, Product>;
  static constexpr BackwardPipelineTiles kTiles = backward_pipeline_tiles(Product::kKind, Size, Variant);
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kRows = kTiles.rows();
  static constexpr int kRowGroups = kTiles.row_groups();
  static constexpr int kWaveRows = kTiles.wave_rows;
  static constexpr int kStreamed = kTiles.streamed;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kWidth = kTiles.width;
  static constexpr int kBuffers = kTiles.buffers();
  static constexpr int kOwnedAtOnce = kTiles.owned_at_once();
  static constexpr int kOwnedTiles = kTiles.owned_tiles();
  static constexpr int kReadsAhead = kTiles.reads_ahead;
  static constexpr int kSecondStreamed = kTiles.second_streamed();
  static constexpr int kSharedWeights = kTiles.shared_weights();
  static constexpr int kRowTerms = kTiles.row_terms();
  static constexpr int kMaskTiles = kTiles.mask_tiles();
  static constexpr bool kIsResident = has_score_mods(Variant);
  template <class Form>
  static constexpr bool kModifies =
      Form::kModifies && (kIsResident || edge_tiles_take_score_mods(kFamily, Size, Variant));
  static constexpr bool kHasOneBarrier = kTiles.has_one_barrier;
  static constexpr int kTurns = max_of(2, kBuffers);
  static constexpr int kWeightsBytes = kTiles.weights_bytes();
  static constexpr bool kOwnsKeys = side_of(Variant) == kKeySide;
  static constexpr bool kHasWeights = Role != BackwardRole::gradients;
  static constexpr bool kHasGradients = Role != BackwardRole::weights;

  // Tiles that pass through VGPRs are staged by the wavefronts that have time. On CDNA, those are the second
  // of each pair, or else the older half, which runs a product ahead. RDNA's pairs take a tile each.
  static constexpr bool kIsDirect = streams_directly(kFamily);
  static constexpr bool kLoadsTwoAhead = !kIsDirect && kBuffers == 2;
  static constexpr bool kOlderHalfStages = is_cdna(kFamily) && kLoadsTwoAhead;
  static constexpr bool kLandsLast = kIsDirect || kOlderHalfStages;
  static constexpr bool kAllLoad = Role == BackwardRole::both || kCopiesDirectly || (kIsDirect && Size > 256);
  static constexpr bool kLoadsFirst = kAllLoad || (is_cdna(kFamily) ? kHasGradients : kHasWeights);
  static constexpr bool kLoadsSecond = kAllLoad || kHasGradients;
  static constexpr int kStagers = kAllLoad ? kThreads : kThreads / 2;
  template <bool SumsOverRows>
  using Stream = Choose<!kIsDirect,
                        TransposingStream<Product, kStreamed, kDepth, kWidth, SumsOverRows, kBuffers,
                                          kStagers, kOlderHalfStages ? kThreads / 2 : kStagers>,
                        Choose<kLoadsToLds, SwizzledStream<Type, kStreamed, kDepth, kWidth, kStagers>,
                               PaddedStream<Product, kStreamed, kDepth, kWidth, kBuffers, kThreads>>>;

  // The fullest wavefronts have no VGPRs for the next terms beside S.
  static constexpr bool kLoadsTermsLate =
      !kHasOneBarrier && Role == BackwardRole::weights && kWaveRows * Size > 96 * kWaveSize;
  static constexpr bool kReadsOffsetsLate = is_rdna(kFamily) && Size > 128;
  // gfx950's products are over sooner than a few reads of P, and it has no VGPRs in staged tiles.
  static constexpr bool kReadsWeightsEarly = kLoadsToLds && Size <= 256;

  using Scores = Accumulator<Product, kWaveRows, kStreamed>;
  using Sums = Accumulator<SumsProduct, kWaveRows, min_of(kWidth, Size)>;
  using Side = Choose<kOwnsKeys, KeySide<Scores, kRows, kThreads>, QuerySide<Scores, kRows>>;
  using Terms = Choose<kOwnsKeys, StreamedTerms<Type, Scores, kTurns>, OwnedTerms<Type, Scores>>;
  using Step = StepGradients<Product, Scores>;
  using Mods = Choose<kIsResident && kHasWeights, ResidentScoreMods<Type, Scores, typename Side::Owned>,
                      LeanScoreMods<Scores, typename Side::Owned>>;
  using Operand = typename Product::template Held<kWaveRows, Size>;
  using OwnedTile = LdsTile<Product, kRows, Size, Sum::over_columns>;
  static constexpr bool kOwnedStayInLds = !Product::kKind.keeps_resident_in_registers() && kOwnedTiles > 0;

 public:
  using Owned = typename Side::Owned;

  // `column` is the first of the gradients that the workgroup covers.
  static HIPATTN_DEVICE void run(const BackwardArgs& args, const Owned& owned, int column, char* lds) {
    BackwardWave wave(args, owned, lds);
    const TileRange<kStreamed> range(
        owned.visible_to_any(0, kRows), owned.visible_to_all(0, kRows), args.has_interior_tiles,
        Side::streamed_tokens(owned.sequence()).length - (kLoadsTwoAhead ? kStreamed : 0));
    if (!kOwnedStayInLds || !range.is_empty()) wave.load_owned();
    await_all_loads();
    const int heads = kOwnsKeys ? args.inputs.group.value : 1;
    if (!range.is_empty()) {
      int member = 0;
      HIPATTN_NO_UNROLL
      do {
        const int head = owned.key_head() * heads + member;
        wave.map_.for_each_run(
            args.inputs, owned, {wave.first_row_, wave.first_row_ + kWaveRows}, head, range,
            [&](const TileRange<kStreamed>& run) HIPATTN_LAMBDA { wave.stream_head(head, column, run); });
      } while (++member < heads);
    }
    wave.sums_.template store<kHasGradients, kHasWeights>(reread(args), owned, recomputed(wave.first_row_),
                                                          column);
  }

 private:
  // What streams past for one head, in one run of tiles.
  struct Head {
    Side side;
    Terms terms;
    Stream<true> first;
    Stream<kOwnsKeys> second;
    Mods mods;
    int end;
    int buffer = kTurns - 1;
    int weights_offset = 0;
    TileFlags flags{}, next_flags{};  // in a step

    template <bool Interior>
    HIPATTN_DEVICE void begin_step(int position) {
      const int next = position + kStreamed;
      if constexpr (kLoadsFirst) first.template begin_step<Interior>(next, next < end);
      if constexpr (kLoadsSecond) second.template begin_step<Interior>(next, next < end);
      if constexpr (kHasWeights && !kLoadsTermsLate) terms.begin_step(next);
    }
    template <bool Interior>
    HIPATTN_DEVICE void land() {
      if constexpr (kLoadsFirst) first.template land<Interior>();
      if constexpr (kLoadsSecond) second.template land<Interior>();
      if constexpr (kHasWeights) terms.land();
    }
    HIPATTN_DEVICE void end_step() {
      buffer = buffer_after<kTurns>(buffer);
      if constexpr (kHasOneBarrier) weights_offset = kWeightsBytes - weights_offset;
      first.end_step(buffer);
      second.end_step(buffer);
      terms.end_step(buffer);
    }
  };

  HIPATTN_DEVICE BackwardWave(const BackwardArgs& args, const Owned& owned, char* lds)
      : args_(args),
        owned_(owned),
        lds_(lds),
        first_row_(wave_index() % kRowGroups * kWaveRows),
        unit_(args.log2_unit),
        inner_(owned.visible_to_all(first_row_, kWaveRows)) {
    inner_.end = max_of(inner_.begin, inner_.end - kStreamed + 1);
  }

  HIPATTN_DEVICE int head_size(bool second) const {
    return second ? args_.inputs.value_size : args_.inputs.head_size;
  }

  HIPATTN_DEVICE void load_owned() {
    const auto source = [&](bool second) HIPATTN_LAMBDA {
      return owned_.template source<Type>(Side::owned_view(args_, second), 0, head_size(second));
    };
    if constexpr (Product::kKind.keeps_resident_in_registers()) {
      const auto load = [&](bool second) HIPATTN_LAMBDA {
        ResidentInRegisters<Product, kRowGroups, kWaveRows, Size> resident(nullptr);
        resident.begin(source(second).rows_from(kHasWeights ? 0 : -kRows));
        resident.finish();
        return resident.operand();
      };
      if constexpr (kHasWeights) firsts_ = load(false);
      if constexpr (kHasGradients) seconds_ = load(true);
    } else {
      const auto load = [&](bool second) HIPATTN_LAMBDA {
        TileLoader<OwnedTile, kThreads>().begin(owned_tile(second), source(second));
      };
      const auto take = [&](bool first, bool second) HIPATTN_LAMBDA {
        wait_for_copies();
        lds_sync();
        hold_owned(first, second);
        lds_sync();
      };
      load(false);
      if constexpr (kOwnedAtOnce == 1) take(true, false);
      load(true);
      if constexpr (!kOwnedStayInLds) take(kOwnedAtOnce == 2, true);
    }
  }

  HIPATTN_DEVICE OwnedTile owned_tile(bool second) const {
    return OwnedTile(lds_ + kOwnedTiles + (second ? kOwnedAtOnce - 1 : 0) * OwnedTile::kBytes);
  }
  HIPATTN_DEVICE void hold_owned(bool first, bool second) {
    if (first && kHasWeights)
      firsts_ = Product::template hold<kWaveRows>(owned_tile(false).rows_from(first_row_));
    if (second && kHasGradients)
      seconds_ = Product::template hold<kWaveRows>(owned_tile(true).rows_from(first_row_));
  }

  HIPATTN_DEVICE void stream_head(int index, int column, const TileRange<kStreamed>& range) {
    const Tokens& tokens = Side::streamed_tokens(owned_.sequence());
    const auto source = [&](bool second) HIPATTN_LAMBDA {
      return StreamSource{args_.inputs.batch,
                          Side::streamed_view(args_, second),
                          tokens,
                          index,
                          head_size(second),
                          column,
                          args_.has_whole_chunks,
                          kIsResident ? max_of(0, range.end()) : kEndless};
    };
    // All of the prologue's loads start before it waits for any.
    Stream<true> first_stream(source(false), lds_);
    Stream<kOwnsKeys> second_stream(source(true), lds_ + kSecondStreamed);
    if constexpr (kLoadsFirst) first_stream.start(range.first());
    if constexpr (kLoadsSecond) second_stream.start(range.first());
    const Side side(args_, owned_, first_row_, index, nullptr);
    Head head{side,
              {side, args_, tokens, index, lds_ + kRowTerms},
              first_stream,
              second_stream,
              {args_.inputs, owned_, first_row_, index, lds_ + kMaskTiles},
              range.end()};
    head.mods.fetch(range.first(), map_.at(range.first()));
    if constexpr (kHasWeights) head.terms.start(range.first());
    head.template land<false>();
    head.end_step();
    lds_sync();
    if (Size <= 128 && first_row_ >= owned_.real_rows()) {
      range.for_each_tile_as_edge([&](int first) HIPATTN_LAMBDA { idle_step(head, first); });
    } else {
      main_loop(head, range);
    }
    if constexpr (kHasOneBarrier) lds_sync();
  }

  HIPATTN_DEVICE void main_loop(Head& head, const TileRange<kStreamed>& range) {
    if constexpr (kOwnedStayInLds) hold_owned(true, true);
    const auto step = [&](auto form, int first, bool is_last) HIPATTN_LAMBDA {
      using Form = decltype(form);
      const StepFlags tiles = map_.template of_step<Form>(first, is_last);
      head.flags = tiles.own;
      head.next_flags = tiles.next;
      if constexpr (Role == BackwardRole::both && kModifies<Form>) whole_step_with_mods<Form>(head, first);
      if constexpr (Role == BackwardRole::both && !kModifies<Form>) whole_step<Form>(head, first);
      if constexpr (Role == BackwardRole::weights) weights_step<Form>(head, first);
      if constexpr (Role == BackwardRole::gradients) gradients_step<Form>(head, first);
      head.end_step();
    };
    if constexpr (kIsResident) {
      const int whole = args_.has_interior_tiles ? Side::streamed_tokens(owned_.sequence()).length : 0;
      map_.template for_each_tile<kLoadsTwoAhead ? 2 : 1>(
          range, whole, step,
          [&](int first, TileFlags flags) HIPATTN_LAMBDA { head.mods.fetch(first, flags); });
    } else {
      for_each_plain_or_edge(range, step);
    }
  }

  // A wavefront without rows still loads its share of the tiles.
  HIPATTN_DEVICE void idle_step(Head& head, int first) {
    head.flags = map_.at(first);
    head.template begin_step<false>(first);
    if constexpr (kHasWeights && kLoadsTermsLate) head.terms.begin_step(first + kStreamed);
    if constexpr (Role == BackwardRole::both ? kBuffers == 1 : !kHasOneBarrier) lds_sync();
    clear_hidden_keys<EdgeStep>(head, first);
    head.template land<false>();
    lds_sync();
    head.end_step();
  }

  template <class Form, bool Interior = Form::kValue>
  HIPATTN_DEVICE void whole_step(Head& head, int first) {
    Scores weights{};
    const auto offsets = multiply_scores<Form, 3>(head, first, weights);
    auto grads_product = begin_product<Product, Scores>(head.second.template rows<Size>());
    Step::weigh(weights, offsets, unit_, [](int, int) HIPATTN_LAMBDA {});

    Scores grads = Step::start_of_grads(head.terms);
    const bool has_saturated_row = head.terms.has_saturated_row();
    multiply_grads(grads_product, grads);
    Step::subtract_delta(grads, head.terms);
    Step::differentiate(grads, head.terms, OwnWeights<Scores>{weights}, is_edge<Interior>(head, first),
                        has_saturated_row);
    add_to_both<Interior>(head, weights, grads);
  }

  // See step_score_mods.h for the order.
  template <class Form, bool Interior = Form::kValue>
  HIPATTN_DEVICE void whole_step_with_mods(Head& head, int first) {
    Scores weights{};
    multiply_scores<Form, 3>(head, first, weights);
    auto grads_product = begin_product<Product, Scores>(head.second.template rows<Size>());
    Scores grads = Step::start_of_grads(head.terms);
    multiply_grads(grads_product, grads);
    clear_hidden_keys<Form>(head, first);
    score_mods(head, first).template differentiate<kOwnsKeys>(weights, grads, first + kStreamed);
    add_to_both<Interior>(head, weights, grads);
  }

  template <class Staged>
  HIPATTN_DEVICE void multiply_grads(Staged& product, Scores& grads) const {
    multiply<2>(product, grads, seconds_, []() HIPATTN_LAMBDA {
      if constexpr (kBuffers == 1) barrier();
    });
  }

  template <bool Interior>
  HIPATTN_DEVICE void add_to_both(Head& head, Scores& weights, Scores& grads) {
    if constexpr (!kLandsLast) head.template land<Interior>();
    add_to_second<1>(head, weights);
    add_to_first_and_end<Interior>(head, grads);
  }

  template <class Form, bool Interior = Form::kValue>
  HIPATTN_DEVICE void weights_step(Head& head, int first) {
    Scores weights{};
    const auto offsets = multiply_scores<Form, 2>(head, first, weights);
    if constexpr (kModifies<Form>) {
      score_mods(head, first).template share_factors<kIsResident, kOwnsKeys>(shared_weights(head), weights);
    } else {
      Step::weigh(weights, offsets, unit_, [&](int r, int c) HIPATTN_LAMBDA {
        shared_weights(head).run(r, c) = OwnWeights<Scores>{weights}.run(r, c);
        end_slot();
      });
    }
    if constexpr (kHasOneBarrier) head.template land<Interior>();
    lds_sync();
    end_slot();
    clear_hidden_keys<Form>(head, first);

    head.mods.fetch(first + kStreamed, head.next_flags);
    if constexpr (kLoadsTermsLate) head.terms.begin_step(first + kStreamed);
    add_to_second<2>(head, weights);
    if constexpr (kHasOneBarrier) return;
    head.template land<Interior>();
    lds_sync();
  }

  template <class Form, bool Interior = Form::kValue>
  HIPATTN_DEVICE void gradients_step(Head& head, int first) {
    head.template begin_step<Interior>(first);
    auto grads_product = begin_product<Product, Scores>(head.second.template rows<Size>());
    Scores grads = Step::start_of_grads(head.terms);
    const bool has_saturated_row = head.terms.has_saturated_row();
    Scores weights{};
    multiply<1>(grads_product, grads, seconds_, [&]() HIPATTN_LAMBDA {
      if constexpr (kHasOneBarrier) head.template land<Interior>();
      barrier();
      if constexpr (kReadsWeightsEarly) weights = shared_weights(head).read_all();
    });

    clear_hidden_keys<Form>(head, first);
    if constexpr (!kLandsLast) head.template land<Interior>();
    const auto differentiate = [&](const auto& factors) HIPATTN_LAMBDA {
      if constexpr (kModifies<Form>) score_mods(head, first).drop_by_sign(factors, grads);
      Step::subtract_delta(grads, head.terms);
      Step::template differentiate<kModifies<Form>>(grads, head.terms, factors,
                                                    hides_scores<Interior>(head, first), has_saturated_row,
                                                    kModifies<Form> && head.flags.has(kSoftcap));
    };
    if constexpr (kReadsWeightsEarly) {
      differentiate(OwnWeights<Scores>{weights});
    } else {
      differentiate(shared_weights(head));
    }
    add_to_first_and_end<Interior>(head, grads);
  }

  // S as Step::weigh takes it, and the start of the step's loads. Gives the exponents' offsets.
  template <class Form, int Priority, bool Interior = Form::kValue>
  HIPATTN_DEVICE auto multiply_scores(Head& head, int first, Scores& scores) {
    auto product = begin_product<Product, Scores>(head.first.template rows<Size>());
    end_slot();
    // On CDNA, the matrix unit would wait.
    if constexpr (!is_cdna(kFamily)) head.template begin_step<Interior>(first);
    typename Terms::Offsets offsets{};
    const bool has_subtrahend = head.terms.has_subtrahend();
    multiply<Priority>(product, scores, firsts_, [&]() HIPATTN_LAMBDA {
      if constexpr (!kReadsOffsetsLate && !kModifies<Form>) offsets = head.terms.offsets();
    });
    if constexpr (is_cdna(kFamily)) head.template begin_step<Interior>(first);
    if constexpr (kModifies<Form>) return offsets;
    if constexpr (kIsResident) head.mods.cap(scores, head.flags);
    if (HIPATTN_RARELY(has_subtrahend)) Step::subtract(scores, head.terms);
    if (HIPATTN_RARELY(is_edge<Interior>(head, first))) apply_window_mask(head.side.place(first), scores);
    return kReadsOffsetsLate ? head.terms.offsets() : offsets;
  }

  HIPATTN_DEVICE StepScoreMods<Step, Scores, Head> score_mods(Head& head, int first) const {
    return {args_.inputs, head, first, unit_, is_edge<false>(head, first)};
  }

  // Before dS K, where a weight of 0 would not cancel a hidden key's NaN or infinity. At a key that is seen,
  // they have by now reached dS. All wavefronts call it, after the barrier in the middle of a step.
  template <class Form>
  HIPATTN_DEVICE void clear_hidden_keys([[maybe_unused]] const Head& head, [[maybe_unused]] int first) const {
    if constexpr (!kOwnsKeys && kModifies<Form>) {
      if (kIsResident ? !head.flags.has(kHides)
                      : !may_hold_hidden_keys(reread(args_.inputs), owned_, first, head.flags))
        return;
      if constexpr (Role == BackwardRole::both && kBuffers == 2) lds_sync();
      const LdsBytes keys = head.first.columns_bytes();
      clear_non_finite<Type, kThreads>(reinterpret_cast<Element<Type>*>(keys.data),
                                       keys.size / element_bytes(Type), thread_index(),
                                       [](int) HIPATTN_LAMBDA { return true; });
      lds_sync();
    }
  }

  // dV.
  template <int Priority>
  HIPATTN_DEVICE void add_to_second([[maybe_unused]] const Head& head, [[maybe_unused]] Scores& weights) {
    if constexpr (kOwnsKeys) {
      auto product = begin_product<SumsProduct, Sums>(head.second.columns());
      Step::unscale(weights, head.terms);
      sums_.second_scales.apply(weights, sums_.second);
      multiply<Priority>(product, sums_.second, Product::as_operand(weights, nullptr),
                         []() HIPATTN_LAMBDA {});
    }
  }

  // dQ or dK, and the step's last barrier.
  template <bool Interior>
  HIPATTN_DEVICE void add_to_first_and_end(Head& head, Scores& grads) {
    auto product = begin_product<SumsProduct, Sums>(head.first.columns());
    sums_.first_scales.apply(grads, sums_.first);
    multiply<1>(product, sums_.first, Product::as_operand(grads, nullptr), [&]() HIPATTN_LAMBDA {
      if constexpr (kHasOneBarrier) return;
      if constexpr (kOlderHalfStages) set_priority<0>();
      if constexpr (kLandsLast) head.template land<Interior>();
      barrier();
    });
  }

  template <class Of, class Tile, class Right>
  static HIPATTN_DEVICE auto begin_product(const Right& right) {
    return StagedProduct<Of, Tile, Right, kReadsAhead>(right);
  }

  template <int Priority, class Staged, class Tile, class Left, class Work>
  static HIPATTN_DEVICE void multiply(Staged& product, Tile& tile, const Left& left,
                                      const Work& after_reads) {
    set_priority<Priority>();
    product.add_to(tile, left, after_reads);
    set_priority<0>();
  }

  // Within a product, whose rest then goes first.
  static HIPATTN_DEVICE void barrier() {
    set_priority<3>();
    lds_sync();
  }

  // Whether the window or a mask hides any of the wavefront's scores.
  template <bool Interior>
  HIPATTN_DEVICE bool hides_scores(const Head& head, int first) const {
    return is_edge<Interior>(head, first) || head.flags.has(kHides);
  }
  template <bool Interior>
  HIPATTN_DEVICE bool is_edge(const Head& head, int first) const {
    return kIsResident ? head.flags.has(kCutsWindow) : !Interior && !inner_.contains(first);
  }
  HIPATTN_DEVICE SharedWeights<Scores> shared_weights(const Head& head) const {
    return {lds_ + kSharedWeights + head.weights_offset, first_row_};
  }

  const BackwardArgs& args_;
  const Owned& owned_;
  char* lds_;
  int first_row_;
  float unit_;
  Choose<kModifies<EdgeStep>, TileMap<kStreamed, kIsResident>, NoTileMap<kStreamed>> map_;
  Range inner_;  // where the tiles start that each of the wavefront's rows sees whole
  Operand firsts_{}, seconds_{};
  GradientSums<Type, Scores, Sums, kOwnsKeys, Step::kScalesGradOut> sums_;
};

template <DType Type, int Size, int Variant>
class BackwardPipeline {
  static constexpr BackwardPipelineTiles kTiles =
      backward_pipeline_tiles({kFamily, KernelPath::matrix, Type}, Size, Variant);
  static constexpr int kWidth = kTiles.width;
  static constexpr int kRowGroups = kTiles.row_groups();
  static constexpr bool kIsPaired = kTiles.is_paired;
  static constexpr bool kMayBeOrdered =
      has_score_mods(Variant) || edge_tiles_take_score_mods(kFamily, Size, Variant);
  template <BackwardRole Role>
  using Wave = BackwardWave<Type, Size, Variant, Role>;

 public:
  using Args = BackwardArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = kTiles.occupancy;
  static constexpr int kLdsBytes = kTiles.lds_bytes();
  static_assert(kLdsBytes <= lds_limit(kFamily));

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const TileScheduler::Place place = args.order.place_of(workgroup);
    if (place.head >= args.order.heads) return;
    int index = place.head;
    const int slice = args.slices.take_from(index);
    const int group = args.key_heads.take_from(index);
    const int tile = args.tile_at<side_of(Variant) == kKeySide, kMayBeOrdered>(index, group, place.tile);
    const typename Wave<kIsPaired ? BackwardRole::weights : BackwardRole::both>::Owned owned(
        args.inputs, index, group, tile);
    if (owned.written_rows() <= 0) return;

    const int column = kWidth < Size ? slice * kWidth : 0;
    if constexpr (!kIsPaired) {
      Wave<BackwardRole::both>::run(args, owned, column, lds);
    } else if (wave_index() < kRowGroups) {
      Wave<BackwardRole::weights>::run(args, owned, column, lds);
    } else {
      Wave<BackwardRole::gradients>::run(args, owned, column, lds);
    }
  }
};

// No plan chooses it for a target that lacks this pipeline. There, it compiles as the smallest kernel of
// backward.h.
template <DType Type, KernelPath Path, int Size, int Variant>
struct AttentionBackwardPipeline
    : Choose<has_backward_pipeline({kFamily, Path, Type}, Size), BackwardPipeline<Type, Size, Variant>,
             AttentionBackward<Type, Path, 32, kQuerySide>> {};

}  // namespace hipattn::kernels

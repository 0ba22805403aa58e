// A wavefront's masks, biases, softcap and dropout, in the two ways that a main loop can hold them. Both give
// the same scores, but for the last bits of a softcap. A loop calls
//
//   fetch(first, flags)                       a step ahead
//   cap(scores, flags)
//   bias(scores, first, flags)                and then applies the window
//   dropout()
//
// `Owned` is a QueryTile or a KeyTile, and `head` that of the queries which stream past the latter.
#pragma once

#include "hip/attention/dropout.h"
#include "hip/attention/key_tile.h"
#include "hip/attention/mask_tile.h"

namespace hipattn::kernels {

// Holds no register between steps, and reads the mask element by element.
template <class Scores, class Owned>
class LeanScoreMods {
 public:
  HIPATTN_DEVICE LeanScoreMods(const AttentionArgs& args, const Owned& owned, int first_row, int head = 0,
                               char* /*lds*/ = nullptr)
      : args_(args), owned_(owned), first_row_(first_row), head_(head) {}

  HIPATTN_DEVICE void fetch(int /*first*/, TileFlags /*flags*/) {}

  HIPATTN_DEVICE void cap(Scores& scores, TileFlags /*flags*/) const { scale_and_cap(reread(args_), scores); }

  HIPATTN_DEVICE void bias(Scores& scores, int first, TileFlags flags) const {
    const AttentionArgs& args = reread(args_);
    const Sequence& sequence = owned_.sequence();
    const PlaceIn<Owned, Scores> place(args, owned_, first_row_, first, head_);
    if (!flags.has(kShowsWave)) return hide_all(scores);
    if (flags.has(kAlibi)) {
      add_alibi(sequence, place, scores,
                [&](int r) HIPATTN_LAMBDA { return args.alibi_slopes.at(sequence.index, place.head(r, 0)); });
    }
    if (flags.has(kReadsMask)) apply_mask(args.mask, sequence, place, scores);
    if (flags.has(kCutsBlocks)) apply_block_mask(args.block_mask, sequence, place, scores);
  }

  HIPATTN_DEVICE Dropout<Scores, Owned> dropout() const {
    return {reread(args_).dropout, owned_, first_row_, head_};
  }

 private:
  const AttentionArgs& args_;
  const Owned& owned_;
  int first_row_, head_;
};

// Keeps what belongs to its rows, and prefetches the mask. The host gives it no softcap past
// kModerateSoftcap, and no 16-bit mask of another type than q's. Its flags are those of a TileMap that always
// looks. Without `KeepsRows`, it works out its rows' slopes and dropout words in each step.
template <DType Type, class Scores, class Owned, bool KeepsRows = true>
class ResidentScoreMods {
  static constexpr int kSlopes = Owned::kOwnsKeys ? 1 : Scores::kRowSlots;

 public:
  HIPATTN_DEVICE ResidentScoreMods(const AttentionArgs& args, const Owned& owned, int first_row, int head,
                                   char* lds)
      : args_(args),
        owned_(owned),
        first_row_(first_row),
        head_(head),
        scale_(args.scale),
        softcap_(args.softcap),
        cap_exponent_(args.cap_exponent),
        mask_(args, owned, first_row, head, lds) {
    if constexpr (!KeepsRows) return;
    if (args.has(kDrops)) dropout_ = {args.dropout, owned, first_row, head};
    if (!args.has(kAlibi)) return;
    HIPATTN_UNROLL
    for (int r = 0; r < kSlopes; ++r) slopes_[r] = load_slope(args, r);
  }

  HIPATTN_DEVICE void fetch(int first, TileFlags flags) {
    if (flags.unusual(kReadsMask | kGathersMask) == kReadsMask) mask_.fetch(first, flags);
  }

  HIPATTN_DEVICE void cap(Scores& scores, TileFlags flags) const {
    if (HIPATTN_RARELY(flags.has(kSoftcap))) {
      cap_moderately(scores, softcap_, cap_exponent_);
    } else if (HIPATTN_RARELY(flags.has(kScalesFirst))) {
      scores.for_each([&](float& s, int, int) HIPATTN_LAMBDA { s = unpaired(s * scale_); });
    }
  }

  HIPATTN_DEVICE void bias(Scores& scores, int first, TileFlags flags) {
    const Sequence& sequence = owned_.sequence();
    if (HIPATTN_RARELY(flags.has(kAlibi)))
      add_alibi(sequence, place(first), scores, [&](int r) HIPATTN_LAMBDA {
        return KeepsRows ? slopes_[r % kSlopes] : load_slope(reread(args_), r);
      });
    bool applies_tile = flags.has(kReadsMask);
    if (HIPATTN_RARELY(flags.has(kGathersMask))) {
      const HeadsView& mask = reread(args_.mask);
      applies_tile = mask.dtype != DType::f32;
      if (applies_tile) {
        mask_.gather(first, flags);
      } else {
        add_float_mask(mask, sequence, place(first), scores);
      }
    }
    if (applies_tile) mask_.apply(scores, flags);
    if (HIPATTN_RARELY(flags.unusual(kShowsWave | kCutsBlocks) != 0)) {
      if (flags.has(kCutsBlocks)) {
        apply_block_mask(reread(args_.block_mask), sequence, place(first), scores);
      } else {
        hide_all(scores);
      }
    }
  }

  HIPATTN_DEVICE Dropout<Scores, Owned> dropout() const {
    // gfx11's compiler would keep the threshold in a VGPR through every other loop.
    if constexpr (KeepsRows && kFamily == Family::rdna3)
      return dropout_.with_threshold(reread(args_.dropout).threshold);
    if constexpr (KeepsRows) return dropout_;
    return {reread(args_).dropout, owned_, first_row_, head_};
  }

 private:
  HIPATTN_DEVICE float load_slope(const AttentionArgs& args, int r) const {
    return args.alibi_slopes.at(owned_.sequence().index, place(0).head(r, 0));
  }
  HIPATTN_DEVICE PlaceIn<Owned, Scores> place(int first) const {
    return {reread(args_), owned_, first_row_, first, head_};
  }

  const AttentionArgs& args_;
  const Owned& owned_;
  int first_row_, head_;
  HotArgument<float> scale_, softcap_, cap_exponent_;
  MaskTile<Type, Scores, Owned> mask_;
  Dropout<Scores, Owned> dropout_;
  float slopes_[kSlopes] = {};
};

}  // namespace hipattn::kernels

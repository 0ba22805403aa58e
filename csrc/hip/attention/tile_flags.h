// What a step does to its tile of scores, in one word.
//
// Tested at run time, its twenty or so branches take a third of a step's time. So the score-mod kernels
// compile a loop for each StepForm, in which the compiler knows nearly all of the word.
#pragma once

#include "hip/attention/mask_map_args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// The low byte, which may claim too much. ScoreRules follow it.
enum TileFlag : uint32_t {
  // The same in all of a workgroup's wavefronts.
  kShows = kShowsKeys,
  kHides = kHidesKeys,  // a mask may hide some score, or the window some key from all rows
  // For one wavefront, or for several that must take the same StepForm.
  kShowsWave = 4,
  kCutsWindow = 8,
  kCutsBlocks = 16,
  kReadsMask = 32,
  kReadsBools = 64,
  kGathersMask = 128,  // which a MaskTile can't prefetch
};
inline constexpr uint32_t kPlainTile = kShows | kShowsWave;
inline constexpr uint32_t kTileByte = 255;

struct TileFlags {
  uint32_t bits = kPlainTile;

  // For a kernel that has not looked.
  static HIPATTN_DEVICE TileFlags unknown(const AttentionArgs& args) {
    return {kPlainTile | args.rules | (args.mask.data != nullptr ? kReadsMask : 0) |
            (args.block_mask.data != nullptr ? kCutsBlocks : 0)};
  }

  HIPATTN_DEVICE bool has(uint32_t any_of) const { return (bits & any_of) != 0; }
  // Those that differ from a plain tile's.
  HIPATTN_DEVICE uint32_t unusual(uint32_t among) const { return (bits ^ kPlainTile) & among; }
  HIPATTN_DEVICE TileFlags unless(bool is_absent) const { return {is_absent ? 0 : bits}; }
};

// A step for the tiles that have the flags `Always`, and no others but `Maybe`.
template <uint32_t Always, uint32_t Maybe = 0>
struct StepForm {
  static constexpr bool kValue = Always != 0;  // it is interior, as in TileRange
  static constexpr bool kModifies = ((Always | Maybe) & ~(kPlainTile | kScalesFirst | kCutsWindow)) != 0;

  static HIPATTN_DEVICE bool takes(TileFlags flags) { return (flags.bits & ~Maybe) == Always; }
  static HIPATTN_DEVICE TileFlags known(TileFlags flags) { return {Always | (flags.bits & Maybe)}; }
};

using EdgeStep = StepForm<0, ~0U>;
using PlainStep = StepForm<kPlainTile>;
using UnmaskedStep = StepForm<kPlainTile, kCutsWindow | kScalesFirst>;

// Calls `use(form)` with the interior form that takes `flags`, and says whether there is one.
template <class Use>
HIPATTN_DEVICE bool with_interior_form(TileFlags flags, const Use& use) {
  const auto tries = [&](auto form) HIPATTN_LAMBDA {
    if (!form.takes(flags)) return false;
    use(form);
    return true;
  };
  constexpr uint32_t kScaled = kPlainTile | kScalesFirst;
  return tries(UnmaskedStep{}) || tries(StepForm<kPlainTile | kDrops, kCutsWindow | kScalesFirst>{}) ||
         tries(StepForm<kScaled | kReadsMask, kCutsWindow | kDrops>{}) ||
         tries(StepForm<kShows | kHides,
                        kShowsWave | kCutsWindow | kScalesFirst | kReadsMask | kReadsBools>{}) ||
         tries(StepForm<kScaled | kSoftcap, kCutsWindow>{}) ||
         tries(StepForm<kScaled | kAlibi | kFineBias, kCutsWindow>{});
}

}  // namespace hipattn::kernels

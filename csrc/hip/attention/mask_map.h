// Maps a mask: the BlockContents of each block of 64 queries and keys. Type, size and variant mean nothing to
// it.
//
// A wavefront takes a block, a batch of rows at a time, and stops once more could tell it nothing. It uses no
// LDS.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/mask_map_args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
class AttentionMaskMap {
 public:
  using Args = MaskMapArgs;
  static constexpr int kThreads = kMapThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const int block = static_cast<int>(workgroup) * (kThreads / kWaveSize) + wave_index();
    if (block >= args.blocks) return;
    const DType dtype = args.mask.dtype;
    const uint32_t contents = dtype == DType::boolean ? survey<DType::boolean>(args, block, 0)
                              : dtype == DType::f32
                                  ? survey<DType::f32>(args, block, 0xff800000)
                                  : survey<DType::f16>(args, block, dtype == DType::f16 ? 0xfc00 : 0xff80);
    if (lane_index() == 0) args.map[block] = static_cast<uint8_t>(contents);
  }

 private:
  // Only the width of `Type` counts. `hidden` has the bits of an element that hides its key.
  template <DType Type>
  static HIPATTN_DEVICE uint32_t survey(const Args& args, int block, uint32_t hidden) {
    return args.has_whole_chunks ? survey_runs<Type, kChunkLength<Type>, 8>(args, block, hidden)
                                 : survey_runs<Type, 1, 16>(args, block, hidden);
  }

  // Each lane has `Loads` runs of `Length` elements in flight.
  template <DType Type, int Length, int Loads>
  static HIPATTN_DEVICE uint32_t survey_runs(const Args& args, int index, uint32_t hidden) {
    constexpr unsigned kRunsInRow = kMapBlock / Length;
    const HeadsView& mask = args.mask;
    const int first_key = args.key_blocks.take_from(index) * kMapBlock;
    const int first_query = args.row_blocks.take_from(index) * kMapBlock;
    const int head = args.heads.take_from(index);
    const auto* data = static_cast<const Element<Type>*>(mask.data) + mask.offset(index, 0, head);
    const unsigned runs = min_of(kMapBlock, args.queries - first_query) * kRunsInRow;

    uint32_t contents = 0;
    HIPATTN_NO_UNROLL
    for (unsigned first = 0; first < runs; first += Loads * kWaveSize) {
      Run<Type, Length> loaded[Loads];
      HIPATTN_UNROLL
      for (int load = 0; load < Loads; ++load) {
        // What lies outside repeats a load from inside.
        const unsigned run = min_of<unsigned>(first + load * kWaveSize + lane_index(), runs - 1);
        const int key = min_of<int>(first_key + run % kRunsInRow * Length, args.keys - Length);
        const auto* address =
            data + mask.offset(0, first_query + run / kRunsInRow, 0) + key * mask.column_stride;
        if constexpr (Length == 1) {
          loaded[load].word[0] = *address;
        } else {
          loaded[load] = Run<Type, Length>::load(address);
        }
      }
      bool shows = false, hides = false, biases = false;
      HIPATTN_UNROLL
      for (const Run<Type, Length>& run : loaded) {
        HIPATTN_UNROLL
        for (int e = 0; e < Length; ++e) {
          const uint32_t bits = whole_word(run[e]);
          shows |= bits != hidden;
          hides |= bits == hidden;
          biases |= Type != DType::boolean && bits != hidden && bits != 0;
        }
      }
      contents |= (any_lane(shows) ? kShowsKeys : 0) | (any_lane(hides) ? kHidesKeys : 0) |
                  (any_lane(biases) ? kBiasesKeys : 0);
      const uint32_t enough = kHidesKeys | (args.stops_at_bias ? kBiasesKeys : 0);
      if ((contents & kShowsKeys) != 0 && (contents & enough) != 0) return kAnyContents;
    }
    return contents;
  }
};

}  // namespace hipattn::kernels

// Adds the bias to a consumer warpgroup's sums, rounds them and writes them, by way of LDS.
#pragma once

#include "hopper/common/ring.h"
#include "hopper/conv1x1/operands.h"

namespace hipattn::kernels {

// A lane's share of `Count` filters, rounded. Each 16 of them lie as store_matrices takes them: the first 8
// for the lane's two pixels, and then the other 8.
template <int Count>
struct RoundedPart {
  uint32_t words[Count / 16][4];
};

template <DType Type, int Width>
class GroupOutput {
  static constexpr int kBiasesInThread = ceil_div(Width + kExtraFilters, kGroupThreads);

 public:
  using Sums = Accumulator<WarpgroupProduct<Type>, 16, Width>;
  using ExtraSums = Accumulator<WarpgroupProduct<Type>, 16, kExtraFilters>;
  static constexpr int kBiasBytes = 4 * (Width + kExtraFilters);

  // Make it before the products, so that the bias loads during them. `lds` has room for both groups' biases.
  HIPATTN_DEVICE GroupOutput(const HopperGemmArgs& args, char* lds, int group, int first_filter, int filters)
      : shared_biases_(reinterpret_cast<float*>(lds + group * kBiasBytes)), group_(group), filters_(filters) {
    HIPATTN_UNROLL
    for (int i = 0; i < kBiasesInThread; ++i) {
      const int filter = i * kGroupThreads + thread_in_group();
      if (args.bias_index != Index::neither && filter < filters) {
        biases_[i] = static_cast<const Element<Type>*>(args.bias)[(first_filter + filter) * args.bias_stride];
      }
    }
  }

  // `writer` stages each part in LDS, and then copies it out.
  template <class Writer>
  HIPATTN_DEVICE void store_in_parts(const Sums& sums, const ExtraSums& extra, const Writer& writer) const {
    const float* biases = share_biases();
    HIPATTN_NO_UNROLL
    for (int done = 0; done < filters_; done += kPartSide) {
      group_sync();
      HIPATTN_UNROLL
      for (int first = 0; first < Width; first += kPartSide) {
        if (done == first) writer.stage(round<kPartSide>(sums, first, biases + first));
      }
      if (done == Width) writer.stage(round<kExtraFilters>(extra, 0, biases + Width));
      group_sync();
      writer.copy_out(done, filters_ - done);
    }
  }

  // For filters that run in whole chunks. Each wave stages its 16 rows, which leave during the next tile's
  // products. Call wait_for_bulk_stores after the last tile.
  HIPATTN_DEVICE void store_rows(const HopperGemmArgs& args, const Sums& sums, const ExtraSums& extra,
                                 char* lds, int first_pixel, int first_filter) const {
    const int row = thread_in_group() / kWaveSize * 16 + lane_index() % 16;
    const uint32_t staged = lds_address(lds) + (group_ * kGroupPixels + row) * args.plan.output_row_bytes;
    const auto stage = [&](const auto& part, int first) HIPATTN_LAMBDA {
      uint32_t address = staged + lane_index() / 16 * kChunkBytes + first * element_bytes(Type);
      HIPATTN_UNROLL
      for (const auto& words : part.words) {
        store_matrices<false>(address, words);
        address += 2 * kChunkBytes;
      }
    };
    char* to = args.out.data + args.out.offset(first_pixel + row, first_filter);
    const float* biases = share_biases();
    wait_for_bulk_stores();
    group_sync();
    HIPATTN_UNROLL
    for (int first = 0; first < Width; first += kPartSide)
      stage(round<kPartSide>(sums, first, biases + first), first);
    if (filters_ > Width) stage(round<kExtraFilters>(extra, 0, biases + Width), Width);
    fence_async_proxy();
    group_sync();
    if (lane_index() < 16 && first_pixel + row < args.rows)
      store_in_bulk(to, staged, filters_ * element_bytes(Type));
  }

 private:
  HIPATTN_DEVICE void group_sync() const { named_barrier_sync<kGroupThreads>(1 + group_); }

  // Returns the place of the lane's first. They can be read after a barrier.
  HIPATTN_DEVICE const float* share_biases() const {
    HIPATTN_UNROLL
    for (int i = 0; i < kBiasesInThread; ++i) {
      const int filter = i * kGroupThreads + thread_in_group();
      if (filter < Width + kExtraFilters) shared_biases_[filter] = to_float<Type>(biases_[i]);
    }
    return shared_biases_ + recomputed(Sums::column(0));
  }

  template <int Count, class Tile>
  static HIPATTN_DEVICE RoundedPart<Count> round(const Tile& sums, int first, const float* biases) {
    RoundedPart<Count> part;
    HIPATTN_UNROLL
    for (int c = 0; c < Count / 4; c += 2) {
      const auto bias = Run<DType::f32, 2>::load(reinterpret_cast<const uint32_t*>(biases) + 4 * c);
      HIPATTN_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float* pair = &sums.at[r][first / 4 + c];
        part.words[c / 4][c % 4 + r] =
            pack<Type>(pair[0] + bit_cast<float>(bias.word[0]), pair[1] + bit_cast<float>(bias.word[1]));
      }
    }
    return part;
  }

  float* shared_biases_;
  int group_, filters_;
  uint32_t biases_[kBiasesInThread] = {};
};

}  // namespace hipattn::kernels

// The forward's main loop for decode, which waits on memory and has few rows.
//
// A workgroup takes 16 packed query rows. Its wavefronts take steps of keys in turn, with no barrier, and
// each keeps its own softmax and output until the end. K and V go from the cache to fragments in slices of
// `depth` columns (cache_slices.h). As soon as a slice is used, the one `stages` later starts to load.
//
//   LDS    Q [16, Size], in the order of K's depth; at the end, floats [16, Size] in which the outputs add up
//          RowSums [waves, 16]
//          each wavefront's KeyOffsets
#pragma once

#include "hip/arch/lds_sync.h"
#include "hip/arch/schedule.h"
#include "hip/attention/cache_slices.h"
#include "hip/attention/forward_place.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/key_offsets.h"
#include "hip/attention/masking.h"
#include "hip/attention/row_result.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class DecodeForward {
  using Product = MatrixProduct<Type>;
  static constexpr ForwardTiles kTiles = forward_tiles(Product::kKind, Size, Variant);
  static constexpr DType kStored = cache_type(Variant, Type);
  static constexpr int kRows = kTiles.rows();
  static constexpr int kWaves = kTiles.waves;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kRoundKeys = kTiles.keys;
  static constexpr int kKeys = kRoundKeys / kWaves;  // of a step
  static constexpr int kWidth = kTiles.depth;
  static constexpr int kSlices = Size / kWidth;
  static constexpr int kAhead = kTiles.stages;
  static constexpr int kPitch = kTiles.decode_pitch();
  static constexpr int kSums = kTiles.decode_sums();
  static constexpr int kOffsets = kTiles.decode_offsets();
  static_assert(kRows == 16 && kKeys <= kWaveSize && kAhead <= 2 * kSlices);

  using Queries = QueryTile<kRows>;
  using QueriesTile = LdsTile<Product, kRows, Size, Sum::over_columns>;
  using Scores = Accumulator<Product, kRows, kKeys>;
  using Out = Accumulator<Product, kRows, kWidth>;
  using Keys = KeySlice<Type, kStored, kKeys, kWidth>;
  using Values = ValueSlice<Type, kStored, kKeys, kWidth>;
  using Offsets = KeyOffsets<kKeys, kRoundKeys>;
  static_assert(QueriesTile::kBytes <= kSums);

  // Only those in flight are live.
  struct Slices {
    Keys keys[kSlices];
    Values values[kSlices];
  };

 public:
  HIPATTN_DEVICE DecodeForward(const AttentionArgs& args, const Queries& queries, int /*first_value*/,
                               char* lds)
      : args_(args),
        queries_(queries),
        lds_(lds),
        wave_(wave_index()),
        k_(head_in_cache(args.k, queries.key_head())),
        v_(head_in_cache(args.v, queries.key_head())),
        unmasked_(queries.visible_to_all(0, kRows)),
        offsets_(args, queries.sequence().keys, lane_index() % kKeys,
                 lds + kOffsets + wave_ * Offsets::kBytes),
        softmax_(args) {}

  HIPATTN_DEVICE void invalidate() { softmax_.invalidate(); }

  // The rows of K and V are whole, aligned chunks unless `whole_keys` is 0.
  HIPATTN_DEVICE void attend(const TileRange<kRoundKeys>& tiles, int whole_keys) {
    const Range keys{tiles.first() + wave_ * kKeys, min_of(tiles.end(), length())};
    offsets_.end_at(keys.end);  // the last step's loads for a next one then stay in the caches
    offsets_.look_up(keys.begin);
    load_rows();
    if (whole_keys > 0) {
      stream<true>(keys);
    } else {
      stream<false>(keys);
    }
    if (any_lane(lacks_page_)) invalidate();
  }

  HIPATTN_DEVICE void store(const ForwardArgs& args, const Split& split) {
    add_up_waves();
    const int units = min_of(kRows, queries_.written_rows()) * (Size / 4);
    HIPATTN_NO_UNROLL
    for (int unit = thread_index(); unit < units; unit += kThreads)
      store_columns(args, split, unit / (Size / 4), unit % (Size / 4) * 4);
  }

 private:
  HIPATTN_DEVICE int length() const { return queries_.sequence().keys.length; }

  // The barrier for Q comes after K's first loads.
  HIPATTN_DEVICE void load_rows() {
    const int sequence = queries_.sequence().index;
    if constexpr (is_fp8(kStored)) {
      k_descale_ = descale_of(args_.k_descale, sequence, queries_.key_head());
      v_descale_ = descale_of(args_.v_descale, sequence, queries_.key_head());
    }
    if (args_.has(kAlibi)) {
      HIPATTN_UNROLL
      for (int r = 0; r < Scores::kRowSlots; ++r)
        slopes_[r] = args_.alibi_slopes.at(sequence, queries_.at(Scores::row(r)).head);
    }
    constexpr int kThreadsInRow = kThreads / kRows;
    const int row = thread_index() / kThreadsInRow,
              first = thread_index() % kThreadsInRow * kChunkLength<Type>;
    const auto source = queries_.template source<Type>(args_.q, 0, args_.head_size);
    const bool is_whole = source.has_whole_chunks(Size);
    const QueriesTile tile(lds_);
    HIPATTN_NO_UNROLL
    for (int column = first; column < Size; column += kThreadsInRow * kChunkLength<Type>) {
      const Chunk<Type> chunk = is_whole && row < source.rows && column < source.columns
                                    ? Chunk<Type>::load(source.row_address(row) + column)
                                    : source.gather(row, column);
      HIPATTN_UNROLL
      for (int w = 0; w < 4; ++w)
        Run<Type, 2>{chunk.word[w]}.store(tile.row_major(row, Keys::depth_of(column + 2 * w)));
    }
  }

  // Of slices that count through K and then V.
  HIPATTN_DEVICE CacheRows rows_of(int slice, int first_key) const {
    const bool is_value = slice >= kSlices;
    return {is_value ? v_ : k_, Offsets::in_tile(offsets_.of(is_value), first_key), length() - first_key,
            slice % kSlices * kWidth, is_value ? value_size_ : head_size_};
  }

  // Makes the offsets of a step's keys readable. The step's own must have been looked up.
  HIPATTN_DEVICE void locate(int first_key) {
    wave_sync();
    lacks_page_ |= !offsets_.publish(first_key);
    offsets_.look_up(first_key + kRoundKeys);
    wave_sync();
  }

  // `slice` counts on through the next step.
  HIPATTN_DEVICE void fetch(Slices& slices, int slice, int first_key) const {
    const int own = slice % (2 * kSlices);
    const CacheRows rows = rows_of(own, slice == own ? first_key : first_key + kRoundKeys);
    end_batch_of_loads();
    if (own < kSlices) {
      slices.keys[own].pieces.fetch(rows);
    } else {
      slices.values[own - kSlices].pieces.fetch(rows);
    }
    end_batch_of_loads();
  }

  template <bool Fetches, class Pieces>
  HIPATTN_DEVICE void await(Pieces& pieces, int slice, int first_key) const {
    const CacheRows rows = rows_of(slice, first_key);
    const bool is_value = slice >= kSlices;
    if constexpr (!Fetches) {
      pieces.gather(rows, is_value ? args_.v.column_stride : args_.k.column_stride);
    } else if (HIPATTN_RARELY(is_value ? rows.keys < kKeys : rows.columns < rows.first_column + kWidth)) {
      pieces.trim(rows);
    }
  }

  template <bool Fetches>
  HIPATTN_DEVICE void stream(Range keys) {
    Slices slices;
    locate(keys.begin);
    if constexpr (Fetches) {
      for_each_slot<0, kAhead>([&](int slice) HIPATTN_LAMBDA { fetch(slices, slice, keys.begin); });
    }
    lds_sync();
    HIPATTN_NO_UNROLL
    for (int first_key = keys.begin; first_key < keys.end; first_key += kRoundKeys)
      step<Fetches>(slices, first_key);
  }

  template <bool Fetches>
  HIPATTN_DEVICE void step(Slices& slices, int first_key) {
    locate(first_key + kRoundKeys);
    Scores scores{};
    for_each_slot<0, kSlices>([&](int slice) HIPATTN_LAMBDA {
      await<Fetches>(slices.keys[slice].pieces, slice, first_key);
      slices.keys[slice].multiply(scores, QueriesTile(lds_).rows_from().from(0, slice * kWidth));
      if constexpr (Fetches) fetch(slices, slice + kAhead, first_key);
    });
    modify_scores(scores, first_key);
    const auto factors = softmax_.raise_maxima(scores);
    HIPATTN_UNROLL
    for (Out& out : out_) factors.apply_to(out);
    softmax_.weigh(scores, factors);
    const auto weights = Product::as_operand(scores, nullptr);
    for_each_slot<0, kSlices>([&](int slice) HIPATTN_LAMBDA {
      await<Fetches>(slices.values[slice].pieces, kSlices + slice, first_key);
      slices.values[slice].multiply(out_[slice], weights);
      if constexpr (Fetches) fetch(slices, kSlices + slice + kAhead, first_key);
    });
  }

  HIPATTN_DEVICE void modify_scores(Scores& scores, int first_key) const {
    if constexpr (is_fp8(kStored))
      scores.for_each([&](float& score, int, int) HIPATTN_LAMBDA { score *= k_descale_; });
    if (!HIPATTN_RARELY((rules_ & kScalesFirst) != 0 || !unmasked_.covers(first_key, kKeys))) return;
    const AttentionArgs& args = reread(args_);
    const QueriesByKeys<Scores> place(args, queries_, 0, first_key);
    scale_and_cap(args, scores);
    if (args.has(kAlibi))
      add_alibi(queries_.sequence(), place, scores, [&](int r) HIPATTN_LAMBDA { return slopes_[r]; });
    apply_window_mask(place, scores);
  }

  HIPATTN_DEVICE RowSums* sums_of(int wave) const {
    return reinterpret_cast<RowSums*>(lds_ + kSums) + wave * kRows;
  }
  HIPATTN_DEVICE float* out_of(int row) const { return reinterpret_cast<float*>(lds_) + row * kPitch; }

  HIPATTN_DEVICE float largest_max(int row) const {
    float max = kLowest;
    HIPATTN_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) max = larger(max, sums_of(wave)[row].max);
    return max;
  }
  HIPATTN_DEVICE float share_of(int wave, int row, float max) const {
    return fast_exp2((sums_of(wave)[row].max - max) * (args_.logit_unit() * kLog2OfE));
  }

  // In a fixed order.
  HIPATTN_DEVICE void add_up_waves() {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const RowSums total = softmax_.total(r);
      if (Scores::leads_row()) sums_of(wave_)[Scores::row(r)] = total;
    }
    workgroup_sync();
    HIPATTN_NO_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      HIPATTN_UNROLL
      for (int r = 0; r < Scores::kRowSlots; ++r) {
        const int row = Scores::row(r);
        if (wave != wave_ || row >= queries_.real_rows()) continue;
        const float share = share_of(wave, row, largest_max(row)) * v_descale_;
        HIPATTN_UNROLL
        for (int index = 0; index < kSlices * Out::kColumnSlots; ++index) {
          const int slice = index / Out::kColumnSlots, c = index % Out::kColumnSlots;
          float& sum = out_of(row)[slice * kWidth + Out::column(c)];
          const float earlier = sum;
          sum = fused_multiply_add(out_[slice].at[r][c], share, wave == 0 ? 0 : earlier);
        }
      }
      workgroup_sync();
    }
  }

  HIPATTN_DEVICE void store_columns(const ForwardArgs& args, const Split& split, int row, int column) const {
    RowSums sums{kLowest, 0};
    float values[4] = {};
    if (row < queries_.real_rows()) {
      sums.max = largest_max(row);
      HIPATTN_UNROLL
      for (int wave = 0; wave < kWaves; ++wave)
        sums.sum = fused_multiply_add(sums_of(wave)[row].sum, share_of(wave, row, sums.max), sums.sum);
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) values[e] = out_of(row)[Values::column_of(column + e)];
    }
    const QueryRow query = queries_.at(row);
    const Tokens& tokens = queries_.sequence().queries;
    if (split.count.value == 1)
      return store_finished_columns<Type>(args, tokens.batch, tokens.first + query.position, query.head,
                                          column, sums, values);
    const int64_t index = split.first_partial + int64_t{query.position} * args.inputs.heads + query.head;
    if (column == 0) args.partial_sums[index] = sums;
    if (column < args.partial_pitch)
      round_run<DType::f32, 4>(values).store(reinterpret_cast<uint32_t*>(args.partial_out) +
                                             index * args.partial_pitch + column);
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  char* lds_;
  int wave_;
  const char *k_, *v_;
  Range unmasked_;  // the keys that every row sees
  HotArgument<int> head_size_ = args_.head_size, value_size_ = args_.value_size;
  HotArgument<uint32_t> rules_ = args_.rules;
  Offsets offsets_;
  bool lacks_page_ = false;
  float k_descale_ = 1, v_descale_ = 1;
  float slopes_[Scores::kRowSlots] = {};
  OnlineSoftmax<Type, Scores> softmax_;
  Out out_[kSlices] = {};
};

}  // namespace hipattn::kernels

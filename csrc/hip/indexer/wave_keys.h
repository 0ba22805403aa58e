// The keys that one wavefront multiplies with every token of its workgroup. No other wavefront touches them.
//
//   keys.begin({offsets, columns});
//   keys.finish();
//   keys.with_slice(slice, [](const auto& operand) { ... });
//
// With kPrefetches, the next `begin` may follow `finish` at once, and overlaps the products.
#pragma once

#include "hip/arch/hints.h"
#include "hip/indexer/packed_keys.h"
#include "hip/indexer/traits.h"

namespace hipattn::kernels {

struct LocatedKeys {
  const int64_t* offsets;  // where in k each of the wavefront's keys lies, or its PackedKeyPlace
  int columns;             // the head size, or 0 to read nothing
};

// `rows` keys from `first_row`, from the column `depth` on.
template <DType Stored>
HIPATTN_DEVICE auto key_source(const IndexerScoresArgs& args, LocatedKeys keys, int first_row, int rows,
                               int depth) {
  const int64_t* offsets = keys.offsets + first_row;
  const Strided<3>& k = args.keys.k;
  const auto* first = static_cast<const Element<Stored>*>(k.data) + depth * k.stride[2];
  return tile_source<Stored>([=](int row) HIPATTN_LAMBDA { return first + offsets[row]; }, rows,
                             keys.columns - depth, k.stride[2], k.access);
}

// Whether the keys are read through packed_keys.h.
template <class Traits>
HIPATTN_DEVICE bool is_packed(const IndexerScoresArgs& args) {
  return Traits::kTakesPackedKeys && (args.keys.is_packed || args.keys.is_shuffled);
}

// The pipeline's shuffled pages are contiguous, so it loads each 16 columns as a whole.
template <class Traits>
HIPATTN_DEVICE bool has_shuffled_chunks(const IndexerScoresArgs& args) {
  return Traits::kTakesShuffledChunks && args.keys.is_shuffled;
}

// Calls `use` with the like of key_source for a packed cache.
template <class Traits, class Use>
HIPATTN_DEVICE void with_packed_source(const IndexerScoresArgs& args, LocatedKeys keys, int first_row,
                                       int depth, const Use& use) {
  if constexpr (Traits::kTakesPackedKeys) {
    const KeyArgs& cache = reread(args).keys;
    if (cache.has_aligned_words) {
      use(PackedKeySource<Traits::kStored, uint32_t>{cache, keys.offsets + first_row, depth, keys.columns});
    } else {
      use(PackedKeySource<Traits::kStored, uint8_t>{cache, keys.offsets + first_row, depth, keys.columns});
    }
  }
}

// Registers can't be indexed at run time, so each slice gets its own copy of the product.
template <class Operand, int Slices, class Use>
HIPATTN_DEVICE void use_held_slice(const Operand (&held)[Slices], int slice, const Use& use) {
  HIPATTN_UNROLL
  for (int s = 0; s < Slices; ++s) {
    if (Slices == 1 || s == slice) use(held[s]);
  }
}

// AMD's matrix families read their fragments straight from memory, because their LDS is small.
template <class Traits>
class KeysInRegisters {
  using Product = typename Traits::Product;
  using Held = typename Product::template Held<Traits::kWaveKeys, Traits::kStepDepth>;
  // AMD's wide loads need only aligned words, which is all that aiter's pages of one key and its scale have.
  using Staged = StoredChunk<Traits::kType, Traits::kStored, true>;

 public:
  static constexpr bool kPrefetches = false;

  HIPATTN_DEVICE KeysInRegisters(const IndexerScoresArgs& args, char* /*lds*/) : args_(args) {}

  HIPATTN_DEVICE void begin(LocatedKeys keys) {
    auto source = key_source<Traits::kStored>(args_, keys, 0, Traits::kWaveKeys, 0);
    if (args_.keys.has_aligned_words) source.access = Access::chunks;
    const DType format = args_.keys.k.dtype;
    const auto gather = [&](const auto& from) HIPATTN_LAMBDA {
      load([&](int row, int depth)
               HIPATTN_LAMBDA { return Staged::gather(from, row, recomputed(depth)).convert(format); });
    };
    if (is_packed<Traits>(args_)) {
      with_packed_source<Traits>(args_, keys, 0, 0, gather);
    } else if (Staged::can_load(source, Traits::kSlices * Traits::kStepDepth)) {
      // Apart, so that the offsets of either's loads are constants.
      const auto load_chunks = [&](bool is_shuffled) HIPATTN_LAMBDA {
        load([&](int row, int depth) HIPATTN_LAMBDA {
          return Staged::load(source, row, depth, is_shuffled).convert(format, depth < source.columns);
        });
      };
      if (has_shuffled_chunks<Traits>(args_)) return load_chunks(true);
      load_chunks(false);
    } else if constexpr (Traits::kTiles.is_pipelined) {  // its keys are aligned, so a page is missing
      load([](int /*row*/, int /*depth*/) HIPATTN_LAMBDA { return Chunk<Traits::kType>{}; });
    } else {
      gather(source);
    }
  }
  HIPATTN_DEVICE void finish() {}

  template <class Use>
  HIPATTN_DEVICE void with_slice(int slice, const Use& use) const {
    use_held_slice(held_, slice, use);
  }

 private:
  template <class Read>
  HIPATTN_DEVICE void load(const Read& read) {
    // The fp8 atom counts depth in pairs.
    constexpr int kDepthUnit = is_fp8(Traits::kType) ? 2 : 1;
    using Words = Chunk<is_fp8(Traits::kType) ? DType::f16 : Traits::kType>;
    // Otherwise each load's offset is computed before the loop over tiles, and keeps a register.
    const int zero = recomputed(0);
    HIPATTN_UNROLL
    for (int s = 0; s < Traits::kSlices; ++s) {
      held_[s] = Product::template hold<Traits::kWaveKeys, Traits::kStepDepth>(
          [&](int block, int span) HIPATTN_LAMBDA {
            return Product::Atom::gather_left([&](int row, int unit) HIPATTN_LAMBDA {
              const int depth = zero + s * Traits::kStepDepth + (Product::kSpan * span + unit) * kDepthUnit;
              return bit_cast<Words>(read(16 * block + row, depth));
            });
          });
    }
  }

  const IndexerScoresArgs& args_;
  Held held_[Traits::kSlices];
};

// The scalar product and rocWMMA read their keys from LDS at every step.
template <class Traits>
class KeysInLds {
  static constexpr int kPartRows = 16;
  static constexpr bool kCopiesAsync = kCopiesDirectly && Traits::kStored == Traits::kType;
  using Part = typename Traits::template Tile<kPartRows>;
  using Slice = typename Traits::template Tile<Traits::kWaveKeys>;
  using WordLoader = ConvertingLoader<Part, kWaveSize, Traits::kStored, /*InWords=*/true>;

 public:
  static constexpr bool kPrefetches = false;

  HIPATTN_DEVICE KeysInLds(const IndexerScoresArgs& args, char* lds) : args_(args), lds_(lds) {}

  HIPATTN_DEVICE void begin(LocatedKeys keys) {
    constexpr int kParts = Traits::kWaveKeys / kPartRows;
    const int slices = Traits::kSlices == 1 ? 1 : max_of(1, ceil_div(args_.head_size, Traits::kStepDepth));
    wave_sync();  // the wavefront has read its last keys
    HIPATTN_NO_UNROLL
    for (int index = 0; index < slices * kParts; ++index) {
      const Part part(lds_ + index * Part::kBytes);
      const int first_row = index % kParts * kPartRows, depth = index / kParts * Traits::kStepDepth;
      ConvertingLoader<Part, kWaveSize, Traits::kStored> loader(args_.keys.k.dtype);
      const auto source = key_source<Traits::kStored>(args_, keys, first_row, kPartRows, depth);
      if constexpr (Traits::kTiles.is_pipelined) {
        if constexpr (Traits::kTakesShuffledChunks) {
          if (args_.keys.is_shuffled) {
            copy_shuffled(part, source);
            continue;
          }
        }
        loader.begin_chunks(part, source);
      } else if (is_packed<Traits>(args_)) {
        with_packed_source<Traits>(args_, keys, first_row, depth, [&](const auto& packed) HIPATTN_LAMBDA {
          WordLoader(args_.keys.k.dtype).gather(part, packed);
        });
        continue;
      } else if (has_only_words(source)) {
        WordLoader words(args_.keys.k.dtype);
        words.begin_chunks(part, source);
        words.finish(part);
        continue;
      } else {
        loader.begin(part, source);
      }
      if constexpr (!kCopiesAsync) loader.finish(part);
    }
  }

  HIPATTN_DEVICE void finish() {
    wait_for_copies();
    wave_sync();
  }

  template <class Use>
  HIPATTN_DEVICE void with_slice(int slice, const Use& use) const {
    use(Slice(lds_ + slice * Slice::kBytes).rows_from());
  }

 private:
  // Neighbouring lanes take the same columns of neighbouring keys, which lie side by side.
  template <class Source>
  static HIPATTN_DEVICE void copy_shuffled(const Part& part, const Source& source) {
    static_assert(kCopiesAsync && kPartRows == kShuffleSide);
    const int lane = recomputed(lane_index());
    const int row = lane & (kPartRows - 1);
    HIPATTN_UNROLL
    for (int first = 0; first < Part::kColumns; first += kWaveSize) {
      const int column = first + lane - row;
      const bool exists = column < source.columns;
      copy_async<kChunkBytes>(part.row_major(row, column),
                              source.row_address(row) + (exists ? shuffled_column_offset(column) : 0),
                              exists);
    }
  }

  // Whole chunks on 4-byte boundaries, as in packed pages whose size 4 does not divide.
  template <class Source>
  HIPATTN_DEVICE bool has_only_words(const Source& source) const {
    return source.access != Access::chunks && args_.keys.has_aligned_words && source.columns > 0 &&
           source.columns % kChunkLength<Traits::kType> == 0;
  }

  const IndexerScoresArgs& args_;
  char* lds_;
};

// NVIDIA's fragments come through LDS, which is then free for the next keys.
template <class Traits>
class KeysThroughLds : public KeysInLds<Traits> {
  using Product = typename Traits::Product;

 public:
  static constexpr bool kPrefetches = Traits::kStored == Traits::kType;

  using KeysInLds<Traits>::KeysInLds;

  HIPATTN_DEVICE void finish() {
    KeysInLds<Traits>::finish();
    HIPATTN_UNROLL
    for (int s = 0; s < Traits::kSlices; ++s) {
      KeysInLds<Traits>::with_slice(s, [&](const auto& operand) HIPATTN_LAMBDA {
        held_[s] = Product::template hold<Traits::kWaveKeys>(operand);
      });
    }
  }

  template <class Use>
  HIPATTN_DEVICE void with_slice(int slice, const Use& use) const {
    use_held_slice(held_, slice, use);
  }

 private:
  typename Product::template Registers<Traits::kWaveKeys, Traits::kStepDepth> held_[Traits::kSlices];
};

// Aligned keys that are converted in registers can't be prefetched, so they all reuse one part of that LDS.
template <class Traits>
class ConvertedKeys {
  using Product = typename Traits::Product;
  static constexpr int kPartRows = Traits::kTiles.lds_wave_keys();
  using Part = typename Traits::template Tile<kPartRows>;

 public:
  static constexpr bool kPrefetches = false;

  HIPATTN_DEVICE ConvertedKeys(const IndexerScoresArgs& args, char* lds) : args_(args), part_(lds) {}

  HIPATTN_DEVICE void begin(LocatedKeys keys) {
    held_ = Product::template hold<Traits::kWaveKeys, Traits::kStepDepth>(
        [&](int block, int span) HIPATTN_LAMBDA {
          const int row = 16 * block % kPartRows;
          if (row == 0 && span == 0) {
            ConvertingLoader<Part, kWaveSize, Traits::kStored> loader(args_.keys.k.dtype);
            loader.begin_chunks(part_, key_source<Traits::kStored>(args_, keys, 16 * block, kPartRows, 0),
                                has_shuffled_chunks<Traits>(args_));
            wave_sync();  // the wavefront has read the last part
            loader.finish(part_);
            wave_sync();
          }
          return Product::Atom::read_left(part_.rows_from(), row, Product::kSpan * span);
        });
  }
  HIPATTN_DEVICE void finish() {}

  template <class Use>
  HIPATTN_DEVICE void with_slice(int /*slice*/, const Use& use) const {
    use(held_);
  }

 private:
  const IndexerScoresArgs& args_;
  Part part_;
  typename Product::template Registers<Traits::kWaveKeys, Traits::kStepDepth> held_;
};

template <class Traits>
using WaveKeys =
    Choose<Traits::kTiles.kind.keeps_resident_in_registers(), KeysInRegisters<Traits>,
           Choose<!Traits::kTiles.kind.is_matrix(), KeysInLds<Traits>,
                  Choose<Traits::kTiles.key_passes != 1, ConvertedKeys<Traits>, KeysThroughLds<Traits>>>>;

}  // namespace hipattn::kernels

// A left operand that a workgroup loads from global memory and keeps, each wavefront its own rows. Use it
// like a TileLoader: begin(source), finish(), workgroup_sync(), and then operand().
//
// AMD's matrix families read it straight into registers, because their LDS is small. The others keep it in
// LDS.
#pragma once

#include "hip/tile/product.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

template <class Product, int Waves, int WaveRows, int Depth, bool PrefetchesUnaligned = false>
class ResidentInLds {
  using Tile = LdsTile<Product, Waves * WaveRows, Depth, Sum::over_columns>;
  // A tile that passes through registers goes in strips, a few chunks for each thread at a time.
  static constexpr int kRowChunks = Depth / kChunkLength<Tile::kType>;
  static constexpr int kStripRows =
      kCopiesDirectly ? Tile::kRows : clamp_to(4 * Waves * kWaveSize / kRowChunks, 16, Tile::kRows);
  using Strip = LdsTile<Product, kStripRows, Depth, Sum::over_columns>;
  static_assert(Tile::kRows % kStripRows == 0);

 public:
  HIPATTN_DEVICE explicit ResidentInLds(char* lds) : tile_(lds), first_row_(wave_index() * WaveRows) {}

  template <class Source>
  HIPATTN_DEVICE void begin(const Source& source) {
    if constexpr (kCopiesDirectly) {
      loader_.begin(tile_, source);
    } else {
      HIPATTN_NO_UNROLL
      for (int row = 0; row < Tile::kRows; row += kStripRows) {
        const Strip strip(reinterpret_cast<char*>(tile_.row_major(row, 0)));
        loader_.begin(strip, source.rows_from(row));
        loader_.finish(strip);
      }
    }
  }
  HIPATTN_DEVICE void finish() {
    if constexpr (kCopiesDirectly) loader_.finish(tile_);
  }
  HIPATTN_DEVICE auto operand() const { return tile_.rows_from(first_row_); }

 private:
  Tile tile_;
  int first_row_;
  UnalignedLoader<Strip, Waves * kWaveSize, PrefetchesUnaligned> loader_;
};

template <class Product, int Waves, int WaveRows, int Depth>
class ResidentInRegisters {
  using Registers = typename Product::template Held<WaveRows, Depth>;
  using OwnChunk = Chunk<Product::kKind.dtype>;

 public:
  HIPATTN_DEVICE explicit ResidentInRegisters(char* /*lds*/) {}

  template <class Source>
  HIPATTN_DEVICE void begin(const Source& source) {
    const int first_row = recomputed(wave_index() * WaveRows);
    if (source.has_whole_chunks(Depth)) {
      load_chunks(source, first_row);
    } else {
      gather_elements(source, first_row);
    }
  }
  HIPATTN_DEVICE void finish() { Product::find_subnormals(registers_); }
  HIPATTN_DEVICE const Registers& operand() const { return registers_; }

 private:
  static constexpr int kBlocks = WaveRows / 16;
  static constexpr int kSpans = Depth / Product::kSpan;

  // A lane reads one row of each block.
  template <class Source>
  HIPATTN_DEVICE void load_chunks(const Source& source, int first_row) {
    const int first_depth = recomputed(0);
    HIPATTN_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int row = first_row + Product::row(block);
      const auto* start = row < source.rows ? source.row_address(row) : nullptr;
      const int columns = row < source.rows ? source.columns : 0;
      HIPATTN_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        registers_.fragment[block][span] =
            Product::Atom::gather_left([&](int /*row*/, int depth) HIPATTN_LAMBDA {
              const int column = first_depth + Product::kSpan * span + depth;
              return column < columns ? OwnChunk::load(start + column) : OwnChunk{};
            });
      }
    }
  }

  // Unrolled, this would be half of a kernel's code. Registers can't be indexed, so each fragment enters at
  // the end and moves down to its place.
  template <class Source>
  HIPATTN_DEVICE void gather_elements(const Source& source, int first_row) {
    constexpr int kLast = kBlocks * kSpans - 1;
    registers_ = {};
    HIPATTN_NO_UNROLL
    for (int index = 0; index <= kLast; ++index) {
      HIPATTN_UNROLL
      for (int to = 0; to < kLast; ++to) fragment(to) = fragment(to + 1);
      fragment(kLast) = Product::Atom::gather_left([&](int row, int depth) HIPATTN_LAMBDA {
        return source.gather(first_row + index / kSpans * 16 + row, index % kSpans * Product::kSpan + depth);
      });
    }
  }

  HIPATTN_DEVICE auto& fragment(int index) { return registers_.fragment[index / kSpans][index % kSpans]; }

  Registers registers_;
};

template <class Product, int Waves, int WaveRows, int Depth, bool PrefetchesUnaligned = false>
using ResidentOperand =
    Choose<Product::kKind.keeps_resident_in_registers(), ResidentInRegisters<Product, Waves, WaveRows, Depth>,
           ResidentInLds<Product, Waves, WaveRows, Depth, PrefetchesUnaligned>>;

}  // namespace hipattn::kernels

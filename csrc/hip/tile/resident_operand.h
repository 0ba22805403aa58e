// A left operand that a block loads from global memory and keeps, each wave its own rows. Use it like a
// TileLoader: begin(source), finish(), block_sync(), and then operand().
//
// AMD's matrix families read it straight into registers, because their LDS is small. The others keep it in
// LDS.
#pragma once

#include "hip/tile/product.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

template <class Product, int Waves, int WaveRows, int Depth>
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
        const Strip strip(reinterpret_cast<char*>(tile_.upright(row, 0)));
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
  TileLoader<Strip, Waves * kWaveSize> loader_;
};

template <class Product, int Waves, int WaveRows, int Depth>
class ResidentInRegisters {
  using Registers = typename Product::template Registers<WaveRows, Depth>;
  using Piece = Chunk<Product::kKind.dtype>;

 public:
  HIPATTN_DEVICE explicit ResidentInRegisters(char* /*lds*/) {}

  template <class Source>
  HIPATTN_DEVICE void begin(const Source& source) {
    if (source.has_whole_chunks(Depth)) {
      load([&](int row, int depth) HIPATTN_LAMBDA {
        Piece piece{};
        if (row < source.rows && depth < source.columns) piece = Piece::load(source.row_address(row) + depth);
        return piece;
      });
    } else {
      load([&](int row, int depth) HIPATTN_LAMBDA { return source.gather(row, depth); });
    }
  }
  HIPATTN_DEVICE void finish() {}
  HIPATTN_DEVICE const Registers& operand() const { return registers_; }

 private:
  template <class Read>
  HIPATTN_DEVICE void load(const Read& read) {
    const int first_row = recomputed(wave_index() * WaveRows);
    const int first_depth = recomputed(0);
    registers_ = Registers::of([&](int block, int span) HIPATTN_LAMBDA {
      return Product::Atom::gather_left([&](int row, int depth) HIPATTN_LAMBDA {
        return read(first_row + 16 * block + row, first_depth + Product::kSpan * span + depth);
      });
    });
  }

  Registers registers_;
};

template <class Product, int Waves, int WaveRows, int Depth>
using ResidentOperand =
    Choose<Product::kKind.keeps_resident_in_registers(), ResidentInRegisters<Product, Waves, WaveRows, Depth>,
           ResidentInLds<Product, Waves, WaveRows, Depth>>;

}  // namespace hipattn::kernels

// One token's terms of dK = dS^T Q and dV = P^T dO, for each key of its list. Size and variant mean nothing
// to it.
//
// A workgroup takes up to 128 places of the list, and up to 128 columns of dK, of dV or of their sum. Its
// four wavefronts divide the places, and the heads pass through LDS.
//
//   LDS    dS or P [32 heads, places]
//          Q or dO [32 heads, columns]
#pragma once

#include "hip/sparse/backward_args.h"
#include "hip/sparse/key_entries.h"
#include "hip/tile/product.h"
#include "hip/tile/store_rows.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int, int>
class SparseKeyTerms {
  using Product = TileProduct<Type, Path>;
  static constexpr KeyTermTiles kTiles{Product::kKind};
  static constexpr int kHeads = KeyTermTiles::kHeads;
  static constexpr int kKeys = kTiles.keys(), kColumns = kTiles.columns();
  static constexpr int kWaveKeys = kKeys / KeyTermTiles::kWaves;
  static constexpr int kRowsInLds = kTiles.rows_tile();
  using WeightsTile = LdsTile<Product, kHeads, kKeys, Sum::over_rows>;
  using RowsTile = LdsTile<Product, kHeads, kColumns, Sum::over_rows>;

 public:
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = 2;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const SparseArgs& inputs = args.inputs;
    const KeyListArgs& list = inputs.lists[0];
    const unsigned key_column_tiles = ceil_div(inputs.head_size, kColumns);
    const unsigned column_tiles =
        key_column_tiles + (args.joins_gradients() ? 0 : ceil_div(inputs.value_size, kColumns));
    const unsigned key_tiles = ceil_div(list.count, kKeys), column_tile = workgroup % column_tiles;
    const auto first_place = static_cast<int>(workgroup / column_tiles % key_tiles * kKeys);
    auto piece = static_cast<int>(workgroup / column_tiles / key_tiles);
    const int key_head = inputs.key_heads.take_from(piece);
    const Unit unit = unit_of(inputs, args.first_list() + piece, key_head, 0);
    // The weights past a list's last key were never written.
    const int places =
        without_padding(list, unit, {first_place, min_of(first_place + kKeys, list.count)}).size();
    if (places == 0) return;

    const bool of_values = column_tile >= key_column_tiles;
    const auto first_column = static_cast<int>((column_tile - (of_values ? key_column_tiles : 0)) * kColumns);
    const Tile tile{piece, key_head, first_place, places, first_column};
    const int products = args.joins_gradients() && first_column < inputs.value_size ? 2 : 1;
    Sums sums{};
    HIPATTN_NO_UNROLL
    for (int product = 0; product < products; ++product) {
      const bool is_of_values = of_values || product == 1;
      add_product(args, unit, tile, is_of_values, lds, sums);
      const float gain = is_of_values ? 1 : inputs.scale;
      sums.for_each([&](float& sum, int, int) HIPATTN_LAMBDA { sum *= gain; });
    }

    const int own_place = wave_index() * kWaveKeys;
    const int columns = (of_values ? inputs.value_size : inputs.head_size) - first_column;
    const int first_term = first_column + (of_values ? args.first_value_term : 0);
    store_rows<term_type(Type)>(
        sums, args.terms, places - own_place, ceil_div(columns, 8) * 8, true, [&](int row) HIPATTN_LAMBDA {
          return args.terms_row(piece, first_place + own_place + row, key_head) * args.terms_pitch +
                 first_term;
        });
  }

 private:
  using Sums = Accumulator<Product, kWaveKeys, kColumns>;

  struct Tile {
    int piece, key_head, first_place, places, first_column;
  };

  static HIPATTN_DEVICE void add_product(const Args& args, const Unit& unit, const Tile& tile, bool of_values,
                                         char* lds, Sums& sums) {
    const SparseArgs& inputs = args.inputs;
    const HeadsView& rows = of_values ? args.grad_out : inputs.q;
    const int columns = (of_values ? inputs.value_size : inputs.head_size) - tile.first_column;
    const auto* first_weight = static_cast<const Element<Type>*>(args.weights) +
                               args.weights_row(tile.piece, tile.key_head, of_values) * args.weights_pitch +
                               tile.first_place;
    const auto* first_row = static_cast<const Element<Type>*>(rows.data) +
                            unit.offset_in(rows, unit.at(inputs, 0)) + tile.first_column * rows.column_stride;

    const WeightsTile weights_tile(lds);
    const RowsTile rows_tile(lds + kRowsInLds);
    HIPATTN_NO_UNROLL
    for (int head = 0; head < inputs.group.value; head += kHeads) {
      const auto source = [&](const Element<Type>* first, int64_t stride, int width, int64_t column_stride,
                              Access access) HIPATTN_LAMBDA {
        const auto row_address = [=](int row) HIPATTN_LAMBDA { return first + (head + row) * stride; };
        return tile_source<Type, false>(row_address, inputs.group.value - head, width, column_stride, access);
      };
      TileLoader<WeightsTile, kThreads> weights_loader;
      TileLoader<RowsTile, kThreads> rows_loader;
      weights_loader.begin_chunks(weights_tile, source(first_weight, args.weights_pitch,
                                                       ceil_div(tile.places, 8) * 8, 1, Access::chunks));
      rows_loader.begin(rows_tile,
                        source(first_row, rows.head_stride, columns, rows.column_stride, rows.access));
      weights_loader.finish(weights_tile);
      rows_loader.finish(rows_tile);
      workgroup_sync();
      Product::multiply(sums, weights_tile.columns_from(wave_index() * kWaveKeys), rows_tile.columns_from());
      workgroup_sync();
    }
  }
};

}  // namespace hipattn::kernels

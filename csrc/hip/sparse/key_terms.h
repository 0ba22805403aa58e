// One token's terms of dK = dS^T Q and dV = P^T dO, for each key of its list. Size and variant mean nothing
// to it.
//
// A workgroup takes up to 128 places of the list, and goes through the columns 128 at a time. Its wavefronts
// stand two abreast. A step multiplies 32 heads while later ones load, be they of another product or of
// other columns.
//
//   LDS    dS or P [32 heads, places]    } in several stages, where tiles are copied directly
//          Q or dO [32 heads, columns]   }
#pragma once

#include "hip/arch/lds_sync.h"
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
  static constexpr int kWaveKeys = 2 * kKeys / kTiles.waves(), kWaveColumns = kColumns / 2;
  static constexpr int kRowsInStage = kTiles.rows_tile(), kStageBytes = kTiles.stage_bytes();
  static constexpr bool kIsDirect = kTiles.stages() > 1;
  static constexpr int kStages = kTiles.stages(), kAhead = max_of(1, kStages - 1);
  using WeightsTile = LdsTile<Product, kHeads, kKeys, Sum::over_rows>;
  using RowsTile = LdsTile<Product, kHeads, kColumns, Sum::over_rows>;
  using Sums = Accumulator<Product, kWaveKeys, kWaveColumns>;

 public:
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = kIsDirect ? 3 : 2;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const SparseArgs& inputs = args.inputs;
    const KeyListArgs& list = inputs.lists[0];
    const unsigned key_tiles = ceil_div(list.count, kKeys);
    const auto first_place = static_cast<int>(workgroup % key_tiles * kKeys);
    auto piece = static_cast<int>(workgroup / key_tiles);
    const int key_head = inputs.key_heads.take_from(piece);
    const Unit unit = unit_of(inputs, args.first_list() + piece, key_head, 0);
    // The weights past a list's last key were never written.
    const int places =
        without_padding(list, unit, {first_place, min_of(first_place + kKeys, list.count)}).size();
    if (places == 0) return;
    Sums sums{};  // not a member: see JointForward
    SparseKeyTerms(args, unit, piece, first_place, places).multiply(sums, lds);
  }

 private:
  // At each tile of columns, dK's product comes before dV's.
  struct Step {
    int first_column;
    bool of_values;
    int first_head;
  };

  HIPATTN_DEVICE SparseKeyTerms(const Args& args, const Unit& unit, int piece, int first_place, int places)
      : args_(args),
        places_(places),
        first_terms_row_(args.terms_row(piece, first_place, unit.key_head)),
        weights_(static_cast<const Element<Type>*>(args.weights) +
                 args.weights_row(piece, unit.key_head, false) * args.weights_pitch + first_place),
        queries_(first_row(args.inputs, unit, args.inputs.q)),
        grad_out_(first_row(args.inputs, unit, args.grad_out)) {}

  static HIPATTN_DEVICE const Element<Type>* first_row(const SparseArgs& inputs, const Unit& unit,
                                                       const HeadsView& view) {
    return static_cast<const Element<Type>*>(view.data) + unit.offset_in(view, unit.at(inputs, 0));
  }

  HIPATTN_DEVICE void multiply(Sums& sums, char* lds) {
    Step next{0, args_.inputs.head_size == 0, 0}, fetched = next;
    HIPATTN_NO_UNROLL
    for (int stage = 0; stage < kAhead; ++stage) {
      if (stage > 0) fetched = after(fetched);
      fetch(fetched, lds + stage * kStageBytes);
      close_copy_group();
    }
    HIPATTN_NO_UNROLL
    for (unsigned index = 0; columns_left(next) > 0; ++index) {
      const Step step = next;
      char* tiles = lds + index % kStages * kStageBytes;
      deliver(step, tiles);
      next = after(step);
      fetched = kAhead == 1 ? next : after(fetched);
      fetch(fetched, lds + (index + kAhead) % kStages * kStageBytes);
      close_copy_group();
      if (own_column() < columns_left(step)) {
        Product::multiply(sums, WeightsTile(tiles).columns_from(own_place()),
                          RowsTile(tiles + kRowsInStage).columns_from(own_column()));
      }
      if (HIPATTN_RARELY(next.first_head == 0)) end_product(sums, step, next);
    }
    wait_for_copies();
  }

  HIPATTN_DEVICE int own_place() const { return static_cast<int>(wave_ / 2 * kWaveKeys); }
  HIPATTN_DEVICE int own_column() const { return static_cast<int>(wave_ % 2 * kWaveColumns); }
  HIPATTN_DEVICE int columns_left(const Step& step) const {
    return (step.of_values ? args_.inputs.value_size : args_.inputs.head_size) - step.first_column;
  }

  // The steps after the last have no columns left.
  HIPATTN_DEVICE Step after(const Step& step) const {
    if (step.first_head + kHeads < args_.inputs.group.value)
      return {step.first_column, step.of_values, step.first_head + kHeads};
    const Step other{step.first_column + (step.of_values ? kColumns : 0), !step.of_values, 0};
    return columns_left(other) > 0 ? other : Step{step.first_column + kColumns, step.of_values, 0};
  }

  HIPATTN_DEVICE auto heads_of(const Step& step, const Element<Type>* first, int64_t head_stride, int columns,
                               int64_t column_stride, Access access) const {
    first += step.first_head * head_stride;
    const int heads = columns_left(step) > 0 ? args_.inputs.group.value - step.first_head : 0;
    return tile_source<Type, false>([=](int row) HIPATTN_LAMBDA { return first + row * head_stride; }, heads,
                                    columns, column_stride, access);
  }
  HIPATTN_DEVICE auto weights_of(const Step& step) const {
    const int64_t pitch = args_.weights_pitch;
    return heads_of(step, weights_ + (step.of_values ? args_.inputs.group.value * pitch : 0), pitch,
                    ceil_div(places_, 8) * 8, 1, Access::chunks);
  }
  HIPATTN_DEVICE const HeadsView& view_of(const Step& step) const {
    return step.of_values ? args_.grad_out : args_.inputs.q;
  }
  HIPATTN_DEVICE auto rows_of(const Step& step) const {
    const HeadsView& view = view_of(step);
    return heads_of(step, (step.of_values ? grad_out_ : queries_) + step.first_column * view.column_stride,
                    view.head_stride, columns_left(step), view.column_stride, view.access);
  }

  // A direct copy needs `tiles` to be free.
  HIPATTN_DEVICE void fetch(const Step& step, char* tiles) {
    const RowsTile rows_tile(tiles + kRowsInStage);
    const auto weights = weights_of(step);
    const auto rows = rows_of(step);
    if (!HIPATTN_RARELY(!args_.has_whole_steps)) {
      weights_loader_.begin_whole(WeightsTile(tiles), weights.row_address(0), args_.weights_pitch,
                                  weights.rows > 0 ? weights.columns : 0);
      return rows_loader_.begin_whole(rows_tile, rows.row_address(0), view_of(step).head_stride,
                                      rows.columns);
    }
    weights_loader_.begin_chunks(WeightsTile(tiles), weights);
    if constexpr (kIsDirect) {
      rows_loader_.begin(rows_tile, rows);
    } else {
      rows_loader_.locate(rows);
      rows_loader_.fetch(rows_tile, rows);
    }
  }

  HIPATTN_DEVICE void deliver([[maybe_unused]] const Step& step, char* tiles) {
    const RowsTile rows_tile(tiles + kRowsInStage);
    if constexpr (!kIsDirect) {
      lds_sync();
      rows_loader_.copy_unfetched(rows_tile, rows_of(step));
    }
    weights_loader_.store(WeightsTile(tiles));
    rows_loader_.store(rows_tile);
    wait_for_copy_groups<kAhead - 1>();
    lds_sync();
  }

  HIPATTN_DEVICE void end_product(Sums& sums, const Step& step, const Step& next) const {
    const Args& args = reread(args_);
    if (!step.of_values) {
      sums.for_each([&](float& sum, int, int) HIPATTN_LAMBDA { sum *= args.inputs.scale; });
      if (args.joins_gradients() && next.of_values) return;
    }
    const bool of_values = step.of_values && !args.joins_gradients();
    const int first_term = step.first_column + own_column() + (of_values ? args.first_value_term : 0);
    const int terms = (of_values ? args.terms_pitch : args.first_value_term) - first_term;
    store_rows<term_type(Type)>(
        sums, args.terms, places_ - own_place(), terms / 8 * 8, true, [&](int row) HIPATTN_LAMBDA {
          const int place = own_place() + recomputed(row);
          return (first_terms_row_ + int64_t{place} * args.inputs.key_heads.value) * args.terms_pitch +
                 first_term;
        });
    sums = {};
  }

  const Args& args_;
  unsigned wave_ = wave_index();
  int places_;
  int64_t first_terms_row_;
  const Element<Type>*weights_, *queries_, *grad_out_;
  TileLoader<WeightsTile, kThreads> weights_loader_;
  TileLoader<RowsTile, kThreads> rows_loader_;
};

}  // namespace hipattn::kernels

// Streams a list's keys through LDS. `stream_keys` is the main loop of both passes, with two barriers a step:
//
//   multiply_rows(step)   the held rows times the keys, as parts of the scores
//   barrier               a stage is now free, so the next tile lands, and a later one starts to load
//   weigh(step)           from the scores to the weights
//   barrier
//   add_columns(step)     the weights times the keys' columns
//
// Where stages can spare the time, copies start after `add_columns`: reads from LDS would queue behind them.
//
// With one stage, the tile is gone before `add_columns`, so `multiply_rows` must keep its columns in VGPRs.
// Where its sums are also deferred, `add_columns` only prepares their operands. The next step then calls
// `fill(slot)` for a few of their matrix instructions at a time, while it lands and weighs.
#pragma once

#include "hip/arch/lds_sync.h"
#include "hip/sparse/record_gatherer.h"
#include "hip/sparse/row_gatherer.h"

namespace hipattn::kernels {

template <class Shape>
struct KeyStep {
  int index;
  const KeyEntry* entries;
  bool is_full;  // every row sees every key
  KeyTile<Shape> tile;
  KeyTile<Shape> previous;  // free after a barrier. With one stage, it is `tile`.
};

// The whole workgroup makes each call.
template <class Shape>
class KeyStream {
  static constexpr unsigned kStages = Shape::kTiles.stages;
  static constexpr int kStageBytes = Shape::kTiles.stage_bytes();
  static constexpr bool kIsDirect = Shape::kTiles.copies_directly();
  static constexpr bool kReadsRecords = reads_records(Shape::kVariant);
  static constexpr int kLoadsAhead = kIsDirect ? Shape::kAhead : 2;

 public:
  static constexpr bool kRefillsLast = kLoadsAhead > 2;

  // `positions` is not empty. Every row sees the keys whose KeyEntry::index is under `common_limit`. The
  // first tile has then landed.
  HIPATTN_DEVICE KeyStream(const SparseArgs& args, const KeyListArgs& list, const Unit& unit, Range positions,
                           int common_limit, char* lds)
      : entries_(args, list, unit, positions, lds),
        gatherer_(list, args.head_size),
        lds_(lds),
        tiles_(ceil_div(positions.size(), Shape::kKeys)),
        limit_(common_limit) {
    lds_sync();
    is_full_ = entries_.are_under(0, limit_);
    HIPATTN_NO_UNROLL
    for (int tile = 0; tile < kLoadsAhead; ++tile) {
      begin_load(tile);
      if (tile == 0) gatherer_.land(entries_.of(0), is_full_, stage(0), [](int) HIPATTN_LAMBDA {});
    }
    await_next_tile();
  }

  HIPATTN_DEVICE int tiles() const { return tiles_; }
  HIPATTN_DEVICE const KeyEntry* entries(int tile) const { return entries_.of(tile); }
  HIPATTN_DEVICE KeyTile<Shape> stage(unsigned tile) const {
    return KeyTile<Shape>(lds_ + tile % kStages * kStageBytes);
  }

  // A step calls `begin_step`, `look_at_next` and `await_next_tile`, in that order. `refill` comes before the
  // last of those, unless kRefillsLast.
  HIPATTN_DEVICE KeyStep<Shape> begin_step(int tile) {
    entries_.advance(tile);
    return {tile, entries(tile), is_full_, stage(tile), stage(tile + kStages - 1)};
  }
  HIPATTN_DEVICE void look_at_next(int tile) { is_full_ = entries_.are_under(tile + 1, limit_); }
  template <class Fill>
  HIPATTN_DEVICE void refill(int tile, const Fill& fill) {
    gatherer_.land(entries(tile + 1), is_full_, stage(tile + 1), fill);
    begin_load(tile + kLoadsAhead);
  }
  static HIPATTN_DEVICE void await_next_tile() {
    if constexpr (kIsDirect) wait_for_copy_groups<kLoadsAhead - (kRefillsLast ? 2 : 1)>();
    lds_sync();
  }

  static HIPATTN_DEVICE void finish() {
    wait_for_copies();
    lds_sync();
  }

 private:
  HIPATTN_DEVICE void begin_load(int tile) {
    gatherer_.begin(entries(tile), stage(tile));
    close_copy_group();
  }

  KeyEntries<Shape> entries_;
  Choose<kReadsRecords, RecordGatherer<Shape>, RowGatherer<Shape>> gatherer_;
  char* lds_;
  int tiles_, limit_;
  bool is_full_ = false;  // of the tile that lands next, or has last
};

template <class Shape, class Pass>
HIPATTN_DEVICE void stream_keys(KeyStream<Shape>& stream, Pass& pass) {
  HIPATTN_NO_UNROLL
  for (int tile = 0; tile < stream.tiles(); ++tile) {
    const KeyStep<Shape> step = stream.begin_step(tile);
    stream.look_at_next(tile);
    pass.multiply_rows(step);
    lds_sync();
    const auto fill = [&](int slot) HIPATTN_LAMBDA { pass.fill(slot); };
    if constexpr (!KeyStream<Shape>::kRefillsLast) stream.refill(tile, fill);
    pass.weigh(step);
    stream.await_next_tile();
    pass.add_columns(step);
    if constexpr (KeyStream<Shape>::kRefillsLast) stream.refill(tile, fill);
  }
}

}  // namespace hipattn::kernels

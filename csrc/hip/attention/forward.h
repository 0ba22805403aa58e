// Flash attention, forward. `Size` bounds the head sizes, and `Variant` is a ForwardVariant.
//
// A workgroup takes one tile of packed query rows and one split of the keys. This file finds them, and the
// tile table (forward_tiles.h) picks the main loop. Each of those opens with its own tiles and LDS.
#pragma once

#include "hip/arch/early_start.h"
#include "hip/attention/page_check.h"
#include "hip/attention/pipelined_forward.h"
#include "hip/attention/tiled_forward.h"
#include "hip/attention/wide_forward.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Size, int Variant>
class AttentionForward {
  static constexpr ForwardTiles kTiles = forward_tiles({kFamily, Path, Type}, Size, Variant);
  static constexpr int kRows = kTiles.rows();
  static constexpr bool kGeneral = Variant == kGeneralForward;
  static constexpr bool kTakesMasks = kGeneral || Variant == kScoreModForward;
  using MainLoop = Choose<kTiles.loop == ForwardLoop::wide, WideForward<Type, Size, Variant>,
                          Choose<kTiles.loop == ForwardLoop::pipelined, PipelinedForward<Type, Size, Variant>,
                                 TiledForward<Type, Path, Size, Variant>>>;

 public:
  using Args = ForwardArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = kTiles.occupancy;
  static constexpr int kLdsBytes = kTiles.lds_bytes(Variant);
  static_assert(kLdsBytes <= lds_limit(kFamily));

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    if constexpr (kGeneral) let_next_kernel_start();
    const TileScheduler::Place place = args.order.place_of(workgroup);
    if (place.head >= args.order.heads) return;
    int index = place.head;
    const int first_value = args.value_tiles.take_from(index) * kTiles.values;
    const int split = args.kv_splits.take_from(index);
    const int group = args.key_heads.take_from(index);
    const int tile =
        kTakesMasks ? args.by_work.at(index, group, args.order.rank_of(place.tile), place.tile) : place.tile;
    const QueryTile<kRows> queries(args.inputs, index, group, tile);
    if (queries.written_rows() <= 0) return;

    MainLoop loop(args.inputs, queries, first_value, lds);
    const Sequence& sequence = queries.sequence();
    const auto tiles =
        TileRange<kTiles.keys>(queries.visible_to_any(0, kRows), queries.visible_to_all(0, kRows),
                               args.has_interior_tiles, sequence.keys.length)
            .share(split, reread(args.kv_splits));
    const bool is_invalid = sequence.is_invalid || (kGeneral && has_bad_page(args.inputs, sequence, tiles,
                                                                             split, args.kv_splits.value));
    if (is_invalid) loop.invalidate();
    if (!is_invalid && !tiles.is_empty())
      loop.attend(tiles, args.has_interior_tiles ? sequence.keys.length : 0);
    loop.store(reread(args), split);
  }
};

}  // namespace hipattn::kernels

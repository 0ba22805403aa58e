// Flash attention, forward. `Size` bounds the head sizes, and `Variant` is a ForwardVariant.
//
// A workgroup takes one tile of packed query rows and one split of the keys. forward_place.h finds them, and
// the tile table (forward_tiles.h) picks the main loop. Each of those opens with its own tiles and LDS.
#pragma once

#include "hip/arch/early_start.h"
#include "hip/attention/decode_forward.h"
#include "hip/attention/forward_place.h"
#include "hip/attention/page_check.h"
#include "hip/attention/pipelined_forward.h"
#include "hip/attention/tiled_forward.h"
#include "hip/attention/wide_forward.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Size, int Variant>
class AttentionForward {
  static constexpr ForwardTiles kTiles = forward_tiles({kFamily, Path, Type}, Size, Variant);
  static constexpr int kRows = kTiles.rows();
  static constexpr bool kServesCaches = serves_caches(kTiles.kind, Size, Variant);
  static constexpr bool kIsDecode = kTiles.loop == ForwardLoop::decode;
  using MainLoop =
      Choose<kIsDecode, DecodeForward<Type, Size, Variant>,
             Choose<kTiles.loop == ForwardLoop::wide, WideForward<Type, Size, Variant>,
                    Choose<kTiles.loop == ForwardLoop::pipelined, PipelinedForward<Type, Size, Variant>,
                           TiledForward<Type, Path, Size, Variant>>>>;

 public:
  using Args = ForwardArgs;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = kTiles.occupancy;
  static constexpr int kLdsBytes = kTiles.lds_bytes(Variant);
  static_assert(kLdsBytes <= lds_limit(kFamily));

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    if constexpr (splits_keys(Variant)) let_next_kernel_start();
    const ForwardPlace place = kServesCaches && args.list.sequences != nullptr
                                   ? listed_place(args, workgroup)
                                   : scheduled_place<kRows, takes_masks(Variant)>(args, workgroup);
    const QueryTile<kRows> queries(args.inputs, {place.sequence, place.tile}, place.group);
    if (queries.written_rows() <= 0) return;

    MainLoop loop(args.inputs, queries, place.value_tile * kTiles.values, lds);
    const Sequence& sequence = queries.sequence();
    // Decode checks the pages as it reads them, so each of a sequence's tiles takes all its keys.
    const Range keys = kIsDecode ? Range{0, sequence.keys.length} : queries.visible_to_any(0, kRows);
    const auto tiles = TileRange<kTiles.keys>(keys, queries.visible_to_all(0, kRows), args.has_interior_tiles,
                                              sequence.keys.length)
                           .share(place.split.index, place.split.count);
    bool is_invalid = sequence.is_invalid;
    if constexpr (kServesCaches) {
      is_invalid = is_invalid ||
                   (sequence.keys.length > 0 && has_bad_descale(args.inputs, sequence, queries.key_head())) ||
                   (!kIsDecode &&
                    has_bad_page(args.inputs, sequence, tiles, place.split.index, place.split.count.value));
    }
    if (is_invalid) loop.invalidate();
    if (!is_invalid && !tiles.is_empty())
      loop.attend(tiles, args.has_interior_tiles ? sequence.keys.length : 0);
    loop.store(reread(args), place.split);
  }
};

}  // namespace hipattn::kernels

// Sparse attention, forward. `Size` bounds the head size, and `Variant` is a SparseVariant.
//
// A workgroup takes up to 64 query rows that share a list, and one split of that list. The tile table
// (tiles.h) picks the main loop, and each of those opens with its own tiles and LDS.
#pragma once

#include "hip/sparse/joint_forward.h"
#include "hip/sparse/paired_forward.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Size, int Variant>
class SparseForward {
  using Shape = SparseShape<kFamily, Type, Path, Size, Variant>;
  using MainLoop = Choose<Shape::kTiles.is_paired, PairedForward<Shape>, JointForward<Shape>>;

 public:
  using Args = SparseForwardArgs;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kWorkgroupsPerCu = Shape::kTiles.occupancy;
  static constexpr int kLdsBytes = Shape::kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const WorkgroupPlace place = place_of(args.inputs, workgroup);
    const ListSplit split = split_of(args, place.piece);
    if (split.count == 0) return;
    if (args.sequence_pieces != nullptr &&
        (split.index | place.key_head | place.row_tile | thread_index()) == 0)
      args.sequence_pieces[split.list] = {place.piece, split.count};
    const Unit unit = unit_of(args.inputs, split.list, place.key_head, place.row_tile * Shape::kRows);
    MainLoop::run(ForwardWork<Shape>(args, unit, place.piece, split, lds));
  }
};

}  // namespace hipattn::kernels

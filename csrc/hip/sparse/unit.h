// The query rows of a workgroup, and the list that they share.
#pragma once

#include "hip/sparse/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

struct UnitRow {
  int token, head;
  bool exists;
};

struct Unit {
  int batch, token, key_head;
  int first_row;

  HIPATTN_DEVICE UnitRow at(const SparseArgs& args, int row) const {
    const int own = min_of(first_row + row, args.unit_rows - 1);
    return {token + args.group.quotient(own), key_head * args.group.value + args.group.remainder(own),
            first_row + row < args.unit_rows};
  }
  HIPATTN_DEVICE int64_t offset_in(const HeadsView& view, const UnitRow& row) const {
    return view.offset(batch, row.token, row.head);
  }
  // In a tensor of the shape [batch, token, head].
  HIPATTN_DEVICE int64_t index_of(const SparseArgs& args, const UnitRow& row) const {
    return (int64_t{batch} * args.tokens + row.token) * args.heads + row.head;
  }
};

struct WorkgroupPlace {
  int piece, key_head, row_tile;
};

// The row tiles that read the same keys go to one XCD.
HIPATTN_DEVICE WorkgroupPlace place_of(const SparseArgs& args, unsigned workgroup) {
  auto index = static_cast<int>(workgroup);
  const int xcd = args.xcds.take_from(index);
  const int row_tile = args.row_tiles.take_from(index);
  index = index * args.xcds.value + xcd;
  const int key_head = args.key_heads.take_from(index);
  return {index, key_head, row_tile};
}

// `list` counts through the batch.
HIPATTN_DEVICE Unit unit_of(const SparseArgs& args, int list, int key_head, int first_row) {
  const int token = args.lists_in_batch.take_from(list);
  return {list, token, key_head, first_row};
}

}  // namespace hipattn::kernels

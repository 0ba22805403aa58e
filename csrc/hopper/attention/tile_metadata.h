// What the consumer waves need to know of a tile of queries. The producer warpgroup works it out ahead, a row
// in each thread, because for short keys that takes as long as the products.
#pragma once

#include "hip/attention/query_tile.h"
#include "hopper/common/ring.h"

namespace hipattn::kernels {

template <int Rows>
struct alignas(16) TileMetadata {
  int first_key, end_key;  // of whole tiles of keys
  int real_rows;
  int written_rows;  // 0 after the workgroup's last tile
  int batch;
  bool needs_fence;  // some operand is not written by the TMA
  bool is_invalid;   // see Sequence

  Range keys[Rows];       // that a row sees; past the real rows, those of the last
  QueryRow places[Rows];  // with positions counted through the tensor
  int64_t out_offsets[Rows];

  template <class Walk>
  HIPATTN_DEVICE void write(const ForwardArgs& args, const QueryTile<Rows>& queries, const Walk& walk,
                            bool uses_tma_alone) {
    const Tokens& tokens = queries.sequence().queries;
    HIPATTN_UNROLL
    for (int skipped = 0; skipped < Rows; skipped += kGroupThreads) {
      const int row = skipped + thread_index();
      const QueryRow query = queries.at(row);
      const int position = min_of(query.position, tokens.length - 1);
      keys[row] = keys_seen_by(args.inputs, queries.sequence(), position, position);
      places[row] = {tokens.first + query.position, query.head};
      out_offsets[row] = queries.offset_in(args.out, row);
    }
    if (thread_index() != 0) return;
    first_key = walk.first();
    end_key = walk.end();
    real_rows = queries.real_rows();
    written_rows = queries.written_rows();
    batch = tokens.batch;
    needs_fence = !uses_tma_alone;
    is_invalid = queries.sequence().is_invalid;
  }
};

}  // namespace hipattn::kernels

// Finds out, before any key is read, whether a sequence's entries of the block table name pages that exist.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/tile/missing_page.h"

namespace hipattn::kernels {

// The splits of the keys check all the entries between them, so that every row of a sequence with a bad page
// is NaN, whichever keys it sees. `tiles` is this split's. The whole wavefront must call this, and every
// wavefront of the workgroup gets the same answer.
template <class Tiles>
HIPATTN_DEVICE bool has_bad_page(const AttentionArgs& args, const Sequence& sequence, const Tiles& tiles,
                                 int split, int splits) {
  const BatchArgs& batch = args.batch;
  if (batch.block_table.data == nullptr) return false;
  const Range seen = keys_seen_by(args, sequence, 0, sequence.queries.length - 1);
  const int begin = split == 0 ? seen.begin : max_of(seen.begin, tiles.first());
  const int end = split == splits - 1 ? seen.end : min_of(seen.end, tiles.end());
  if (begin >= end) return false;

  const int last = batch.page_size.quotient(sequence.keys.first + end - 1);
  return names_missing_page(batch.page_size.quotient(sequence.keys.first + begin), last, batch.key_batches,
                            [&](int entry)
                                HIPATTN_LAMBDA { return batch.block_table.at(sequence.keys.batch, entry); });
}

}  // namespace hipattn::kernels

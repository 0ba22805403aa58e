// The largest sizes of each op. Plans check them, and so do the torch ops, before they allocate anything.
#pragma once

#include "host/common/checks.h"

namespace hipattn::host {

inline void check_indexer_sizes(int64_t batch, int64_t tokens, int64_t heads, int64_t keys) {
  require_count("the batch size", batch);
  require_count("the number of tokens", tokens);
  require_count("the number of heads", heads);
  require_count("the number of keys", keys);
}

inline void check_indexer_page_sizes(int64_t pages, int64_t page_size, int64_t pages_of_sequence) {
  require_count("the number of pages", pages);
  require_count("the page size", page_size);
  require_count("the length of block_table", pages_of_sequence);
}

// Leaves room to add a token and a position.
inline void check_first_position(int64_t pos0) {
  constexpr int64_t kFarthest = int64_t{1} << 62;
  require(pos0 >= -kFarthest && pos0 <= kFarthest, "pos0 must lie within 2^62 of 0, but is ", pos0);
}

}  // namespace hipattn::host

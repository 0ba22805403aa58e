// Adds the f32 terms of k's gradient in order, and rounds. With no terms, it writes zeros. A workgroup takes
// 16 keys, and uses no LDS.
#pragma once

#include "hip/indexer/gradient_args.h"
#include "hip/indexer/gradient_tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerKeySums {
  using Args = IndexerKeySumArgs;
  static constexpr int kThreads = kKeySumThreads;
  static constexpr int kWorkgroupsPerCu = 4;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    auto batch = static_cast<int>(workgroup);
    const int first_key = args.tiles.take_from(batch) * kKeySumKeys;
    const int head_size = args.head_size.value;
    const int64_t term_stride = int64_t{args.keys} * head_size;
    const int64_t first = term_stride * batch * args.term_count + int64_t{first_key} * head_size;
    const int count = min_of(args.keys - first_key, kKeySumKeys) * head_size;
    HIPATTN_NO_UNROLL
    for (int element = thread_index(); element < count; element += kThreads) {
      float sum = 0;
      for (int term = 0; term < args.term_count; ++term)
        sum += args.terms[first + term * term_stride + element];
      int key = element;
      const int column = args.head_size.take_from(key);
      store_float(args.out.data, args.out.dtype, args.out.offset(batch, 0, first_key + key) + column, sum);
    }
  }
};

}  // namespace hipattn::kernels

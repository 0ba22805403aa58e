// Fills a chunk's table of KeyUse: variant 0 clears it, and variant 1 enters the lists. A thread takes one
// element of the table, or of a list. Type, path and size mean nothing to it, and it uses no LDS.
#pragma once

#include "hip/sparse/backward_args.h"
#include "hip/sparse/key_entries.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int Enters>
struct SparseKeyUses {
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = kKeyUsesThreads;
  static constexpr int kWorkgroupsPerCu = 8;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const SparseArgs& inputs = args.inputs;
    const KeyListArgs& list = inputs.lists[0];
    if constexpr (Enters == 0) {
      const int64_t index = int64_t{workgroup} * kThreads + thread_index();
      if (index < int64_t{inputs.pieces} * list.limit) args.uses[index] = {0, 0};
    } else {
      const unsigned in_list = ceil_div(list.count, kThreads);
      const auto place = static_cast<int>(workgroup % in_list * kThreads) + thread_index();
      if (place >= list.count) return;
      const Unit unit = unit_of(inputs, args.first_list() + static_cast<int>(workgroup / in_list), 0, 0);
      const int key = entries_of(list, unit)[place * list.entry_stride];
      if (key < 0 || key >= list.limit) return;
      const int64_t row = int64_t{unit.batch - args.chunk.first_batch} * list.limit + key;
      KeyUse& use = args.uses[row * args.chunk.tokens + unit.token - args.chunk.first_token];
      count_atomically(&use.count);
      use.place = place;
    }
  }
};

}  // namespace hipattn::kernels

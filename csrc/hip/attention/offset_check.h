// Follows each pass over packed sequences without pages, and fills with NaN the results that bad offsets have
// spoilt: those of a sequence that reaches outside its tensor, or all of them if an offset falls, since the
// workgroups of the pass then can't find their tiles. Its template arguments mean nothing to it.
//
// A lane checks one sequence, and its wave fills. It uses no LDS.
#pragma once

#include "hip/attention/offset_check_args.h"
#include "hip/attention/sequence.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct AttentionOffsetCheck {
  using Args = OffsetCheckArgs;
  static constexpr int kThreads = kOffsetCheckThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const BatchArgs& batch = args.batch;
    const int first = static_cast<int>(workgroup) * kThreads + wave_index() * kWaveSize;
    const int own = min_of(first + lane_index(), batch.sequences - 1);
    const Range queries{batch.offsets_q.at(own), batch.offsets_q.at(own + 1)};
    const Range keys{batch.offsets_k.at(own), batch.offsets_k.at(own + 1)};

    if (any_lane(queries.end < queries.begin || keys.end < keys.begin)) {
      fill(args, {0, batch.query_capacity}, {0, batch.key_capacity});
      return;
    }
    const uint64_t outside = lanes_where(queries.begin < 0 || queries.end > batch.query_capacity ||
                                         keys.begin < 0 || keys.end > batch.key_capacity);
    if (outside == 0) return;
    HIPATTN_NO_UNROLL
    for (int index = first; index < min_of(first + kWaveSize, batch.sequences); ++index) {
      if ((outside >> (index - first) & 1) == 0) continue;
      fill(args, clip(batch.offsets_q.at(index), batch.offsets_q.at(index + 1), batch.query_capacity),
           clip(batch.offsets_k.at(index), batch.offsets_k.at(index + 1), batch.key_capacity));
    }
  }

 private:
  static HIPATTN_DEVICE void fill(const Args& args, Range queries, Range keys) {
    HIPATTN_NO_UNROLL
    for (int index = 0; index < args.result_count; ++index) {
      const PackedResult& result = args.results[index];
      const Range tokens = result.has_key_rows ? keys : queries;
      HIPATTN_NO_UNROLL
      for (int position = tokens.begin + lane_index(); position < tokens.end; position += kWaveSize) {
        for (int head = 0; head < result.heads; ++head) {
          const int64_t row = result.view.offset(0, position, head);
          HIPATTN_NO_UNROLL
          for (int column = 0; column < result.columns; ++column)
            store_float(result.view.data, result.view.dtype, row + column, kNaN);
        }
      }
    }
  }
};

}  // namespace hipattn::kernels

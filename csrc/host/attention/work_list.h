// Plans the list by which a cache's sequences share the device: see hip/attention/work_list.h. The host knows
// only the shapes, so each launch has room for the most pieces that any lengths can give.
#pragma once

#include "hip/attention/work_list_args.h"
#include "hipattn/attention.h"

namespace hipattn::host {

class WorkListLayout {
 public:
  // `decode` is null if `forward` takes every sequence.
  WorkListLayout(const AttentionParams& params, const Device& device, const KernelId& forward,
                 const KernelId* decode);

  static Launch launch();

  int64_t pieces(bool of_decode) const { return rule(of_decode).end - rule(of_decode).first; }
  int most_splits() const { return most_splits_; }
  int64_t partial_rows() const { return partial_rows_; }
  int64_t bytes() const;

  // Lists the work in `workspace`.
  kernels::WorkList enqueue(const kernels::AttentionArgs& inputs, void* workspace, Queue& queue) const;
  // The part of the list that a launch reads.
  kernels::WorkList part_of(const kernels::WorkList& list, bool of_decode) const {
    return {list.sequences, list.pieces + rule(of_decode).first};
  }

 private:
  const kernels::PieceRule& rule(bool of_decode) const { return rules_.at(of_decode ? 0 : 1); }
  kernels::PieceRule add_launch(const AttentionParams& params, const Device& device, const KernelId& kernel,
                                int64_t most_sequences, int first);

  int entries_, few_rows_;
  kernels::Divisor tile_rows_;
  int most_splits_ = 1;
  int64_t partial_rows_ = 0;
  std::array<kernels::PieceRule, 2> rules_{};
};

}  // namespace hipattn::host

#include "host/attention/work_list.h"

#include <algorithm>

#include "host/attention/forward_choice.h"
#include "host/attention/inputs.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;

// The pieces follow the sequences, on a multiple of their own size.
int64_t sequence_bytes(int entries) {
  constexpr int64_t kPiece = sizeof(kernels::Piece);
  return ceil_div<int64_t>(entries * int64_t{sizeof(kernels::SequenceWork)}, kPiece) * kPiece;
}

}  // namespace

WorkListLayout::WorkListLayout(const AttentionParams& params, const Device& device, const KernelId& forward,
                               const KernelId* decode)
    : entries_(static_cast<int>(sequence_count(params) + (params.offsets_q ? 2 : 0))),
      few_rows_(decode != nullptr ? kFewRows : -1),
      tile_rows_(kernels::Divisor::of(tiles_of(device, forward).rows())) {
  if (decode != nullptr) rules_[0] = add_launch(params, device, *decode, entries_, 0);
  const int64_t with_more_rows = decode != nullptr ? packed_rows(params) / (kFewRows + 1) : entries_;
  rules_[1] = add_launch(params, device, forward, std::min<int64_t>(entries_, with_more_rows), rules_[0].end);
  partial_rows_ = std::min(partial_rows_, product_of({most_splits_, params.lse.numel()}));
}

kernels::PieceRule WorkListLayout::add_launch(const AttentionParams& params, const Device& device,
                                              const KernelId& kernel, int64_t most_sequences, int first) {
  const kernels::ForwardTiles tiles = tiles_of(device, kernel);
  const int64_t rows = packed_rows(params), key_heads = params.k.size[2];
  const int64_t workgroups_of_piece =
      key_heads * std::max<int64_t>(1, ceil_div<int64_t>(params.v.size[3], tiles.values));
  int64_t whole_tiles = most_sequences;
  if (few_rows_ < 0 || tiles.loop != kernels::ForwardLoop::decode)
    whole_tiles = params.offsets_q ? rows / tiles.rows() + most_sequences
                                   : most_sequences * ceil_div<int64_t>(rows, tiles.rows());

  // Decode waits on memory, so its last workgroups run faster for being few. Others don't, and need pieces of
  // at most one workgroup's share.
  const bool is_decode = tiles.loop == kernels::ForwardLoop::decode;
  const int64_t workgroups =
      int64_t{device.compute_units} * std::max(2, tiles.occupancy) * (is_decode ? 1 : 2);
  kernels::PieceRule rule{
      .first = first,
      .split_pieces = static_cast<int>(std::max<int64_t>(1, workgroups / workgroups_of_piece)),
      .fewest_keys = std::max(rows <= tiles.wave_rows || is_decode ? 128 : 256, tiles.keys)};

  // More would take long to merge.
  constexpr int kMostSplits = 256;
  const int64_t splits = std::clamp<int64_t>(
      key_capacity(params) / rule.fewest_keys, 1,
      std::min(rule.split_pieces, params.key_splits > 0 ? params.key_splits : kMostSplits));
  const int64_t pieces = std::min(product_of({whole_tiles, splits}), whole_tiles + rule.split_pieces);
  require_count("the number of workgroups", product_of({pieces, workgroups_of_piece}), kMaxCount / 2);
  rule.end = first + static_cast<int>(pieces);
  most_splits_ = std::max(most_splits_, static_cast<int>(splits));
  if (splits > 1) partial_rows_ += int64_t{rule.split_pieces} * tiles.rows() * key_heads;
  return rule;
}

Launch WorkListLayout::launch() {
  return {{"hip/attention/work_list.h", "AttentionWorkList"},
          1,
          kernels::kWorkListThreads,
          sizeof(kernels::WorkListCounts)};
}

int64_t WorkListLayout::bytes() const {
  return sequence_bytes(entries_) + rules_[1].end * int64_t{sizeof(kernels::Piece)};
}

kernels::WorkList WorkListLayout::enqueue(const kernels::AttentionArgs& inputs, void* workspace,
                                          Queue& queue) const {
  const kernels::WorkList list{
      static_cast<kernels::SequenceWork*>(workspace),
      reinterpret_cast<kernels::Piece*>(static_cast<char*>(workspace) + sequence_bytes(entries_))};
  const kernels::WorkListArgs args{inputs,   list,        {rules_[0], rules_[1]}, tile_rows_, few_rows_,
                                   entries_, most_splits_};
  queue.launch(launch(), &args);
  return list;
}

}  // namespace hipattn::host

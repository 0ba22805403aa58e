// Deals a forward pass's work by the sequences' real lengths. Its template arguments mean nothing to it.
//
// It lists pieces for two launches, one with tiles for decode and one with tall tiles. In each, a sequence is
// split if it has twice its share of the keys, and the longest pieces come first. The splits follow from the
// lengths alone, so reruns repeat bit for bit. No result depends on the order, which may change.
//
// There is one workgroup, whose threads take the sequences in turn.
//
//   LDS    WorkListCounts
#pragma once

#include "hip/attention/sequence.h"
#include "hip/attention/work_list_args.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
class AttentionWorkList {
 public:
  using Args = WorkListArgs;
  static constexpr int kThreads = kWorkListThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = sizeof(WorkListCounts);

  static HIPATTN_DEVICE void run(const Args& args, unsigned /*workgroup*/, char* lds) {
    AttentionWorkList list(args, *reinterpret_cast<WorkListCounts*>(lds));
    list.read_sequences();
    workgroup_sync();
    list.share_keys();
    list.for_each_entry([&](const Entry& entry) HIPATTN_LAMBDA {
      count_atomically(&list.counts_.pieces[entry.launch][entry.piece_class], entry.tiles * entry.splits);
    });
    workgroup_sync();
    list.for_each_entry([&](const Entry& entry) HIPATTN_LAMBDA { list.add(entry); });
    list.end_launch(0);
    list.end_launch(1);
  }

 private:
  struct Entry {
    int index;
    Sequence sequence;
    int launch, tiles;
    int splits = 1, piece_class = 0;
  };

  HIPATTN_DEVICE AttentionWorkList(const Args& args, WorkListCounts& counts) : args_(args), counts_(counts) {
    const int thread = thread_index();
    if (thread < 2 * kPieceClasses)
      counts.pieces[thread % 2][thread / 2] = counts.listed[thread % 2][thread / 2] = 0;
    if (thread == 0) counts.falling_offsets = counts.partial_tokens = 0;
    workgroup_sync();
  }

  // Which tiles a sequence takes depends on nothing but its own rows.
  HIPATTN_DEVICE Entry entry_of(int index, const Sequence& sequence) const {
    const int rows = sequence.queries.span * args_.inputs.group.value;
    const int launch = rows > args_.few_rows ? 1 : 0;
    return {index, sequence, launch,
            rows == 0     ? 0
            : launch == 0 ? 1
                          : args_.tile_rows.quotient(rows - 1) + 1};
  }

  HIPATTN_DEVICE void read_sequences() {
    int64_t keys[2] = {};
    HIPATTN_NO_UNROLL
    for (int index = thread_index(); index < args_.entries; index += kThreads) {
      const Entry entry = entry_of(index, from_first_seen_key(args_.inputs, read_sequence(index)));
      if (index < kThreads) first_ = entry.sequence;
      args_.list.sequences[index].sequence = entry.sequence;
      const int64_t own = int64_t{entry.tiles} * entry.sequence.keys.length;
      keys[0] += entry.launch == 0 ? own : 0;
      keys[1] += entry.launch == 1 ? own : 0;
    }
    HIPATTN_UNROLL
    for (int launch = 0; launch < 2; ++launch) {
      const int64_t sum = sum_over_lanes<kWaveSize / 2>(keys[launch]);
      if (lane_index() == 0) counts_.keys_of_waves[launch][thread_index() / kWaveSize] = sum;
    }
  }

  HIPATTN_DEVICE void share_keys() {
    HIPATTN_UNROLL
    for (int launch = 0; launch < 2; ++launch) {
      int64_t keys = 0;
      HIPATTN_UNROLL
      for (int wave = 0; wave < kThreads / kWaveSize; ++wave) keys += counts_.keys_of_waves[launch][wave];
      keys_in_split_[launch] = args_.rules[launch].keys_in_split(keys);
    }
  }

  template <class Visit>
  HIPATTN_DEVICE void for_each_entry(const Visit& visit) const {
    HIPATTN_NO_UNROLL
    for (int index = thread_index(); index < args_.entries; index += kThreads) {
      Sequence sequence = first_;
      if (index >= kThreads) sequence = args_.list.sequences[index].sequence;
      if (counts_.falling_offsets > 0) {
        // Sequences may then overlap, so one takes the place of them all.
        const int queries = index == 0 ? args_.inputs.batch.query_capacity : 0;
        sequence = {0, {0, 0, queries, queries}, {}, 0, true};
      }
      Entry entry = entry_of(index, sequence);
      const int keys = sequence.keys.length,
                share = entry.launch == 0 ? +keys_in_split_[0] : +keys_in_split_[1];
      entry.splits = clamp_to(keys / share, 1, args_.most_splits);
      const float of_longest =
          static_cast<float>(keys) *
          fast_reciprocal(2 * static_cast<float>(entry.splits) * static_cast<float>(share));
      entry.piece_class = static_cast<int>(min_of(of_longest * kPieceClasses, kPieceClasses - 1.0F));
      if (entry.tiles > 0) visit(entry);
    }
  }

  // Those of the classes above `piece_class`.
  HIPATTN_DEVICE int end_of_longer(int launch, int piece_class) const {
    int end = launch == 0 ? 0 : args_.rules[1].first;
    HIPATTN_UNROLL
    for (int other = 0; other < kPieceClasses; ++other)
      end += other > piece_class ? counts_.pieces[launch][other] : 0;
    return end;
  }

  // The tiles of a split run together, to share its keys in L2. The last, which sees the most, comes first.
  HIPATTN_DEVICE void add(const Entry& entry) const {
    const int pieces = entry.tiles * entry.splits;
    const int first = end_of_longer(entry.launch, entry.piece_class) +
                      count_atomically(&counts_.listed[entry.launch][entry.piece_class], pieces);
    const int tokens = entry.splits * entry.sequence.queries.span;
    const int64_t first_token = entry.splits == 1 ? 0 : count_atomically(&counts_.partial_tokens, tokens);
    args_.list.sequences[entry.index] = {entry.sequence,
                                         entry.splits == 1 ? Divisor{} : Divisor::of(entry.splits), first,
                                         pieces, first_token * args_.inputs.heads};
    Piece piece{entry.index, entry.tiles - 1, 0};
    HIPATTN_NO_UNROLL
    for (int index = 0; index < pieces; ++index) {
      args_.list.pieces[first + index] = piece;
      piece = piece.tile == 0 ? Piece{entry.index, entry.tiles - 1, piece.split + 1}
                              : Piece{entry.index, piece.tile - 1, piece.split};
    }
  }

  HIPATTN_DEVICE void end_launch(int launch) const {
    HIPATTN_NO_UNROLL
    for (int piece = end_of_longer(launch, -1) + thread_index(); piece < args_.rules[launch].end;
         piece += kThreads)
      args_.list.pieces[piece] = {-1, 0, 0};
  }

  HIPATTN_DEVICE Sequence read_sequence(int entry) const {
    const AttentionArgs& args = args_.inputs;
    const BatchArgs& batch = args.batch;
    if (batch.offsets_q.data == nullptr) return sequence_at(args, entry);
    if (batch.sequences == 0) return {0, {0, 0, entry == 0 ? batch.query_capacity : 0, 0}, {}, 0, false};
    // No load waits for another, since every other workgroup of the call waits for this one.
    const int index = clamp_to(entry - 1, 0, batch.sequences - 1);
    const bool has_offsets = batch.offsets_k.data != nullptr;
    const TableView<int32_t>& keys = has_offsets ? batch.offsets_k : batch.seqlens_k;
    const int begin = batch.offsets_q.at(index), end = batch.offsets_q.at(index + 1);
    const int64_t first_key = keys.at(index), end_key = keys.at(has_offsets ? index + 1 : index);

    const bool is_before = entry == 0, is_after = entry > batch.sequences;
    const Range own = clip(is_before  ? 0
                           : is_after ? end
                                      : begin,
                           is_before  ? begin
                           : is_after ? batch.query_capacity
                                      : end,
                           batch.query_capacity);
    if (end < begin) count_atomically(&counts_.falling_offsets);
    const int64_t length = is_before || is_after ? 0 : end_key - (has_offsets ? first_key : 0);
    const bool is_real = !is_before && !is_after;
    const bool is_invalid =
        is_real && (length < 0 || length > batch.key_capacity || begin < 0 || end > batch.query_capacity);
    return align_tokens(args, index, {0, own.begin, own.size(), is_real ? own.size() : 0},
                        {index, 0, batch.key_capacity, static_cast<int>(length)}, is_invalid);
  }

  template <int Mask>
  static HIPATTN_DEVICE int64_t sum_over_lanes(int64_t value) {
    const auto bits = static_cast<uint64_t>(value);
    const uint64_t low = exchange<Mask>(static_cast<uint32_t>(bits));
    value += static_cast<int64_t>(uint64_t{exchange<Mask>(static_cast<uint32_t>(bits >> 32))} << 32 | low);
    if constexpr (Mask > 1) value = sum_over_lanes<Mask / 2>(value);
    return value;
  }

  const Args& args_;
  WorkListCounts& counts_;
  Sequence first_{};  // the thread's, which it then need not read back
  int keys_in_split_[2] = {};
};

}  // namespace hipattn::kernels

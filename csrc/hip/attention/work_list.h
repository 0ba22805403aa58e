// Deals a forward pass's work by the sequences' real lengths. Its template arguments mean nothing to it.
//
// It lists pieces for two launches, one with tiles for decode and one with tall tiles. In each, a sequence is
// split if it has far more than its share of the keys. The list follows from the lengths alone, so reruns
// repeat bit for bit.
//
// There is one workgroup, in which a thread takes a few neighbouring sequences.
//
//   LDS    each wavefront's Counts, for each of the two sums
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
  static constexpr int kLdsBytes = kWorkListLdsBytes;

  static HIPATTN_DEVICE void run(const Args& args, unsigned /*workgroup*/, char* lds) {
    auto* of_waves = reinterpret_cast<Counts*>(lds);
    const int each = ceil_div(args.entries, kThreads);
    const Range own = clip(int64_t{each} * thread_index(), int64_t{each} * (thread_index() + 1), args.entries);

    Counts keys{};
    HIPATTN_NO_UNROLL
    for (int entry = own.begin; entry < own.end; ++entry) {
      const Sequence sequence = from_first_seen_key(args.inputs, read_sequence(args.inputs, entry));
      args.list.sequences[entry].sequence = sequence;
      const Tiles tiles(args, sequence);
      keys += Counts::in_launch(tiles.is_tall, int64_t{tiles.count} * sequence.keys.length,
                                offset_falls(args.inputs.batch, entry) ? 1 : 0);
    }
    const Counts all_keys = sum(keys, of_waves).total;
    // Sequences may then overlap, so one takes the place of them all.
    if (all_keys.rest > 0) spoil(args, own);
    const Counts in_split{args.rules[0].keys_in_split(all_keys.few), args.rules[1].keys_in_split(all_keys.tall), 0};

    Counts pieces{};
    HIPATTN_NO_UNROLL
    for (int entry = own.begin; entry < own.end; ++entry) {
      SequenceWork& work = args.list.sequences[entry];
      const Tiles tiles(args, work.sequence);
      const int splits = splits_of(args, work.sequence, in_split.of(tiles.is_tall));
      work.splits = Divisor::of(splits);
      pieces += counts_of(args, work.sequence, tiles, splits);
    }
    const Sums listed = sum(pieces, of_waves + kWaves);
    list_pieces(args, own, listed.before);
    end_list(args, args.rules[0], listed.total.few);
    end_list(args, args.rules[1], listed.total.tall);
  }

 private:
  static constexpr int kWaves = kThreads / kWaveSize;

  // One for each launch, and a third.
  struct Counts {
    int64_t few, tall, rest;

    static HIPATTN_DEVICE Counts in_launch(bool is_tall, int64_t count, int64_t rest) {
      return {is_tall ? 0 : count, is_tall ? count : 0, rest};
    }
    HIPATTN_DEVICE int64_t of(bool is_tall) const { return is_tall ? tall : few; }
    HIPATTN_DEVICE void operator+=(const Counts& other) {
      *this = {few + other.few, tall + other.tall, rest + other.rest};
    }
  };
  static_assert(2 * kWaves * sizeof(Counts) <= kLdsBytes);

  // Over the threads before this one, and over all.
  struct Sums {
    Counts before, total;
  };

  // Which tiles a sequence takes depends on nothing but its own rows.
  struct Tiles {
    HIPATTN_DEVICE Tiles(const Args& args, const Sequence& sequence) {
      const int rows = sequence.queries.span * args.inputs.group.value;
      is_tall = rows > args.few_rows;
      const int last = is_tall ? args.rules[1].tile_rows.quotient(rows - 1) : args.rules[0].tile_rows.quotient(rows - 1);
      count = rows == 0 ? 0 : last + 1;
    }

    bool is_tall;
    int count;
  };

  static HIPATTN_DEVICE Sequence read_sequence(const AttentionArgs& args, int entry) {
    const BatchArgs& batch = args.batch;
    if (batch.offsets_q.data == nullptr) return sequence_at(args, entry);
    const int index = entry - 1;
    const Tokens queries = packed_tokens(batch.offsets_q, batch.sequences, batch.query_capacity, index);
    if (index < 0 || index == batch.sequences) return {0, queries, {}, 0, false};
    const int64_t length = batch.offsets_k.data == nullptr
                               ? batch.seqlens_k.at(index)
                               : int64_t{batch.offsets_k.at(index + 1)} - batch.offsets_k.at(index);
    const bool is_invalid = length < 0 || length > batch.key_capacity || batch.offsets_q.at(index) < 0 ||
                            batch.offsets_q.at(index + 1) > batch.query_capacity;
    return align_tokens(args, index, queries, {index, 0, batch.key_capacity, static_cast<int>(length)}, is_invalid);
  }

  static HIPATTN_DEVICE bool offset_falls(const BatchArgs& batch, int entry) {
    return batch.offsets_q.data != nullptr && entry > 0 && entry <= batch.sequences &&
           batch.offsets_q.at(entry) < batch.offsets_q.at(entry - 1);
  }

  static HIPATTN_DEVICE void spoil(const Args& args, Range own) {
    HIPATTN_NO_UNROLL
    for (int entry = own.begin; entry < own.end; ++entry) {
      const int queries = entry == 0 ? args.inputs.batch.query_capacity : 0;
      args.list.sequences[entry].sequence = {0, {0, 0, queries, queries}, {}, 0, true};
    }
  }

  static HIPATTN_DEVICE int splits_of(const Args& args, const Sequence& sequence, int64_t keys_in_split) {
    if (args.forced_splits > 0) return args.forced_splits;
    if (sequence.keys.length < keys_in_split) return 1;
    return min_of(sequence.keys.length / static_cast<int>(keys_in_split), kMostListedSplits);
  }

  // Its pieces, and its rows of partial results.
  static HIPATTN_DEVICE Counts counts_of(const Args& args, const Sequence& sequence, const Tiles& tiles, int splits) {
    return Counts::in_launch(tiles.is_tall, tiles.count * splits,
                             splits == 1 ? 0 : int64_t{splits} * sequence.queries.span * args.inputs.heads);
  }

  // The tiles of a split run together, to share its keys in L2. The last, which sees the most, comes first.
  static HIPATTN_DEVICE void list_pieces(const Args& args, Range own, Counts before) {
    HIPATTN_NO_UNROLL
    for (int entry = own.begin; entry < own.end; ++entry) {
      SequenceWork& work = args.list.sequences[entry];
      const Tiles tiles(args, work.sequence);
      const int splits = work.splits.value;
      const int first = (tiles.is_tall ? args.rules[1].first : 0) + static_cast<int>(before.of(tiles.is_tall));
      work.first_piece = first;
      work.pieces = tiles.count * splits;
      work.first_partial = before.rest;
      before += counts_of(args, work.sequence, tiles, splits);
      Piece piece{entry, tiles.count - 1, 0};
      HIPATTN_NO_UNROLL
      for (int index = 0; index < tiles.count * splits; ++index) {
        args.list.pieces[first + index] = piece;
        piece = piece.tile == 0 ? Piece{entry, tiles.count - 1, piece.split + 1} : Piece{entry, piece.tile - 1, piece.split};
      }
    }
  }

  static HIPATTN_DEVICE void end_list(const Args& args, const PieceRule& rule, int64_t pieces) {
    HIPATTN_NO_UNROLL
    for (int piece = rule.first + static_cast<int>(pieces) + thread_index(); piece < rule.end; piece += kThreads)
      args.list.pieces[piece] = {-1, 0, 0};
  }

  static HIPATTN_DEVICE int64_t from_lane(int64_t value, int lane) {
    const auto bits = static_cast<uint64_t>(value);
    const uint64_t low = shuffle(static_cast<uint32_t>(bits), lane);
    return static_cast<int64_t>(uint64_t{shuffle(static_cast<uint32_t>(bits >> 32), lane)} << 32 | low);
  }

  // The whole workgroup must call it.
  static HIPATTN_DEVICE Sums sum(const Counts& own, Counts* of_waves) {
    Counts so_far = own;
    HIPATTN_NO_UNROLL
    for (int distance = 1; distance < kWaveSize; distance *= 2) {
      const int lane = max_of(0, lane_index() - distance);
      const Counts earlier{from_lane(so_far.few, lane), from_lane(so_far.tall, lane), from_lane(so_far.rest, lane)};
      if (lane_index() >= distance) so_far += earlier;
    }
    const int wave = wave_index();
    if (lane_index() == kWaveSize - 1) of_waves[wave] = so_far;
    workgroup_sync();
    Sums sums{{so_far.few - own.few, so_far.tall - own.tall, so_far.rest - own.rest}, {}};
    HIPATTN_UNROLL
    for (int other = 0; other < kWaves; ++other) {
      if (other == wave) sums.before += sums.total;
      sums.total += of_waves[other];
    }
    return sums;
  }
};

}  // namespace hipattn::kernels

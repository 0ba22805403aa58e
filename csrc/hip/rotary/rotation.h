// Rotary embedding of whole tensors. Path, size and variant mean nothing to it.
//
// A thread takes two chunks of a row: both members of some pairs, or columns to copy. It writes only what it
// has read, so out may be x. It uses no LDS.
#pragma once

#include "hip/rotary/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int>
class Rotation {
  static constexpr int kLength = kChunkLength<Type>;

 public:
  using Args = RotationArgs;
  static constexpr int kThreads = kRotationThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    // Workgroup w starts at thread w * kThreads of all rows', a number that need not fit an int.
    auto block = static_cast<int>(workgroup);
    int index = args.row_threads.take_from(block) * kThreads + thread_index();
    const int thread = args.row_threads.take_from(index);
    index += block * kThreads;
    if (index >= args.rows) return;
    const int head = args.heads.take_from(index);
    const int token = args.tokens.take_from(index);
    const Element<Type>* from = static_cast<Element<Type>*>(args.x.data) + args.x.offset(index, token, head);
    Element<Type>* to = static_cast<Element<Type>*>(args.out.data) + args.out.offset(index, token, head);

    const Share share = share_of(args, thread);
    Chunk<Type> chunks[2] = {load(args, from, share, 0), load(args, from, share, 1)};
    int64_t position = 0;
    if (thread < args.rotating_threads && find_position(args, index, token, position))
      rotate(args, chunks, thread * kLength, position);
    store(args, to, share, 0, chunks[0]);
    store(args, to, share, 1, chunks[1]);
  }

 private:
  // Each chunk's first column, and the column before which it must stop.
  struct Share {
    int first[2], end[2];
  };

  static HIPATTN_DEVICE Share share_of(const Args& args, int thread) {
    const int rotated = 2 * args.pairs;
    if (thread >= args.rotating_threads) {
      const int first = rotated + (thread - args.rotating_threads) * 2 * kLength;
      return {{first, first + kLength}, {args.columns, args.columns}};
    }
    const int pair = thread * kLength;
    if (args.tables.interleaved) return {{2 * pair, 2 * pair + kLength}, {rotated, rotated}};
    return {{pair, args.pairs + pair}, {args.pairs, rotated}};
  }

  // False for a token of no sequence.
  static HIPATTN_DEVICE bool find_position(const Args& args, int sequence, int token, int64_t& position) {
    position = token;
    if (args.offsets.data != nullptr) {
      int end = args.sequences;
      if (token < args.offsets.at(0) || token >= args.offsets.at(end)) return false;
      while (end - sequence > 1) {
        const int middle = sequence + (end - sequence) / 2;
        const bool is_later = args.offsets.at(middle) <= token;
        sequence = is_later ? middle : sequence;
        end = is_later ? end : middle;
      }
      position -= args.offsets.at(sequence);
    }
    if (args.first_positions.data != nullptr)
      position += min_of(args.first_positions.at(sequence), int64_t{args.tables.positions});
    return true;
  }

  static HIPATTN_DEVICE void rotate(const Args& args, Chunk<Type> (&chunks)[2], int pair, int64_t position) {
    float cosines[kLength], sines[kLength];
    if (position >= 0 && position < args.tables.positions) {
      read_angles(args, args.tables.cos, position, pair, cosines);
      read_angles(args, args.tables.sin, position, pair, sines);
    } else {
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) cosines[e] = sines[e] = kNaN;
    }
    if (args.tables.interleaved) {
      turn<2, 1>(chunks, cosines, sines, args.conjugate);
    } else {
      turn<1, kLength>(chunks, cosines, sines, args.conjugate);
    }
  }

  // Of the two chunks' elements, pair e has number e * Step and the one `Distance` further.
  template <int Step, int Distance>
  static HIPATTN_DEVICE void turn(Chunk<Type> (&chunks)[2], const float (&cosines)[kLength],
                                  const float (&sines)[kLength], bool conjugate) {
    float turned[2 * kLength];
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      const int first = e * Step, second = first + Distance;
      const float x = to_float<Type>(chunks[first / kLength][first % kLength]);
      const float y = to_float<Type>(chunks[second / kLength][second % kLength]);
      const float sine = conjugate ? -sines[e] : sines[e];
      turned[first] = fused_multiply_add(x, cosines[e], y * -sine);
      turned[second] = fused_multiply_add(y, cosines[e], x * sine);
    }
    chunks[0] = round_run<Type, kLength>(turned);
    chunks[1] = round_run<Type, kLength>(turned + kLength);
  }

  // Pairs past the last repeat its load.
  static HIPATTN_DEVICE void read_angles(const Args& args, const AngleTable& table, int64_t position,
                                         int pair, float (&values)[kLength]) {
    const int64_t row = position * table.position_stride;
    if (args.has_whole_chunks && args.tables.dtype == Type) return read_runs<Type>(table, row + pair, values);
    if (args.has_whole_chunks && args.tables.dtype == DType::f32)
      return read_runs<DType::f32>(table, row + pair, values);
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      values[e] = load_float(table.data, args.tables.dtype,
                             row + min_of(pair + e, args.pairs - 1) * table.pair_stride);
    }
  }

  template <DType Stored>
  static HIPATTN_DEVICE void read_runs(const AngleTable& table, int64_t first, float (&values)[kLength]) {
    constexpr int kRun = kChunkLength<Stored>;
    HIPATTN_UNROLL
    for (int start = 0; start < kLength; start += kRun) {
      const auto run = Chunk<Stored>::load(static_cast<const Element<Stored>*>(table.data) + first + start);
      HIPATTN_UNROLL
      for (int e = 0; e < kRun; ++e) values[start + e] = to_float<Stored>(run[e]);
    }
  }

  // Columns past the end repeat the last one's load, which is this thread's too.
  static HIPATTN_DEVICE Chunk<Type> load(const Args& args, const Element<Type>* row, const Share& share,
                                         int which) {
    const int first = share.first[which], end = share.end[which];
    if (args.has_whole_chunks && first + kLength <= end) return Chunk<Type>::load(row + first);
    Chunk<Type> chunk{};
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) chunk.insert(e, row[min_of(first + e, end - 1) * args.x.column_stride]);
    return chunk;
  }

  static HIPATTN_DEVICE void store(const Args& args, Element<Type>* row, const Share& share, int which,
                                   const Chunk<Type>& chunk) {
    const int first = share.first[which], end = share.end[which];
    if (args.has_whole_chunks && first + kLength <= end) return chunk.store(row + first);
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      if (first + e < end) row[(first + e) * args.out.column_stride] = chunk[e];
    }
  }
};

}  // namespace hipattn::kernels

// K and V on their way through LDS for the pipelined forward, a stage of `Keys` keys at a time:
//
//   LDS    K, V [Keys, Width]    the stage that the workgroup reads
//          K, V [Keys, Width]    the next, which it fills meanwhile; the two then trade places
//
// So one barrier serves a stage. Where loads pass through registers, those hold the stage after the next. A
// stage's K lies kStepKeys ahead of its V, as the pipeline's two products do, and the first keys of K come in
// a stage of their own.
#pragma once

#include "hip/attention/row_stream.h"

namespace hipattn::kernels {

inline constexpr int kStepKeys = 32;

template <DType Type, class Output, int Waves, int Keys, int Width>
class KeyStages {
  using KeyTile = SwizzledTile<Type, Keys, Width>;
  using ValueTile = typename Output::template Tile<Keys, Width>;
  using KeyStream = RowStream<KeyTile, SwizzledLoader<KeyTile, Waves>>;
  using ValueStream = RowStream<ValueTile, typename Output::template Loader<ValueTile, Waves>>;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;

 public:
  static constexpr int kParts = KeyStream::kParts + ValueStream::kParts;
  static constexpr int kBytes = 2 * kStageBytes;

  HIPATTN_DEVICE KeyStages(const AttentionArgs& args, const Tokens& tokens, int head, char* lds)
      : keys_(args.k, tokens, head, args.head_size),
        values_(args.v, tokens, head, args.value_size),
        lds_(lds) {}

  HIPATTN_DEVICE KeyTile keys() const { return KeyTile(lds_ + read_); }
  HIPATTN_DEVICE ValueTile values() const { return ValueTile(lds_ + read_ + KeyTile::kBytes); }

  HIPATTN_DEVICE bool are_fetched() const { return keys_.is_fetched() && values_.is_fetched(); }
  HIPATTN_DEVICE int first_value_key() const { return next_key_ - Keys; }

  // Brings K's first keys, and starts on the first stage. `meanwhile` runs while they are in flight.
  template <class Meanwhile>
  HIPATTN_DEVICE void open(Range range, const Meanwhile& meanwhile) {
    next_key_ = range.begin;
    keys_.open(range);
    values_.open(range);
    keys_.advance(kStepKeys);
    KeyStream first_keys = keys_;
    HIPATTN_UNROLL
    for (int part = 0; part < KeyStream::kParts; ++part) first_keys.fetch(part, keys());
    HIPATTN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      advance(part);
      fetch(part);
    }
    meanwhile();
    HIPATTN_UNROLL
    for (int part = 0; part < KeyStream::kParts; ++part) first_keys.store(part, keys());
    await_lds_loads();
    keys_.gather(next_key_, keys());
    if constexpr (!kLoadsToLds) copy_stage();
    workgroup_sync();
  }

  // These three move a part on. All must move in order, in every stage but the one that `open` brings.
  HIPATTN_DEVICE void advance(int part) {
    if (part == 0) keys_.advance();
    if (part == KeyStream::kParts) values_.advance();
  }
  HIPATTN_DEVICE void store(int part) const {
    if (part < KeyStream::kParts) {
      keys_.store(part, next_keys());
    } else {
      values_.store(part - KeyStream::kParts, next_values());
    }
  }
  HIPATTN_DEVICE void fetch(int part) {
    if (part < KeyStream::kParts) {
      keys_.fetch(part, next_keys());
    } else {
      values_.fetch(part - KeyStream::kParts, next_values());
    }
  }
  HIPATTN_DEVICE void copy_stage() {
    HIPATTN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      advance(part);
      store(part);
      fetch(part);
    }
  }

  // Ends a stage, after the wavefront's last read of it. All the workgroup's wavefronts call it equally
  // often.
  template <bool MayGather = true>
  HIPATTN_DEVICE void swap_stages() {
    await_lds_loads();
    if (MayGather && HIPATTN_RARELY(!are_fetched())) {
      keys_.gather(next_key_ + kStepKeys, next_keys());
      values_.gather(next_key_, next_values());
    }
    workgroup_sync();
    read_ ^= kStageBytes;
    next_key_ += Keys;
  }

 private:
  HIPATTN_DEVICE KeyTile next_keys() const { return KeyTile(lds_ + (kStageBytes ^ read_)); }
  HIPATTN_DEVICE ValueTile next_values() const {
    return ValueTile(lds_ + (kStageBytes ^ read_) + KeyTile::kBytes);
  }

  KeyStream keys_;
  ValueStream values_;
  char* lds_;
  int read_ = kStageBytes;  // where the stage that the workgroup reads starts
  int next_key_ = 0;        // the first of the next stage's V
};

}  // namespace hipattn::kernels

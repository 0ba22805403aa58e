// Dropout's keep bits, which depend on the seed and a score's place alone, never on the tiles or the target.
//
// Philox4x32-10, keyed by seed[0], turns the counter (key / 8, query, sequence * heads + head, seed[1]) into
// eight 16-bit numbers, low half first, one for each of 8 keys. A wavefront draws a byte for each query and 8
// keys into LDS of its own, and then reads the bits in its accumulator's order.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/query_tile.h"

namespace hipattn::kernels {

HIPATTN_DEVICE void philox(uint32_t (&counter)[4], uint64_t key) {
  auto low = static_cast<uint32_t>(key);
  auto high = static_cast<uint32_t>(key >> 32);
  HIPATTN_UNROLL
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9U, high += 0xbb67ae85U) {
    const uint64_t first = uint64_t{0xd2511f53U} * counter[0];
    const uint64_t second = uint64_t{0xcd9e8d57U} * counter[2];
    counter[0] = static_cast<uint32_t>(second >> 32) ^ counter[1] ^ low;
    counter[1] = static_cast<uint32_t>(second);
    counter[2] = static_cast<uint32_t>(first >> 32) ^ counter[3] ^ high;
    counter[3] = static_cast<uint32_t>(first);
  }
}

template <int Queries, int Keys>
class KeepBits {
  static constexpr int kBytesInRow = Keys / 8;

 public:
  // `lds` holds Queries * Keys / 8 bytes for each wavefront. `query_at(row)` gives a QueryRow.
  template <class QueryAt>
  HIPATTN_DEVICE KeepBits(const AttentionArgs& args, char* lds, int sequence, int first_key,
                          const QueryAt& query_at)
      : bytes_(reinterpret_cast<uint8_t*>(lds) + wave_index() * Queries * kBytesInRow) {
    const auto key = static_cast<uint64_t>(args.dropout.seed.at(0));
    const auto stream = static_cast<uint32_t>(args.dropout.seed.at(1));
    const uint32_t first_head = args.dropout.first_head + sequence * args.dropout.heads_per_sequence;
    wave_sync();  // the wavefront has read the last tile's bits
    HIPATTN_NO_UNROLL
    for (int byte = recomputed(lane_index()); byte < Queries * kBytesInRow; byte += kWaveSize) {
      const QueryRow query = query_at(byte / kBytesInRow);
      uint32_t random[4] = {static_cast<uint32_t>(first_key / 8 + byte % kBytesInRow),
                            static_cast<uint32_t>(query.position), first_head + query.head, stream};
      philox(random, key);
      uint32_t bits = 0;
      HIPATTN_UNROLL
      for (int e = 0; e < 8; ++e) {
        bits |= static_cast<uint32_t>((random[e / 2] >> e % 2 * 16 & 0xffffU) >= args.dropout.threshold) << e;
      }
      bytes_[byte] = static_cast<uint8_t>(bits);
    }
    wave_sync();
  }

  HIPATTN_DEVICE bool keeps(unsigned query, unsigned key) const {
    return (whole_word(bytes_[query * kBytesInRow + key / 8]) >> key % 8 & 1U) != 0;
  }

 private:
  uint8_t* bytes_;
};

}  // namespace hipattn::kernels

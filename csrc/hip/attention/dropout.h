// Which weights dropout keeps. That depends on the seed and a score's place alone, never on the tiles or the
// target.
//
// It is multiply-shift hashing: the seed gives each query of each head, and each key, an odd random word, and
// a weight is kept if the product of its two words, modulo 2^32, passes the threshold. So a tile hashes only
// its rows and columns, and costs the same with queries or keys as its rows.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/query_tile.h"

namespace hipattn::kernels {

// MurmurHash3's finalizer: a bijection in which each bit changes every other.
HIPATTN_DEVICE uint32_t avalanche(uint32_t word) {
  word = (word ^ word >> 16) * 0x85ebca6bU;
  word = (word ^ word >> 13) * 0xc2b2ae35U;
  return word ^ word >> 16;
}

// For a wavefront's rows of `Owned`, a QueryTile or a KeyTile.
template <class Scores, class Owned>
class Dropout {
  static constexpr bool kOwnsKeys = Owned::kOwnsKeys;
  static constexpr uint32_t kGoldenRatio = 0x9e3779b9U;

 public:
  Dropout() = default;

  // `head` is that of the streamed queries, on the key side.
  HIPATTN_DEVICE Dropout(const DropoutArgs& args, const Owned& owned, int first_row, int head = 0)
      : threshold_(args.threshold) {
    const auto key = static_cast<uint64_t>(args.seed.at(0));
    const auto stream = static_cast<uint32_t>(args.seed.at(1));
    of_keys_ = avalanche(static_cast<uint32_t>(key) ^ avalanche(stream + kGoldenRatio));
    of_queries_ = avalanche(static_cast<uint32_t>(key >> 32) + of_keys_);
    const uint32_t first_head = args.first_head + owned.sequence().index * args.heads_per_sequence;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const int row = recomputed(first_row + Scores::row(r));
      if constexpr (kOwnsKeys) {
        rows_[r] = key_word(owned.key_at(row));
      } else {
        rows_[r] = query_word(owned.at(row).position, head_salt(first_head + owned.at(row).head));
      }
    }
    if constexpr (kOwnsKeys) of_head_ = head_salt(first_head + head);
  }

  HIPATTN_DEVICE Dropout with_threshold(uint32_t threshold) const {
    Dropout copy = *this;
    copy.threshold_ = threshold;
    return copy;
  }

  // Calls `visit(whether it is kept, row slot, column slot)` for the columns from `first`. The whole
  // wavefront must call it.
  template <class Visit>
  HIPATTN_DEVICE void draw(int first, const Visit& visit) const {
    const int lane = recomputed(lane_index());
    const int own_column = recomputed(Scores::column(0));
    uint32_t hashed = 0;
    HIPATTN_UNROLL
    for (int c = 0; c < Scores::kColumnSlots; ++c) {
      // Each lane hashes one column in kWaveSize.
      if (c * Scores::kLanesPerRow % kWaveSize == 0) {
        const int column = first + c * Scores::kLanesPerRow + lane;
        hashed = kOwnsKeys ? query_word(column, of_head_) : key_word(column);
      }
      const uint32_t word = shuffle(hashed, own_column + Scores::past_first_column(c) % kWaveSize);
      HIPATTN_UNROLL
      for (int r = 0; r < Scores::kRowSlots; ++r) visit(rows_[r] * word > threshold_, r, c);
      if (c % 2 == 1) end_batch_of_loads();  // or all the draws would hold VGPRs at once
    }
  }

  HIPATTN_DEVICE void strike(Scores& weights, int first) const {
    draw(first, [&](bool is_kept, int r, int c)
                    HIPATTN_LAMBDA { weights.at[r][c] = is_kept ? weights.at[r][c] : 0; });
  }

 private:
  HIPATTN_DEVICE uint32_t key_word(uint32_t key) const {
    return avalanche(key * kGoldenRatio + of_keys_) | 1U;
  }
  HIPATTN_DEVICE uint32_t head_salt(uint32_t head) const { return avalanche(head ^ of_keys_); }
  HIPATTN_DEVICE uint32_t query_word(uint32_t query, uint32_t salt) const {
    return avalanche(avalanche(query + of_queries_) ^ salt) | 1U;
  }

  uint32_t threshold_ = 0;
  uint32_t of_keys_ = 0, of_queries_ = 0, of_head_ = 0;  // salts
  uint32_t rows_[Scores::kRowSlots] = {};
};

// A lane's draws for one tile, for backward, which needs them before it has the weights.
template <class Scores>
class KeptBits {
 public:
  HIPATTN_DEVICE void note(bool is_kept, int r, int c) { bits_ |= is_kept ? bit_of(r, c) : 0; }
  HIPATTN_DEVICE void strike(Scores& weights) const {
    weights.for_each([&](float& weight, int r, int c)
                         HIPATTN_LAMBDA { weight = (bits_ & bit_of(r, c)) != 0 ? weight : 0; });
  }

 private:
  static_assert(Scores::kRowSlots * Scores::kColumnSlots <= 32);
  static HIPATTN_DEVICE uint32_t bit_of(int r, int c) { return 1U << (r * Scores::kColumnSlots + c); }

  uint32_t bits_ = 0;
};

}  // namespace hipattn::kernels

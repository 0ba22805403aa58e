// RowGatherer for fp8 records (records.h), which wait in VGPRs and are widened on their way to LDS. A thread
// takes runs of 16 codes, each with the word that holds its scale, and a chunk of the rotary columns.
#pragma once

#include "hip/sparse/records.h"
#include "hip/sparse/row_gatherer.h"
#include "hip/tile/fp8.h"

namespace hipattn::kernels {

template <class Shape>
class RecordGatherer {
  using Grid = RowGrid<Shape>;
  using Tile = KeyTile<Shape>;
  using Values = Chunk<DType::bf16>;
  static constexpr int kCodes = kChunkBytes;
  static constexpr int kStep = Grid::kLanesInRow * kCodes;
  static constexpr int kMostCodes = kV32Record.codes;
  static constexpr int kPasses = kMostCodes / kStep;
  static constexpr int kRotaryLanes = RecordLayout::kRotaryColumns / Values::kLength;
  static_assert(Shape::kType == DType::bf16 && !Shape::kTiles.copies_directly() &&
                Grid::kLanesInRow >= kRotaryLanes);

 public:
  HIPATTN_DEVICE RecordGatherer(const KeyListArgs& list, int head_size)
      : k_(list.k),
        layout_(record_layout(head_size)),
        page_size_(list.page_size.value),
        is_whole_(list.has_whole_chunks),
        is_fnuz_(list.k.dtype == DType::e4m3fnuz) {}

  HIPATTN_DEVICE void begin(const KeyEntry* entries, const Tile& /*tile*/) {
    if (HIPATTN_RARELY(!is_whole_)) return;
    const KeyEntry entry = entries[Grid::key()];
    const char* row = data_ + entry.offset;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      codes_[pass] =
          *reinterpret_cast<const WordsInFlight*>(row + layout_.first_code(entry.slot) + column(pass));
      scales_[pass] = *reinterpret_cast<const uint32_t*>(row + scale_word(entry.slot, column(pass)));
    }
    rotary_ = *reinterpret_cast<const WordsInFlight*>(row + rotary_chunk(entry.slot));
  }

  template <class Fill>
  HIPATTN_DEVICE void land(const KeyEntry* entries, bool is_full, const Tile& tile, const Fill& fill) {
    for_each_slot<0, kLandingSlots>(fill);
    if (HIPATTN_RARELY(!is_whole_ || !is_full)) {
      const KeyEntry entry = entries[Grid::key()];
      if (!is_whole_ || entry.index == kSkipped) gather_bytes(entry);
    }
    if (is_fnuz_) {
      store_codes<DType::e4m3fnuz>(tile);
    } else {
      store_codes<DType::e4m3fn>(tile);
    }
    if (Grid::lane() >= kRotaryLanes) return;
    // V4's head is narrower than the tile, so its rotary columns are written twice.
    const int first = Grid::lane() * Values::kLength;
    bit_cast<Values>(rotary_).store(tile.row_major(Grid::key(), layout_.codes + first));
    if (layout_.is_v4()) bit_cast<Values>(rotary_).store(tile.row_major(Grid::key(), kMostCodes + first));
  }

 private:
  static HIPATTN_DEVICE int column(int pass) { return Grid::lane() * kCodes + pass * kStep; }

  HIPATTN_DEVICE int scale_word(int slot, int column) const {
    return layout_.first_scale(slot, page_size_) + (column >> (layout_.is_v4() ? 8 : 7)) * 4;
  }
  HIPATTN_DEVICE int rotary_chunk(int slot) const {
    return layout_.first_rotary(slot) + Grid::lane() % kRotaryLanes * kChunkBytes;
  }

  HIPATTN_DEVICE float scale_of(int pass) const {
    const uint32_t exponent = scales_[pass] >> column(pass) / 64 % 4 * 8 & 0xff;
    // e8m0's least value is subnormal in a float, and its largest code is NaN.
    const uint32_t power = exponent << 23 | (exponent == 0 || exponent == 0xff ? 1 << 22 : 0);
    return with_packable_nan(bit_cast<float>(layout_.is_v4() ? power : scales_[pass]));
  }

  template <DType Format>
  HIPATTN_DEVICE void store_codes(const Tile& tile) const {
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto codes = bit_cast<Fp8Run<kCodes>>(codes_[pass]);
      const float scale = scale_of(pass);
      HIPATTN_UNROLL
      for (int turn = 0; turn < 2; ++turn) {
        // Eight lanes store together, and lie two chunks apart. So four take their other half, in other
        // banks.
        const int half = turn ^ Grid::lane() / 4 % 2;
        Values values;
        HIPATTN_UNROLL
        for (int w = 0; w < Values::kWords; ++w) {
          const Run<DType::f16, 2> pair{widen_pair<DType::f16, Format>(
              half == 0 ? codes.word[w / 2] : codes.word[2 + w / 2], w % 2 == 1)};
          values.word[w] =
              pack_operand<DType::bf16>(half_to_float(pair[0]) * scale, half_to_float(pair[1]) * scale);
        }
        if (pass + 1 < kPasses || column(pass) < layout_.codes)
          values.store(tile.row_major(Grid::key(), column(pass) + half * Values::kLength));
      }
    }
  }

  // For any layout, and gives a skipped key zeros. VGPRs can't be indexed, so each word enters at the end and
  // moves down to its place.
  HIPATTN_DEVICE void gather_bytes(const KeyEntry& entry) {
    struct Words {
      uint32_t word[4];
    };
    constexpr int kCount = 5 * kPasses + 4;
    uint32_t words[kCount] = {};
    const HeadsView& k = reread(k_);
    HIPATTN_NO_UNROLL
    for (int index = 0; index < kCount && entry.index != kSkipped; ++index) {
      const int pass = index / 5, own = index % 5;
      const int first = pass == kPasses ? rotary_chunk(entry.slot) + 4 * own
                        : own == 4      ? scale_word(entry.slot, column(pass))
                                        : layout_.first_code(entry.slot) + column(pass) + 4 * own;
      // A word never straddles two rows.
      const auto* bytes = static_cast<const uint8_t*>(k.data) + entry.offset +
                          layout_.strided(first, k.position_stride, k.column_stride);
      HIPATTN_UNROLL
      for (int to = 0; to + 1 < kCount; ++to) words[to] = words[to + 1];
      words[kCount - 1] = 0;
      HIPATTN_UNROLL
      for (int byte = 0; byte < 4; ++byte)
        words[kCount - 1] |= uint32_t{bytes[byte * k.column_stride]} << 8 * byte;
    }
    const auto chunk_at = [&](int first) HIPATTN_LAMBDA {
      return bit_cast<WordsInFlight>(
          Words{{words[first], words[first + 1], words[first + 2], words[first + 3]}});
    };
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      codes_[pass] = chunk_at(5 * pass);
      scales_[pass] = words[5 * pass + 4];
    }
    rotary_ = chunk_at(5 * kPasses);
  }

  const HeadsView& k_;
  const char* data_ = static_cast<const char*>(k_.data);
  RecordLayout layout_;
  int page_size_;
  bool is_whole_, is_fnuz_;
  WordsInFlight codes_[kPasses] = {}, rotary_ = {};
  uint32_t scales_[kPasses] = {};
};

}  // namespace hipattn::kernels

// A wavefront's part of a bool or 16-bit mask, which loads a step ahead in pieces of 8 keys of one query.
//
// On AMD a lane holds 8 neighbouring keys of a query, so it keeps its own pieces in VGPRs. Elsewhere, and
// with keys as rows, they pass through LDS of the wavefront's own:
//
//   LDS    [queries, keys / 8] pieces, each in 16 bytes
//
// On AMD, so that one load serves both types, a piece of bools comes with the other half of its 16 bytes.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/load_or_zeros.h"
#include "hip/attention/masking.h"

namespace hipattn::kernels {

template <DType Type, class Scores, class Owned>
class MaskTile {
  static constexpr int kPieceKeys = kChunkLength<Type>;
  static constexpr bool kOwnsKeys = Owned::kOwnsKeys;
  static constexpr int kQueries = kOwnsKeys ? Scores::kColumns : Scores::kRows;
  static constexpr int kKeys = kOwnsKeys ? Scores::kRows : Scores::kColumns;
  static constexpr int kPitch = mask_tile_pitch(kFamily, kKeys, kOwnsKeys);
  static constexpr bool kInLds = kPitch > 0;
  static constexpr unsigned kLanesInQuery = kInLds ? min_of(4, kKeys / kPieceKeys) : Scores::kLanesPerRow;
  static constexpr int kQueryPasses = kQueries * kLanesInQuery / kWaveSize;
  static constexpr int kKeyPasses = kKeys / kPieceKeys / kLanesInQuery;
  static constexpr int kPieces = kQueryPasses * kKeyPasses;
  static constexpr int kOffsets = kOwnsKeys ? 1 : kQueryPasses;
  static_assert(kPieces * kWaveSize * kPieceKeys == kQueries * kKeys && (!kOwnsKeys || kKeyPasses == 1));

 public:
  // `head` is that of the streamed queries, on the key side. `lds` holds all the workgroup's rows.
  HIPATTN_DEVICE MaskTile(const AttentionArgs& args, const Owned& owned, int first_row, int head, char* lds)
      : args_(args),
        owned_(owned),
        first_row_(first_row),
        head_(head),
        lds_(lds + first_row / Scores::kRows * kQueries * kPitch) {
    if (args.mask.data == nullptr) return;
    const uint32_t bytes = args.mask.dtype == DType::boolean ? 1 : 2;
    const unsigned lane = recomputed(lane_index());
    const int first_query = query_at(args, 0, 0).position;
    data_ = static_cast<const char*>(args.mask.data) +
            args.mask.offset(owned.sequence().index, first_query, owned.heads(head).begin) * bytes;
    row_bytes_ = static_cast<uint32_t>(args.mask.position_stride) * bytes;
    const uint32_t key = min_of(first_key(0) + key_of(0, lane), args.batch.key_capacity - 1);
    HIPATTN_UNROLL
    for (int pass = 0; pass < kOffsets; ++pass)
      offsets_[pass] = (query_at(args, 0, query_of(pass, lane)).position - first_query) * row_bytes_ +
                       key * bytes / kChunkBytes * kChunkBytes;
  }

  // For the columns from `first`, once the last ones have been applied. See kGathersMask.
  HIPATTN_DEVICE void fetch(int first, TileFlags flags) {
    if constexpr (kCopiesDirectly) wave_sync();
    const unsigned lane = lane_index(), bytes = flags.has(kReadsBools) ? 1 : 2;
    HIPATTN_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const unsigned query = query_of(index / kKeyPasses, 0), key = key_of(index % kKeyPasses, 0);
      const uint64_t skipped = kOwnsKeys ? uint64_t{first + query} * row_bytes_ : (first + key) * bytes;
      const char* address = add_bytes(data_ + skipped, offsets_[index / kKeyPasses % kOffsets]);
      if constexpr (kCopiesDirectly) {
        char* const to = cell(query_of(0, lane), key_of(0, lane)) + offset_of(query, key);
        // Only a shorter copy passes through L1, which spares L2 the one row of a padding mask.
        const int half = key_of(0, lane) % kChunkBytes;
        if (flags.has(kReadsBools)) {
          copy_async<kPieceKeys>(to + half, address + half, true);
        } else {
          copy_async<2 * kPieceKeys>(to, address, true);
        }
      } else {
        pieces_[index] = *reinterpret_cast<const WordsInFlight*>(address);
      }
    }
    close_copy_group();
  }

  // In place of `fetch`, just before `apply`. VGPRs can't be indexed, so each piece enters at the end and
  // moves down to its place.
  HIPATTN_DEVICE void gather(int first, TileFlags flags) {
    const AttentionArgs& args = reread(args_);
    const unsigned lane = recomputed(lane_index());
    if constexpr (kCopiesDirectly) wave_sync();
    HIPATTN_NO_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const int query = query_of(index / kKeyPasses, lane), key = key_of(index % kKeyPasses, lane);
      const QueryRow row = query_at(args, first, query);
      const int64_t offset = args.mask.offset(owned_.sequence().index, row.position, row.head);
      const Chunk<Type> piece = flags.has(kReadsBools)
                                    ? gather_piece<DType::boolean>(args, offset, first_key(first) + key)
                                    : gather_piece<Type>(args, offset, first_key(first) + key);
      if constexpr (kCopiesDirectly) {
        piece.store(reinterpret_cast<Element<Type>*>(cell(query, key)));
      } else {
        HIPATTN_UNROLL
        for (int to = 0; to < kPieces - 1; ++to) pieces_[to] = pieces_[to + 1];
        pieces_[kPieces - 1] = bit_cast<WordsInFlight>(piece);
      }
    }
  }

  HIPATTN_DEVICE void apply(Scores& scores, TileFlags flags) {
    land();
    if (flags.has(kReadsBools)) {
      for_each_element<DType::boolean>(
          scores, [](float& s, uint32_t is_shown) HIPATTN_LAMBDA { s = is_shown != 0 ? s : -kInfinity; });
      return;
    }
    for_each_element<Type>(
        scores, [](float& s, uint32_t bits) HIPATTN_LAMBDA { s = unpaired(s + to_float<Type>(bits)); });
    // The sum of -inf and a hidden key's NaN or infinity is NaN.
    if (HIPATTN_RARELY(flags.has(kHides))) {
      for_each_element<Type>(scores, [](float& s, uint32_t bits) HIPATTN_LAMBDA {
        s = unpaired(to_float<Type>(bits)) == -kInfinity ? -kInfinity : s;
      });
    }
  }

 private:
  // A lane's pieces, within the tile.
  static HIPATTN_DEVICE int query_of(int pass, unsigned lane) {
    return static_cast<int>(kInLds ? lane / kLanesInQuery : lane % 16) + pass * (kQueries / kQueryPasses);
  }
  static HIPATTN_DEVICE int key_of(int pass, unsigned lane) {
    return static_cast<int>(kInLds ? lane % kLanesInQuery : lane / 16) * kPieceKeys +
           pass * (kKeys / kKeyPasses);
  }
  static HIPATTN_DEVICE unsigned offset_of(unsigned query, unsigned key) {
    return query * kPitch + key / kPieceKeys * kChunkBytes;
  }
  HIPATTN_DEVICE char* cell(unsigned query, unsigned key) const { return lds_ + offset_of(query, key); }

  // Places past the end read the last query's or key's elements.
  HIPATTN_DEVICE QueryRow query_at(const AttentionArgs& args, int first, int query) const {
    QueryRow row{first + query, head_};
    if constexpr (!kOwnsKeys) row = owned_.at(first_row_ + query);
    return {min_of(row.position, args.batch.query_capacity - 1), row.head};
  }
  HIPATTN_DEVICE int first_key(int first) const {
    if constexpr (kOwnsKeys) return owned_.key_at(first_row_);
    return first;
  }

  template <DType Of>
  static HIPATTN_DEVICE Chunk<Type> gather_piece(const AttentionArgs& args, int64_t row_offset, int key) {
    using Piece = Run<Of, kPieceKeys>;
    const int last = args.batch.key_capacity - 1;
    const auto* address = static_cast<const Element<Of>*>(args.mask.data) + row_offset +
                          min_of(key, last) * args.mask.column_stride;
    Chunk<Type> piece{};
    HIPATTN_UNROLL
    for (int e = 0; e < kPieceKeys; ++e) {
      piece.word[e / Piece::kPerWord] |= whole_word(*address) << e % Piece::kPerWord * Piece::kBits;
      if (key + e < last) address += args.mask.column_stride;
    }
    return Of == Type ? piece : Chunk<Type>{{piece.word[0], piece.word[1], piece.word[0], piece.word[1]}};
  }

  HIPATTN_DEVICE void land() {
    if constexpr (kCopiesDirectly) {
      // The copies that have started since may stay in flight.
      close_copy_group();
      wait_for_copy_groups<1>();
    } else if constexpr (kInLds) {
      const unsigned lane = recomputed(lane_index());
      wave_sync();
      HIPATTN_UNROLL
      for (int index = 0; index < kPieces; ++index) {
        bit_cast<Chunk<Type>>(pieces_[index])
            .store(reinterpret_cast<Element<Type>*>(
                cell(query_of(index / kKeyPasses, lane), key_of(index % kKeyPasses, lane))));
      }
    }
    if constexpr (kInLds) wave_sync();
  }

  // Calls `visit(score, the mask's bits)`.
  template <DType Of, class Visit>
  HIPATTN_DEVICE void for_each_element(Scores& scores, const Visit& visit) const {
    using Piece = Run<Of, kPieceKeys>;
    constexpr uint32_t kElement = (1U << Piece::kBits) - 1;
    if constexpr (!kInLds) {
      scores.for_each([&](float& s, int r, int c) HIPATTN_LAMBDA {
        const auto piece = bit_cast<Chunk<Type>>(pieces_[r * kKeyPasses + c / kPieceKeys]);
        const int w = c % kPieceKeys / Piece::kPerWord;
        const uint32_t low = piece.word[w], high = piece.word[(w + 2) % 4];
        const uint32_t word = Of != Type && lane_index() / 16 % 2 == 1 ? high : low;
        const uint32_t bits = word >> c % Piece::kPerWord * Piece::kBits & kElement;
        visit(s, Of == DType::boolean ? whole_word(bits) : bits);
      });
    } else {
      const unsigned row = recomputed(Scores::row(0)), column = recomputed(Scores::column(0));
      const unsigned key = kOwnsKeys ? row : column;
      const char* own = cell(kOwnsKeys ? column : row, key) + key * element_bytes(Of) % kChunkBytes;
      uint32_t pair = 0;
      scores.for_each([&](float& s, int r, int c) HIPATTN_LAMBDA {
        const int rows = Scores::past_first_row(r), columns = Scores::past_first_column(c);
        const int query = kOwnsKeys ? columns : rows, past = kOwnsKeys ? rows : columns;
        const char* address =
            own + offset_of(query, past) + past / kPieceKeys * kPieceKeys * element_bytes(Of) % kChunkBytes;
        if constexpr (kOwnsKeys) {
          visit(s, whole_word(*reinterpret_cast<const Element<Of>*>(address)));
        } else {
          if (c % 2 == 0) pair = *reinterpret_cast<const Choose<Of == Type, uint32_t, uint16_t>*>(address);
          visit(s, pair >> c % 2 * Piece::kBits & kElement);
        }
      });
    }
  }

  const AttentionArgs& args_;
  const Owned& owned_;
  int first_row_, head_;
  char* lds_;
  const char* data_ = nullptr;  // the wavefront's first query
  uint32_t row_bytes_ = 0;
  uint32_t offsets_[kOffsets] = {};
  WordsInFlight pieces_[kPieces] = {};
};

}  // namespace hipattn::kernels

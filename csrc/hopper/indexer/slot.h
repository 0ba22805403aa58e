// A slot of the ring in Hopper's indexer, and how one wave copies rows of q or k into it.
#pragma once

#include "hip/arch/hints.h"
#include "hip/indexer/convert.h"
#include "hopper/common/ring.h"
#include "hopper/indexer/tiles.h"

namespace hipattn::kernels {

// What the consumer waves need to know about a slot's rows. Keys count from the first that they hold.
struct SlotMetadata {
  const void* rows[kSlotRows];  // where they start in their tensor, for the copy alone
  float factors[kSlotRows];     // the keys' scales, or the heads' weights

  float* out;
  IndexRange visible;
  int out_keys;
  bool ends_token, ends_tile;

  int strips;  // with keys: how many are coming. None ends the workgroup.
};
static_assert(sizeof(SlotMetadata) <= kSlotMetadataBytes);

template <DType Type, int Depth, int Variant>
class IndexerSlot {
  static constexpr DType kStored = stored_type(Type, Variant);
  static constexpr int kStoredBytes = element_bytes(kStored);

 public:
  static constexpr HopperIndexerTiles kTiles = hopper_indexer_tiles(Type, Depth, Variant);
  using Stored = Element<kStored>;
  using Tile = WgmmaTile<Type, kSlotRows, Depth>;
  using Slots = Ring<kTiles.slot_bytes(), kTiles.slots(), 1>;
  static_assert(Slots::kBarrierBytes <= kHopperBarrierBytes);

  struct Rows {
    int count, columns;
    int64_t column_stride;
    Access access;
    int copy_bytes;
  };

  HIPATTN_DEVICE explicit IndexerSlot(char* lds) : lds_(lds) {}

  HIPATTN_DEVICE Tile tile() const { return Tile(lds_); }
  HIPATTN_DEVICE SlotMetadata& metadata() const {
    return *reinterpret_cast<SlotMetadata*>(lds_ + Tile::kBytes);
  }

  // 16 rows, as a product's left operand. fp8 lies there in pairs.
  HIPATTN_DEVICE auto hold(int first_row) const {
    return MatrixProduct<kPaired>::template hold<16>(PairedRows{PairedTile(lds_), first_row});
  }

  // Zeros fill the rest of the tile. Copies may still be in flight afterwards.
  template <class Hint>
  HIPATTN_DEVICE void begin_copy(const Rows& rows, char* staging, Hint hint) const {
    wave_sync();  // the metadata's rows are written
    if constexpr (kTiles.rounds) {
      if (rows.copy_bytes == 16) return copy_rounded(rows, staging, hint);
    } else {
      if (!HIPATTN_RARELY(rows.copy_bytes != 16)) return copy_directly<16>(rows, hint);
      if (rows.copy_bytes == 8) return copy_directly<8>(rows, hint);
      if (rows.copy_bytes == 4) return copy_directly<4>(rows, hint);
    }
    copy_elements(rows);
  }

 private:
  static constexpr DType kPaired = is_fp8(Type) ? DType::f16 : Type;
  using PairedTile = WgmmaTile<kPaired, kSlotRows, kTiles.row_bytes / 2>;

  struct alignas(kChunkBytes) Floats {
    float value[4];
  };

  struct PairedRows {
    static constexpr int kDepth = PairedTile::kColumns;
    static constexpr bool kDepthIsMinor = true;

    PairedTile tile;
    int first;  // a multiple of 8, after which the swizzle repeats

    HIPATTN_DEVICE auto address(int row, int depth) const {
      return tile.row_major(row, depth) + first * kPanelColumns<kPaired>;
    }
  };

  static constexpr int kRowBytes = Depth * kStoredBytes;
  static constexpr int kPasses = 8;  // in a batch of copies

  // Copies `Bytes` from `own_byte` of every `Across`, in rows that lie `Step` apart, to `place(pass, byte)`.
  template <int Bytes, int Across, int Step, class Hint, class Place>
  HIPATTN_DEVICE void copy_batch(const Rows& rows, int first_row, int own_byte, Hint hint,
                                 const Place& place) const {
    const char* starts[kPasses];
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      starts[pass] = static_cast<const char*>(metadata().rows[first_row + pass * Step]) + own_byte;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      HIPATTN_UNROLL
      for (int byte = 0; byte < kRowBytes; byte += Across) {
        const int count = own_byte + byte < rows.columns * kStoredBytes ? rows.count - first_row : 0;
        copy_async<Bytes>(place(pass, byte), starts[pass] + byte, pass * Step < count, hint);
      }
    }
  }

  // The place `rows` below `offset`, in bytes. `rows` and the row of `offset` must have no bit in common.
  static HIPATTN_DEVICE int moved_down(int offset, int rows) {
    return (offset ^ rows % 8 * kChunkBytes) + rows * 128;
  }

  template <int Bytes, class Hint>
  HIPATTN_DEVICE void copy_directly(const Rows& rows, Hint hint) const {
    // Two copies of 8 bytes share a row's address, because working those out bounds decode.
    constexpr int kAcross = Bytes == 8 ? 64 : 128;
    constexpr int kStep = kWaveSize * Bytes / kAcross;
    const unsigned own = recomputed(lane_index()) * Bytes;
    const int offset =
        swizzled_offset<Type, kSlotRows>(own / kAcross, own % kAcross / kStoredBytes) * kStoredBytes;
    HIPATTN_NO_UNROLL
    for (int first = 0; first < kSlotRows; first += kPasses * kStep) {
      copy_batch<Bytes, kAcross, kStep>(
          rows, first + own / kAcross, own % kAcross, hint, [&](int pass, int byte) HIPATTN_LAMBDA {
            return lds_ + first * 128 + moved_down(offset ^ byte % 128, pass * kStep) +
                   byte / 128 * 128 * kSlotRows;
          });
    }
  }

  // A producer lane has too few registers for loads in flight, so they land in `staging`. It reads back its
  // own.
  template <class Hint>
  HIPATTN_DEVICE void copy_rounded(const Rows& rows, char* staging, Hint hint) const {
    constexpr unsigned kStagedRows = kStagingBytes / kRowBytes;
    static_assert(kRowBytes == kWaveSize * kChunkBytes);
    const int lane = recomputed(lane_index());
    const int offset = swizzled_offset<Type, kSlotRows>(0, 4 * lane) * element_bytes(Type);
    HIPATTN_NO_UNROLL
    for (unsigned first = 0; first < kSlotRows + kStagedRows; first += kPasses) {
      const auto staged = [&](int pass, int /*byte*/ = 0) HIPATTN_LAMBDA {
        return reinterpret_cast<Floats*>(staging + (first % kStagedRows + pass) * kRowBytes) + lane;
      };
      if (first >= kStagedRows) {
        wait_for_copy_groups<kStagedRows / kPasses - 1>();
        Run<Type, 4> rounded[kPasses];
        HIPATTN_UNROLL
        for (int pass = 0; pass < kPasses; ++pass)
          rounded[pass] = round_run<Type, 4>(Floats(*staged(pass)).value);
        HIPATTN_UNROLL
        for (int pass = 0; pass < kPasses; ++pass)
          rounded[pass].store(reinterpret_cast<Element<Type>*>(lds_ + (first - kStagedRows) * 128 +
                                                               moved_down(offset, pass)));
      }
      if (first < kSlotRows)
        copy_batch<kChunkBytes, kRowBytes, 1>(rows, first, lane * kChunkBytes, hint, staged);
      close_copy_group();
    }
  }

  // A chunk at a time. More loads in flight would push the loader's loop counters out of the registers.
  HIPATTN_DEVICE void copy_elements(const Rows& rows) const {
    const auto source = tile_source<kStored>(
        [&](int row) HIPATTN_LAMBDA { return static_cast<const Stored*>(metadata().rows[row]); }, rows.count,
        rows.columns, rows.column_stride, rows.access);
    constexpr unsigned kChunksInRow = Depth / kChunkLength<Type>;
    const bool goes_down = rows.access == Access::along_columns;
    HIPATTN_NO_UNROLL
    for (unsigned index = recomputed(lane_index()); index < kSlotRows * kChunksInRow; index += kWaveSize) {
      const int row = goes_down ? index % kSlotRows : index / kChunksInRow;
      const int column = (goes_down ? index / kSlotRows : index % kChunksInRow) * kChunkLength<Type>;
      if constexpr (kTiles.rounds) {
        StoredChunk<Type, kStored>::gather(source, row, column)
            .convert(kStored)
            .store(tile().row_major(row, column));
      } else {
        source.gather(row, column).store(tile().row_major(row, column));
      }
    }
  }

  char* lds_;
};

}  // namespace hipattn::kernels

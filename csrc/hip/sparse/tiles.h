// Sparse attention's tile tables. The host plans from the same rows that the device compiles.
#pragma once

#include "hip/sparse/args.h"
#include "hip/tile/tile_table.h"

namespace hipattn::kernels {

// The forward has short and tall tiles, for plain keys and for fp8 records.
enum SparseVariant : int { kShortTiles, kTallTiles, kShortRecordTiles, kTallRecordTiles, kGradientTiles };

constexpr bool reads_records(int variant) {
  return variant == kShortRecordTiles || variant == kTallRecordTiles;
}

// Each size bounds the keys' columns, and goes with a bound on the values'.
inline constexpr int kSmallSparseSize = 192, kLargeSparseSize = 576;
constexpr int value_columns(int size) { return size == kSmallSparseSize ? 128 : 512; }

// A key of a tile: see key_entries.h.
struct alignas(16) KeyEntry {
  int64_t offset;  // of its row, in elements
  int slot;        // in its page, for a record
  int index;
};

struct SparseTiles {
  int waves = 8;
  int rows = 64;  // of the scores. In backward, half are Q's and half are dO's.
  int keys = 16;
  // For the scores, a wavefront takes `score_rows` rows and one of `parts` of the depth. The parts depend on
  // the family and size alone, so that every variant gives a score the same bits.
  int score_rows = 16, parts = 4;
  int reads_ahead = 0;  // of the keys' fragments, if not the atom's usual number
  // For the sums over keys, it takes `sum_rows` rows and `sum_columns` columns.
  int sum_rows = 64, sum_columns = 64;
  int stages = 1;  // tiles of keys in LDS
  int occupancy = 1;
  // A tile's sums run beside the next tile's softmax, for a workgroup that has its compute unit to itself.
  bool defers_sums = false;
  bool is_paired = false;  // see paired_forward.h

  int size = 0, weight_rows = 0, columns = 0;
  ProductKind kind{};

  constexpr int threads() const { return waves * wave_size(kind.family); }
  // Otherwise the next tile waits in VGPRs.
  constexpr bool copies_directly() const { return stages > 1 && !is_paired; }
  // From the tile in use to the one whose entries are published.
  constexpr int tiles_ahead() const { return is_paired ? 3 : stages == 1 ? 2 : stages - 1; }
  constexpr int entry_tiles() const { return tiles_ahead() == 2 ? 4 : 8; }

  // The scalar path keeps its weights in float32.
  constexpr ProductKind weights_kind() const {
    return {kind.family, kind.path, kind.is_matrix() ? kind.dtype : DType::f32};
  }

  // Offsets in LDS.
  constexpr int stage_bytes() const { return kind.padded_bytes(keys, size); }
  constexpr int scores() const { return stages * stage_bytes(); }
  constexpr bool swizzles_scores() const { return kind.reads_across_rows() && keys == 16; }
  constexpr int score_pitch() const { return swizzles_scores() ? keys : keys + 4; }
  constexpr int weights() const {
    return scores() + (is_paired ? 0 : parts * rows * score_pitch() * int{sizeof(float)});
  }
  constexpr int weight_tiles() const { return is_paired ? 2 : 1; }
  constexpr int entries() const {
    return weights() + weight_tiles() * weights_kind().padded_bytes(weight_rows, keys);
  }
  constexpr int row_factors() const { return entries() + entry_tiles() * keys * int{sizeof(KeyEntry)}; }
  constexpr int missing_key_flag() const {
    return row_factors() + weight_tiles() * weight_rows * int{sizeof(float)};
  }
  constexpr int lds_bytes() const { return missing_key_flag() + kChunkBytes; }
};

inline constexpr SetOf<int> kAnyShortTiles{kShortTiles, kShortRecordTiles};

// clang-format off
inline constexpr TileRow<SparseTiles> kMatrixSparseRows[] = {
    {.families = kCdna, .up_to_size = kSmallSparseSize, .variants = kGradientTiles, .tiles = {.waves = 4, .rows = 32, .keys = 32, .parts = 2, .sum_rows = 16, .occupancy = 2}},
    {.families = kCdna, .up_to_size = kSmallSparseSize, .tiles = {.waves = 2, .rows = 16, .keys = 32, .parts = 2, .sum_rows = 16, .occupancy = 4}},
    {.families = kCdna, .variants = kGradientTiles, .tiles = {.keys = 32, .parts = 2, .sum_rows = 16, .sum_columns = 192}},
    {.families = kCdna, .variants = kAnyShortTiles, .tiles = {.waves = 4, .rows = 16, .keys = 32, .parts = 2, .sum_rows = 16, .sum_columns = 128}},
    {.families = Family::cdna4, .tiles = {.keys = 32, .parts = 2, .reads_ahead = 3, .sum_columns = 128, .stages = 3, .is_paired = true}},
    {.families = kCdna, .tiles = {.keys = 32, .parts = 2, .defers_sums = true}},

    {.families = kRdna | Family::nvidia, .up_to_size = kSmallSparseSize, .variants = kGradientTiles, .tiles = {.waves = 4, .rows = 32, .parts = 2, .sum_rows = 16, .occupancy = 3}},
    {.families = kRdna | Family::nvidia, .up_to_size = kSmallSparseSize, .tiles = {.waves = 2, .rows = 16, .parts = 2, .sum_rows = 16, .occupancy = 8}},
    {.families = kRdna, .variants = kGradientTiles, .tiles = {.waves = 16, .sum_rows = 32}},
    {.families = kRdna, .variants = kAnyShortTiles, .tiles = {.rows = 16, .sum_rows = 16, .occupancy = 2}},
    {.families = Family::rdna4, .tiles = {.waves = 16, .reads_ahead = 1, .sum_rows = 32, .occupancy = 2}},
    {.families = Family::rdna3, .tiles = {.waves = 16, .sum_rows = 32}},

    {.families = Family::nvidia, .variants = kGradientTiles, .tiles = {.score_rows = 32, .sum_rows = 32, .sum_columns = 96, .stages = 4}},
    {.families = Family::nvidia, .variants = kShortTiles, .tiles = {.waves = 4, .rows = 16, .sum_rows = 16, .sum_columns = 128, .stages = 3, .occupancy = 3}},
    {.families = Family::nvidia, .variants = kTallTiles, .tiles = {.score_rows = 32, .stages = 4}},
    {.families = Family::nvidia, .variants = kShortRecordTiles, .tiles = {.waves = 4, .rows = 16, .sum_rows = 16, .sum_columns = 128, .occupancy = 2}},
    // A tile that waits in registers leaves no room for more rows.
    {.families = Family::nvidia, .tiles = {.rows = 32, .keys = 32, .sum_rows = 32}},
};

// scalar_products.h divides the work among threads, and not by `score_rows` and `sum_rows`.
inline constexpr TileRow<SparseTiles> kScalarSparseRows[] = {
    {.families = kWave32, .tiles = {.rows = 16, .parts = 16}},
    {.families = kWave64, .tiles = {.waves = 4, .rows = 16, .parts = 16}},
};
// clang-format on
static_assert(lists_every_family(kMatrixSparseRows) &&
              lists_every_family(kScalarSparseRows, KernelPath::scalar));

constexpr SparseTiles sparse_tiles(ProductKind kind, int size, int variant) {
  SparseTiles tiles = kind.is_matrix()
                          ? find_tiles(kMatrixSparseRows, kind.family, kind.dtype, size, variant)
                          : find_tiles(kScalarSparseRows, kind.family, kind.dtype, size, variant);
  tiles.size = size;
  tiles.weight_rows = variant == kGradientTiles ? tiles.rows / 2 : tiles.rows;
  tiles.columns = variant == kGradientTiles ? size : value_columns(size);
  tiles.kind = kind;
  return tiles;
}

// Gives a kernel's parts their tiles as a type.
template <Family TargetFamily, DType Type, KernelPath Path, int Size, int Variant>
struct SparseShape {
  static constexpr DType kType = Type;
  static constexpr int kVariant = Variant;
  static constexpr SparseTiles kTiles = sparse_tiles({TargetFamily, Path, Type}, Size, Variant);
  static constexpr int kSize = Size, kRows = kTiles.rows, kKeys = kTiles.keys, kParts = kTiles.parts;
  static constexpr int kWeightRows = kTiles.weight_rows, kColumns = kTiles.columns;
  static constexpr int kThreads = kTiles.threads(), kAhead = kTiles.tiles_ahead();
  static constexpr int kScorePitch = kTiles.score_pitch();
  static constexpr bool kIsMatrix = kTiles.kind.is_matrix();
  static_assert(kTiles.lds_bytes() <= lds_limit(TargetFamily));
};

}  // namespace hipattn::kernels

// The indexer's tile tables and LDS layout, which the host's plans and the kernels both read.
#pragma once

#include "hip/indexer/args.h"
#include "hip/tile/tile_table.h"

namespace hipattn::kernels {

// A score kernel's `variant` says how q and k are stored. Its DType is what gets multiplied.
inline constexpr int kStoredAsMultiplied = 0;
inline constexpr int kStoredAsF32 = 1;  // and rounded to f16
inline constexpr int kStoredAsFp8 = 2;  // in either format, and widened to f16

inline constexpr int kStepHeads = 32;
inline constexpr int kMaxWorkgroupTokens = 32;     // one for each lane of a ballot
inline constexpr int kMaxWorkgroupWeights = 2048;  // when pipelined, with each token's padded to whole steps
inline constexpr int kTailParts = 4;     // the workgroups that share each of a launch's last groups of tokens
inline constexpr int kRocwmmaTile = 16;  // the side of rocWMMA's fragments

// A workgroup reads all of its tokens' q from L2 for each tile of keys, so it holds as many keys as will fit.
struct IndexerTileChoice {
  int waves = 0, wave_keys = 0;
  int step_depth = 128;  // at most
  int workgroups_per_cu = 2;
  bool overlaps_sums = false;  // see scores_pipelined.h
  int key_passes = 1;          // in which a wavefront's keys go through LDS
};

// clang-format off
inline constexpr TileRow<IndexerTileChoice> kPipelinedIndexerRows[] = {
    {.families = kCdna, .tiles = {.waves = 4, .wave_keys = 64}},
    {.families = kRdna, .tiles = {.waves = 8, .wave_keys = 32}},
    {.families = Family::nvidia, .variants = kStoredAsMultiplied,
     .tiles = {.waves = 4, .wave_keys = 64, .overlaps_sums = true}},
    // A q that must be converted waits in registers, so more threads share it.
    {.families = Family::nvidia, .variants = kStoredAsF32,
     .tiles = {.waves = 8, .wave_keys = 64, .workgroups_per_cu = 1, .overlaps_sums = true, .key_passes = 4}},
    {.families = Family::nvidia, .variants = kStoredAsFp8,
     .tiles = {.waves = 8, .wave_keys = 64, .workgroups_per_cu = 1, .overlaps_sums = true, .key_passes = 2}},
};

inline constexpr TileRow<IndexerTileChoice> kGeneralIndexerRows[] = {
    {.families = kCdna, .types = DType::f32, .up_to_size = 128, .tiles = {.waves = 4, .wave_keys = 32, .step_depth = 64}},
    {.families = kCdna, .types = DType::f32, .tiles = {.waves = 4, .wave_keys = 16, .step_depth = 64}},
    {.families = kCdna, .up_to_size = 128, .tiles = {.waves = 4, .wave_keys = 64}},
    {.families = kCdna, .tiles = {.waves = 4, .wave_keys = 32}},
    {.families = kRdna, .up_to_size = 128, .tiles = {.waves = 8, .wave_keys = 32}},
    {.families = kRdna, .tiles = {.waves = 8, .wave_keys = 16}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kStoredAsMultiplied, .tiles = {.waves = 4, .wave_keys = 64}},
    {.families = Family::nvidia, .variants = kStoredAsMultiplied, .tiles = {.waves = 4, .wave_keys = 32}},
    {.families = Family::nvidia, .up_to_size = 128, .tiles = {.waves = 8, .wave_keys = 32, .workgroups_per_cu = 1}},
    {.families = Family::nvidia, .tiles = {.waves = 8, .wave_keys = 16, .workgroups_per_cu = 1}},
};

// These serve rocWMMA too. Keys stay in LDS, whose size bounds them.
inline constexpr TileRow<IndexerTileChoice> kScalarIndexerRows[] = {
    {.families = Family::cdna4, .tiles = {.waves = 4, .wave_keys = 32, .step_depth = 64}},
    {.families = Family::nvidia, .types = k16Bit, .tiles = {.waves = 4, .wave_keys = 32, .step_depth = 64}},
    {.families = Family::nvidia, .up_to_size = 128, .tiles = {.waves = 4, .wave_keys = 32, .step_depth = 64}},
    {.families = Family::nvidia, .tiles = {.waves = 4, .wave_keys = 16, .step_depth = 64}},
    {.families = kWave32 | kWave64, .types = k16Bit, .up_to_size = 128, .tiles = {.waves = 4, .wave_keys = 32, .step_depth = 64}},
    {.families = kWave32 | kWave64, .types = k16Bit, .tiles = {.waves = 4, .wave_keys = 16, .step_depth = 64}},
    {.families = kWave32 | kWave64, .up_to_size = 128, .tiles = {.waves = 4, .wave_keys = 16, .step_depth = 64}},
    {.families = kWave32 | kWave64, .tiles = {.waves = 2, .wave_keys = 16, .step_depth = 64}},
};
// clang-format on
static_assert(lists_every_family(kPipelinedIndexerRows) && lists_every_family(kGeneralIndexerRows) &&
              lists_every_family(kScalarIndexerRows, KernelPath::scalar));

struct IndexerTiles : IndexerTileChoice {
  ProductKind kind;
  int depth;  // the largest head size
  bool uses_rocwmma, is_pipelined;

  constexpr int threads() const { return waves * wave_size(kind.family); }
  constexpr int keys() const { return waves * wave_keys; }
  constexpr int slices() const { return depth / step_depth; }

  // The parts of LDS, in order.
  constexpr int lds_wave_keys() const { return wave_keys / key_passes; }
  constexpr int wave_key_bytes() const { return slices() * kind.resident_bytes(lds_wave_keys(), step_depth); }
  constexpr int stage_bytes() const {
    return kind.padded_bytes(kStepHeads, step_depth) + (is_pipelined ? 0 : kStepHeads * int{sizeof(float)});
  }
  constexpr int wave_scratch_bytes() const {
    return uses_rocwmma ? wave_keys * kRocwmmaTile * int{sizeof(float)} : 0;
  }
  constexpr int stages_at() const { return waves * wave_key_bytes(); }
  constexpr int scratch_at() const { return stages_at() + 2 * stage_bytes(); }
  constexpr int key_offsets_at() const { return scratch_at() + waves * wave_scratch_bytes(); }
  constexpr int ranges_at() const { return key_offsets_at() + keys() * int{sizeof(int64_t)}; }
  constexpr int weights_at() const { return ranges_at() + kMaxWorkgroupTokens * int{sizeof(IndexRange)}; }
  constexpr int lds_bytes() const {
    return weights_at() + (is_pipelined ? kMaxWorkgroupWeights * int{sizeof(float)} : 0);
  }
};

constexpr IndexerTiles indexer_tiles(Family family, KernelPath path, DType dtype, int depth, int variant,
                                     bool is_pipelined) {
  const ProductKind kind{family, path == KernelPath::matrix ? path : KernelPath::scalar, dtype};
  const auto row_of = [&](const auto& rows) { return find_tiles(rows, family, dtype, depth, variant); };
  IndexerTileChoice choice = !kind.is_matrix() ? row_of(kScalarIndexerRows)
                             : is_pipelined    ? row_of(kPipelinedIndexerRows)
                                               : row_of(kGeneralIndexerRows);
  choice.step_depth = min_of(choice.step_depth, depth);
  return {choice, kind, depth, path == KernelPath::rocwmma, is_pipelined};
}

inline constexpr int kPageCheckThreads = 256;
inline constexpr int kPageCheckEntries = 8 * kPageCheckThreads;  // of the table, for each workgroup

}  // namespace hipattn::kernels

// The forward kernel's tile tables, one for each main loop. The host plans from the same rows that the device
// compiles.
#pragma once

#include "hip/attention/args.h"
#include "hip/tile/tile_table.h"

namespace hipattn::kernels {

// `plain` has taller tiles, and finds the VGPRs for them by leaving out masks, biases, dropout, pages and
// split-KV. `alternative` is `plain` with other tiles, for the calls that those suit and for `tune`.
// `score-mod` has about the same tiles, and takes masks, biases, softcap and dropout: see
// host/attention/kernels.h. `paged` has them too, for 16-bit or fp8 caches. `decode` takes a cache's few
// rows, and has a form for each type of cache.
enum ForwardVariant : int {
  kGeneralForward,
  kPlainForward,
  kAlternativeForward,
  kScoreModForward,
  kPagedForward,
  kFp8PagedForward,
  kDecodeForward,
  kE4m3fnDecodeForward,
  kE4m3fnuzDecodeForward,
};

inline constexpr SetOf<int> kPagedVariants{kPagedForward, kFp8PagedForward};
// The widest heads of the paged and decode variants.
inline constexpr int kLargestPagedSize = 256;

constexpr bool takes_masks(int variant) { return variant == kGeneralForward || variant == kScoreModForward; }
constexpr bool is_paged_variant(int variant) { return kPagedVariants.has(variant); }
constexpr bool splits_keys(int variant) { return variant == kGeneralForward || variant >= kPagedForward; }

// Pages, fp8 and a work list. The general variant does without them where the paged ones exist.
constexpr bool serves_caches(ProductKind kind, int size, int variant) {
  const bool has_paged_variants = kind.is_matrix() && kind.dtype != DType::f32 && size <= kLargestPagedSize;
  return variant == kGeneralForward ? !has_paged_variants : variant >= kPagedForward;
}

constexpr ForwardVariant decode_variant(DType cache) {
  return cache == DType::e4m3fn     ? kE4m3fnDecodeForward
         : cache == DType::e4m3fnuz ? kE4m3fnuzDecodeForward
                                    : kDecodeForward;
}
constexpr DType cache_type(int decode_variant, DType queries) {
  return decode_variant == kE4m3fnDecodeForward     ? DType::e4m3fn
         : decode_variant == kE4m3fnuzDecodeForward ? DType::e4m3fnuz
                                                    : queries;
}

// The size that takes every head, a slice of its columns at a time.
inline constexpr int kAnyHeadSize = 512;

enum class ForwardLoop : uint8_t { tiled, pipelined, wide, decode };

struct ForwardTiles {
  int waves = 4, wave_rows = 16;
  int keys = 64;
  // The next two, and `held`, are cut to the head size.
  int depth = kAnySize;   // columns of Q and K that a product takes at a time
  int values = kAnySize;  // columns of V that one workgroup covers
  int occupancy = 1;      // workgroups on a compute unit
  // The wavefronts that share their rows, and in the wide loop the columns of Q that they keep in VGPRs.
  int peers = 1, held = kAnySize;
  // In LDS: of both K and V in the tiled loop, and of one slice in the wide loop. In decode, the slices in
  // flight.
  int stages = 1;
  // In the tiled loop. A last tile with no more keys than this, as after a class token, skips the rest.
  int tail_keys = 0;
  bool prefetches_unaligned = false;  // see TileLoader

  ForwardLoop loop = ForwardLoop::tiled;
  ProductKind kind{};

  constexpr int rows() const { return waves / peers * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }

  // The tiled loop's offsets in LDS, after Q.
  constexpr int key_tile() const { return kind.resident_bytes(rows(), depth); }
  constexpr int value_tile() const { return key_tile() + kind.tile_bytes(keys, depth, Sum::over_columns); }
  constexpr int stage_bytes() const {
    return value_tile() - key_tile() + kind.tile_bytes(keys, values, Sum::over_rows);
  }
  constexpr int scratch() const { return key_tile() + stages * stage_bytes(); }
  constexpr int mask_tiles() const { return scratch() + kind.scratch_bytes(rows(), keys); }

  // The wide loop's.
  constexpr int wide_stages() const { return (values - held) / depth * kind.padded_bytes(rows(), depth); }
  constexpr int wide_stage_bytes() const {
    return max_of(kind.tile_bytes(keys, depth, Sum::over_columns),
                  kind.tile_bytes(keys, depth, Sum::over_rows));
  }
  constexpr int wide_weights() const { return wide_stages() + stages * wide_stage_bytes(); }
  constexpr int wide_row_values() const { return wide_weights() + kind.padded_bytes(rows(), keys); }
  // A slice of Q that is held passes through the stages and what follows them.
  constexpr int wide_lds_bytes() const {
    return max_of(wide_row_values() + rows() * peers * int{sizeof(float)},
                  wide_stages() + kind.padded_bytes(rows(), depth));
  }

  // Either loop's, in the paged variants.
  constexpr int key_offsets() const { return loop == ForwardLoop::wide ? wide_lds_bytes() : mask_tiles(); }

  // The pipelined loop holds two stages of K and V, in whole panels (swizzled_tile.h).
  constexpr int staged_columns() const { return ceil_div(depth, 64) * 64; }

  // The decode loop's. Its output takes the place of Q.
  constexpr int decode_pitch() const { return values + 4; }
  constexpr int decode_sums() const { return rows() * decode_pitch() * int{sizeof(float)}; }
  constexpr int decode_offsets() const { return decode_sums() + waves * rows() * int{sizeof(RowSums)}; }

  constexpr int lds_bytes(int variant) const {
    if (loop == ForwardLoop::decode) return decode_offsets() + key_offsets_bytes(keys);
    if (loop == ForwardLoop::pipelined) return 4 * keys * staged_columns() * element_bytes(kind.dtype);
    if (is_paged_variant(variant)) return key_offsets() + key_offsets_bytes(keys);
    if (loop == ForwardLoop::wide) return wide_lds_bytes();
    return mask_tiles() +
           (variant == kScoreModForward ? rows() * mask_tile_pitch(kind.family, keys, false) : 0);
  }
};

// clang-format off
// tiled_forward.h, on matrix units.
inline constexpr TileRow<ForwardTiles> kTiledForwardRows[] = {
    {.families = kCdna, .types = DType::f32, .tiles = {.keys = 32, .depth = 128, .values = 128, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 96, .variants = kGeneralForward, .tiles = {.occupancy = 2, .prefetches_unaligned = true}},
    {.families = Family::cdna4, .variants = kGeneralForward, .tiles = {.occupancy = 2}},
    {.families = kCdna, .up_to_size = 128, .variants = kGeneralForward, .tiles = {.keys = 32, .occupancy = 2, .prefetches_unaligned = true}},
    {.families = kCdna, .variants = kGeneralForward, .tiles = {.keys = 32, .occupancy = 2}},
    {.families = Family::cdna4, .up_to_size = 128, .variants = kPagedVariants, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 64, .variants = kPagedVariants, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 128, .variants = kPagedVariants, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2}},
    {.families = kCdna, .variants = kPagedVariants, .tiles = {.waves = 8, .keys = 32}},
    // Two small workgroups, which work during each other's barriers.
    {.families = Family::cdna4, .variants = kAlternativeForward, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 64, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .variants = kAlternativeForward, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2}},
    // gfx90a's float16, which has no pipeline.
    {.families = Family::cdna2, .variants = kScoreModForward, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2}},
    {.families = Family::cdna2, .up_to_size = 128, .tiles = {.waves = 8, .wave_rows = 32}},
    {.families = Family::cdna2, .tiles = {.waves = 8, .keys = 32}},

    {.families = kRdna, .up_to_size = 64, .variants = kGeneralForward},
    {.families = kRdna, .variants = kGeneralForward, .tiles = {.keys = 32}},
    {.families = Family::rdna3, .up_to_size = 96, .variants = kPlainForward, .tiles = {.waves = 8, .tail_keys = 16, .prefetches_unaligned = true}},
    {.families = Family::rdna3, .variants = kPlainForward, .tiles = {.waves = 8, .occupancy = 3, .tail_keys = 16}},
    {.families = Family::rdna4, .up_to_size = 128, .variants = kPlainForward, .tiles = {.waves = 8, .tail_keys = 16, .prefetches_unaligned = true}},
    // Q and the output take most of a lane's VGPRs.
    {.families = Family::rdna4, .up_to_size = 192, .variants = kPlainForward, .tiles = {.waves = 8, .keys = 32}},
    {.families = Family::rdna4, .variants = kPlainForward, .tiles = {.waves = 8, .keys = 16}},
    {.families = kRdna, .variants = kPagedVariants, .tiles = {.waves = 8}},
    {.families = kRdna, .up_to_size = 64, .variants = kScoreModForward, .tiles = {.waves = 8}},
    {.families = kRdna, .variants = kScoreModForward, .tiles = {.waves = 8, .keys = 32}},
    {.families = kRdna, .up_to_size = 64, .variants = kAlternativeForward, .tiles = {.wave_rows = 32, .keys = 32, .stages = 2}},
    {.families = kRdna, .variants = kAlternativeForward, .tiles = {.waves = 8, .keys = 32, .prefetches_unaligned = true}},

    {.families = Family::nvidia, .up_to_size = 64, .variants = kGeneralForward, .tiles = {.occupancy = 3, .prefetches_unaligned = true}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kGeneralForward, .tiles = {.occupancy = 3}},
    {.families = Family::nvidia, .up_to_size = 192, .variants = kGeneralForward, .tiles = {.occupancy = 2}},
    {.families = Family::nvidia, .variants = kGeneralForward, .tiles = {.keys = 32, .occupancy = 2}},
    {.families = Family::nvidia, .up_to_size = 32, .variants = kPlainForward,
     .tiles = {.wave_rows = 32, .occupancy = 3, .stages = 2, .tail_keys = 16, .prefetches_unaligned = true}},
    // With 64 keys, three workgroups would spill.
    {.families = Family::nvidia, .up_to_size = 64, .variants = kPlainForward,
     .tiles = {.wave_rows = 32, .keys = 48, .occupancy = 3, .stages = 2, .tail_keys = 16, .prefetches_unaligned = true}},
    {.families = Family::nvidia, .up_to_size = 96, .variants = kPlainForward,
     .tiles = {.wave_rows = 32, .occupancy = 2, .stages = 2, .tail_keys = 16, .prefetches_unaligned = true}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kPlainForward, .tiles = {.wave_rows = 32, .occupancy = 2, .tail_keys = 16}},
    {.families = Family::nvidia, .variants = kPlainForward, .tiles = {.occupancy = 2, .tail_keys = 16}},
    {.families = Family::nvidia, .up_to_size = 64, .variants = kPagedVariants, .tiles = {.wave_rows = 32, .keys = 48, .occupancy = 3}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kPagedForward, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kFp8PagedForward, .tiles = {.wave_rows = 32, .keys = 48, .occupancy = 2}},
    {.families = Family::nvidia, .variants = kPagedVariants, .tiles = {.keys = 48, .occupancy = 2}},
    {.families = Family::nvidia, .up_to_size = 64, .variants = kScoreModForward, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 3, .stages = 2}},
    {.families = Family::nvidia, .variants = kScoreModForward, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2, .stages = 2}},
    {.families = Family::nvidia, .up_to_size = 64, .variants = kAlternativeForward,
     .tiles = {.occupancy = 4, .stages = 2, .tail_keys = 16, .prefetches_unaligned = true}},
    {.families = Family::nvidia, .variants = kAlternativeForward,
     .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2, .stages = 2, .tail_keys = 16, .prefetches_unaligned = true}},
};

// tiled_forward.h, without them. A wavefront has half as many rows as lanes.
inline constexpr TileRow<ForwardTiles> kScalarForwardRows[] = {
    {.families = Family::nvidia, .up_to_size = 64, .tiles = {.keys = 32, .occupancy = 3}},
    {.families = kWave32, .types = DType::f32, .tiles = {.keys = 32, .depth = 64, .values = 128}},
    {.families = kWave32, .tiles = {.keys = 32, .depth = 128, .values = 128}},
    {.families = kWave64, .types = DType::f32, .tiles = {.waves = 2, .wave_rows = 32, .keys = 32, .depth = 64, .values = 128}},
    {.families = kWave64, .tiles = {.waves = 2, .wave_rows = 32, .keys = 32, .depth = 128, .values = 128}},
};

// pipelined_forward.h. gfx950's loads need a longer stage to land in, and its LDS has the room. The widest heads take a
// SIMD's VGPRs for one wavefront.
inline constexpr TileRow<ForwardTiles> kPipelinedForwardRows[] = {
    // Block masks seldom agree over more than 128 rows.
    {.families = Family::cdna4, .variants = kScoreModForward, .tiles = {.wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .variants = kScoreModForward, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 2}},
    {.families = Family::cdna4, .up_to_size = 64, .tiles = {.wave_rows = 32, .occupancy = 3}},
    {.families = Family::cdna4, .up_to_size = 192, .tiles = {.waves = 8, .wave_rows = 32}},
    {.families = Family::cdna4, .tiles = {.wave_rows = 32}},
    {.families = kCdna, .up_to_size = 64, .tiles = {.wave_rows = 32, .keys = 32, .occupancy = 3}},
    {.families = kCdna, .up_to_size = 128, .tiles = {.waves = 8, .wave_rows = 32, .keys = 32}},
    {.families = kCdna, .tiles = {.wave_rows = 32, .keys = 32}},
};

// wide_forward.h. gfx11 holds each element of Q twice.
inline constexpr TileRow<ForwardTiles> kWideForwardRows[] = {
    {.families = Family::cdna4, .tiles = {.waves = 8, .depth = 256, .peers = 2, .stages = 2}},
    {.families = kCdna, .tiles = {.waves = 8, .depth = 128, .peers = 2, .stages = 2}},
    {.families = Family::rdna3, .up_to_size = 256, .variants = kPlainForward, .tiles = {.waves = 8, .depth = 64, .peers = 2, .held = 128, .stages = 2}},
    {.families = Family::rdna3, .up_to_size = 192, .tiles = {.waves = 8, .keys = 32, .depth = 96, .peers = 2, .held = 96, .stages = 2}},
    {.families = Family::rdna3, .up_to_size = 256, .tiles = {.waves = 8, .keys = 32, .depth = 128, .peers = 2, .held = 128, .stages = 2}},
    {.families = Family::rdna3, .tiles = {.waves = 8, .depth = 64, .peers = 4, .held = 128, .stages = 2}},
    {.families = Family::rdna4, .up_to_size = 192, .tiles = {.waves = 8, .depth = 96, .peers = 2, .stages = 2}},
    {.families = Family::rdna4, .up_to_size = 256, .tiles = {.waves = 8, .depth = 128, .peers = 2, .stages = 2}},
    {.families = Family::rdna4, .tiles = {.waves = 8, .depth = 128, .peers = 4, .held = 256, .stages = 2}},
    {.families = Family::nvidia, .tiles = {.waves = 8, .depth = 128, .peers = 2, .held = 256, .stages = 3}},
};

// decode_forward.h. `keys` are those of all four wavefronts, and about 64 VGPRs are in flight in each.
inline constexpr TileRow<ForwardTiles> kDecodeForwardRows[] = {
    {.families = kCdna, .up_to_size = 64, .tiles = {.keys = 256, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kCdna, .up_to_size = 128, .variants = kDecodeForward, .tiles = {.keys = 128, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kCdna, .up_to_size = 128, .tiles = {.keys = 256, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kCdna, .variants = kDecodeForward, .tiles = {.keys = 128, .depth = 128, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kCdna, .tiles = {.keys = 128, .depth = 128, .occupancy = 2, .peers = 4, .stages = 4}},
    {.families = kRdna | Family::nvidia, .up_to_size = 64, .tiles = {.keys = 128, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kRdna | Family::nvidia, .up_to_size = 128, .variants = kDecodeForward, .tiles = {.occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kRdna | Family::nvidia, .up_to_size = 128, .tiles = {.keys = 128, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kRdna | Family::nvidia, .variants = kDecodeForward, .tiles = {.depth = 128, .occupancy = 2, .peers = 4, .stages = 2}},
    {.families = kRdna | Family::nvidia, .tiles = {.depth = 128, .occupancy = 2, .peers = 4, .stages = 4}},
};
// clang-format on
static_assert(lists_every_family(kDecodeForwardRows) && lists_every_family(kTiledForwardRows) &&
              lists_every_family(kWideForwardRows) &&
              lists_every_family(kScalarForwardRows, KernelPath::scalar));

constexpr ForwardLoop forward_loop(ProductKind kind, int size, int variant) {
  if (!kind.is_matrix() || kind.dtype == DType::f32) return ForwardLoop::tiled;
  if (variant >= kDecodeForward) return ForwardLoop::decode;
  // RDNA's lanes have half of CDNA's VGPRs. Only gfx12's plain loop fits a wide head's Q and output in them.
  const bool is_roomy = !is_rdna(kind.family) || (kind.family == Family::rdna4 && variant == kPlainForward);
  if (size > (is_roomy ? 256 : 128)) return ForwardLoop::wide;
  // Only the tile product restores gfx90a's subnormals.
  const bool has_pipeline = is_cdna(kind.family) &&
                            (variant == kPlainForward || variant == kScoreModForward) &&
                            !kind.flushes_subnormals();
  return has_pipeline ? ForwardLoop::pipelined : ForwardLoop::tiled;
}

constexpr ForwardTiles forward_tiles(ProductKind kind, int size, int variant) {
  if (kind.lacks_matrix_units()) return {.waves = 1, .keys = 16, .depth = 16, .values = 16, .kind = kind};
  const auto find = [&](const auto& rows) {
    return find_tiles(rows, kind.family, kind.dtype, size, variant);
  };
  const ForwardLoop loop = forward_loop(kind, size, variant);
  ForwardTiles tiles = loop == ForwardLoop::decode      ? find(kDecodeForwardRows)
                       : loop == ForwardLoop::wide      ? find(kWideForwardRows)
                       : loop == ForwardLoop::pipelined ? find(kPipelinedForwardRows)
                       : kind.is_matrix()               ? find(kTiledForwardRows)
                                                        : find(kScalarForwardRows);
  tiles.depth = min_of(tiles.depth, size);
  tiles.values = min_of(tiles.values, size);
  tiles.held = min_of(tiles.held, size);
  tiles.loop = loop;
  tiles.kind = kind;
  return tiles;
}

// The merge kernel gives each wavefront this many columns of a row.
inline constexpr int kMergeColumns = 32;
inline constexpr int kMergeThreads = 128;

}  // namespace hipattn::kernels

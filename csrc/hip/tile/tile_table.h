// A tile table has one row for each case of family, type, size and variant. The host plans from the same rows
// that the device compiles.
//
//   inline constexpr TileRow<Tiles> kRows[] = {
//       {.families = kCdna, .types = k16Bit, .up_to_size = 64, .tiles = {.waves = 4, .keys = 64}}, ...};
//   static_assert(lists_every_family(kRows));
#pragma once

#include <cstdlib>

#include "hipattn/types.h"

namespace hipattn::kernels {

// A set of enumerators, or of small numbers.
template <class Value>
class SetOf {
 public:
  template <class... Values>
  constexpr SetOf(Value first, Values... others) : bits_((bit(first) | ... | bit(others))) {}
  static constexpr SetOf all() { return SetOf(Bits{~0U}); }

  constexpr SetOf operator|(SetOf other) const { return SetOf(Bits{bits_ | other.bits_}); }
  constexpr bool has(Value value) const { return (bits_ & bit(value)) != 0; }

 private:
  struct Bits {
    uint32_t bits;
  };
  constexpr explicit SetOf(Bits bits) : bits_(bits.bits) {}
  static constexpr uint32_t bit(Value value) { return 1U << static_cast<unsigned>(value); }

  uint32_t bits_;
};

using Families = SetOf<Family>;
using Types = SetOf<DType>;

// Each names its members, so that a new family never inherits another's tiles.
inline constexpr Families kCdna{Family::cdna2, Family::cdna3, Family::cdna4};
inline constexpr Families kRdna{Family::rdna3, Family::rdna4};
inline constexpr Families kWave32 = kRdna | Families{Family::scalar32, Family::nvidia};
inline constexpr Families kWave64 = kCdna | Family::scalar64;

inline constexpr Types k16Bit{DType::f16, DType::bf16};

inline constexpr int kAnySize = 1 << 30;

template <class Tiles>
struct TileRow {
  Families families;
  Types types = Types::all();
  int up_to_size = kAnySize;
  SetOf<int> variants = SetOf<int>::all();
  Tiles tiles{};
};

// The first row that covers the case. A kernel that has none fails to compile.
template <class Tiles, size_t Count>
constexpr Tiles find_tiles(const TileRow<Tiles> (&rows)[Count], Family family, DType dtype, int size,
                           int variant = 0) {
  for (const TileRow<Tiles>& row : rows) {
    if (row.families.has(family) && row.types.has(dtype) && size <= row.up_to_size &&
        row.variants.has(variant))
      return row.tiles;
  }
  std::abort();
}

// A table of matrix tiles needs only the families that have matrix units.
template <class Tiles, size_t Count>
constexpr bool lists_every_family(const TileRow<Tiles> (&rows)[Count], KernelPath path = KernelPath::matrix) {
  for (int index = 0; index < kFamilyCount; ++index) {
    const auto family = static_cast<Family>(index);
    bool is_listed = path == KernelPath::matrix && !has_matrix_product(family, DType::f16);
    for (const TileRow<Tiles>& row : rows) is_listed = is_listed || row.families.has(family);
    if (!is_listed) return false;
  }
  return true;
}

}  // namespace hipattn::kernels

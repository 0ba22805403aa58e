// Enumerations that host code and kernels share. Kernels include this file, so it stays light.
#pragma once

#include <cstdint>

namespace hipattn {

enum class DType : uint8_t { f16, bf16, f32, boolean, i32, i64, e4m3fn, e4m3fnuz };

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3fn || dtype == DType::e4m3fnuz; }

// In a long kernel AMD's compiler would call it.
[[gnu::always_inline]] constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::e4m3fn:
    case DType::e4m3fnuz:
      return 1;
    case DType::f16:
    case DType::bf16:
      return 2;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::i64:
      return 8;
  }
  return 0;
}

// Which units do the multiplying. `portable` asks for the bodies that AMD GPUs run, on any GPU: the matrix
// one, or the scalar one where the call has none. A plan holds neither it nor `automatic`.
enum class KernelPath : uint8_t { automatic, matrix, scalar, rocwmma, portable };

// Targets that share an instruction set. A target that no family lists is scalar, at its own wave size.
enum class Family : uint8_t { cdna2, cdna3, cdna4, rdna3, rdna4, scalar32, scalar64, nvidia };

// The rest is internal.

inline constexpr int kFamilyCount = static_cast<int>(Family::nvidia) + 1;  // so nvidia stays last

constexpr bool is_cdna(Family family) {
  return family == Family::cdna2 || family == Family::cdna3 || family == Family::cdna4;
}

constexpr bool is_rdna(Family family) { return family == Family::rdna3 || family == Family::rdna4; }

constexpr int wave_size(Family family) { return is_cdna(family) || family == Family::scalar64 ? 64 : 32; }

// The XCDs that take a launch's workgroups in turn, each with its own L2.
constexpr int max_xcds(Family family) { return family == Family::cdna3 || family == Family::cdna4 ? 8 : 1; }

// The most LDS that a workgroup may use on every member of the family.
constexpr int lds_limit(Family family) {
  if (family == Family::cdna4) return 160 * 1024;
  return family == Family::nvidia ? 99 * 1024 : 64 * 1024;
}

// Whether the family has a matrix tile product for operands of this type.
constexpr bool has_matrix_product(Family family, DType dtype) {
  if (dtype == DType::f32) return is_cdna(family);
  if (dtype == DType::e4m3fnuz) return family == Family::cdna3;
  if (dtype == DType::e4m3fn)
    return family == Family::cdna4 || family == Family::rdna4 || family == Family::nvidia;
  return family != Family::scalar32 && family != Family::scalar64 &&
         (dtype == DType::f16 || dtype == DType::bf16);
}

}  // namespace hipattn

// Finds and scales the subnormals in fragments of fp16, for the matrix units that read them as 0. See
// tile/subnormal_products.h. Only CDNA's targets define these.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Brings the least subnormal to the least normal number.
inline constexpr float kSubnormalScale = 1024;

// A parameter that is DType::f16 keeps other targets from looking inside.
template <DType Type>
class Subnormals;

#if defined(HIPATTN_MFMA)

template <>
class Subnormals<DType::f16> {
 public:
  // Two instructions for each word. Times -2, a half loses its sign, zero stays zero, and the other
  // magnitudes come in reverse order.
  template <class Fragment>
  HIPATTN_DEVICE void scan(const Fragment& fragment) {
    const auto pairs = bit_cast<PairsOf<Fragment>>(fragment);
    HIPATTN_UNROLL
    for (const Pair pair : pairs.at) {
      const Pair reversed = pair * opaque(0xfffe);
      greatest_ = reversed > greatest_ ? reversed : greatest_;
    }
  }

  // In any lane. The whole wavefront must call it.
  HIPATTN_DEVICE bool found() const {
    return any_lane(bit_cast<uint32_t>(greatest_) != bit_cast<uint32_t>(both(kReversedLeastNormal)));
  }

  template <class Fragment>
  static HIPATTN_DEVICE bool are_in(const Fragment& fragment) {
    Subnormals subnormals;
    subnormals.scan(fragment);
    return subnormals.found();
  }

  // Subnormals times kSubnormalScale, and 0 for every other value.
  template <class Fragment>
  static HIPATTN_DEVICE Fragment scaled(const Fragment& fragment) {
    constexpr uint16_t kExponent = 0x7c00;
    constexpr uint32_t kScaleAsHalves = 0x64006400;
    auto pairs = bit_cast<PairsOf<Fragment>>(fragment);
    HIPATTN_UNROLL
    for (Pair& pair : pairs.at) {
      const Pair exponent = pair & both(kExponent);
      const Pair is_normal = exponent < opaque(1) ? exponent : opaque(1);
      const Pair subnormals = pair - pair * is_normal;
      pair = bit_cast<Pair>(multiply_halves(bit_cast<uint32_t>(subnormals), kScaleAsHalves));
    }
    return bit_cast<Fragment>(pairs);
  }

  // Infinities and NaN become the largest finite values.
  template <class Fragment>
  static HIPATTN_DEVICE Fragment clamped(const Fragment& fragment) {
    using Signed = Vector<int16_t, 2>;
    constexpr int16_t kLargest = 0x7bff;
    constexpr uint16_t kMostNegative = 0xfbff;
    auto pairs = bit_cast<PairsOf<Fragment>>(fragment);
    HIPATTN_UNROLL
    for (Pair& pair : pairs.at) {
      const auto bits = bit_cast<Signed>(Pair(pair < both(kMostNegative) ? pair : both(kMostNegative)));
      pair = bit_cast<Pair>(Signed(bits < Signed{kLargest, kLargest} ? bits : Signed{kLargest, kLargest}));
    }
    return bit_cast<Fragment>(pairs);
  }

  // Asks the units themselves: where they keep subnormals, as some emulators do, each would count twice.
  static HIPATTN_DEVICE bool are_flushed() {
    using Input = Vector<_Float16, 4>;
    const auto least = bit_cast<Input>(Vector<uint32_t, 2>{static_cast<uint32_t>(recomputed(1)), 0});
    return !any_lane(__builtin_amdgcn_mfma_f32_16x16x16f16(least, least, Vector<float, 4>{}, 0, 0, 0)[0] > 0);
  }

 private:
  using Pair = Vector<uint16_t, 2>;
  template <class Fragment>
  struct PairsOf {
    Pair at[sizeof(Fragment) / sizeof(Pair)];
  };

  static constexpr uint16_t kReversedLeastNormal = 0x10000 - 2 * 0x0400;

  static HIPATTN_DEVICE Pair both(uint16_t value) { return Pair{value, value}; }

  // With a constant that it knows, the compiler would turn one packed instruction into several.
  static HIPATTN_DEVICE Pair opaque(uint16_t value) {
    auto word = bit_cast<uint32_t>(both(value));
#if defined(__HIPCC__)
    asm("" : "+s"(word));
#endif
    return bit_cast<Pair>(word);
  }

  Pair greatest_ = both(kReversedLeastNormal);
};

#endif

}  // namespace hipattn::kernels

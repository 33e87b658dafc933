// The formats of weights and KV caches, with scalar conversions from and to float.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace meshserve {

enum class Format { kFloat32, kBfloat16, kFloat16, kFp8, kInt8 };

inline int64_t SizeOf(Format format) { return format == Format::kFloat32 ? 4 : format >= Format::kFp8 ? 1 : 2; }

struct Bfloat16 {
  static constexpr float kLargest = 0x1.fep127f;
  uint16_t bits;

  static Bfloat16 Nearest(float value) {
    const uint32_t word = __builtin_bit_cast(uint32_t, value);
    return {uint16_t((word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
};

// A format with a shorter exponent than float's. It converts finite values only.
template <typename Bits, int Mantissa, int Bias, int Largest>
struct SmallFloat {
  static constexpr float kLargest = Largest;
  static constexpr int kSign = 8 * sizeof(Bits) - 1;
  static constexpr int kShift = 23 - Mantissa;
  static constexpr uint32_t kRebias = (127 - Bias) << 23;
  // The distance between subnormals.
  static constexpr float kStep = 1.0f / (1 << (Bias - 1 + Mantissa));
  Bits bits;

  static SmallFloat Nearest(float value) {
    const float magnitude = std::fabs(value);
    const uint32_t word = __builtin_bit_cast(uint32_t, magnitude) - kRebias;
    const bool is_subnormal = magnitude < kStep * (1 << Mantissa);
    const uint32_t rounded = is_subnormal ? uint32_t(std::nearbyint(magnitude / kStep))
                                          : (word + (1 << (kShift - 1)) - 1 + (word >> kShift & 1)) >> kShift;
    return {Bits(rounded | uint32_t{std::signbit(value)} << kSign)};
  }
  explicit operator float() const {
    const uint32_t low = bits & ((1u << kSign) - 1);
    const float magnitude = low >> Mantissa ? __builtin_bit_cast(float, (low << kShift) + kRebias) : low * kStep;
    return bits >> kSign ? -magnitude : magnitude;
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, 65504>;
using Fp8 = SmallFloat<uint8_t, 3, 7, 448>;

// Calls `function` with a null pointer to the type of a floating-point format.
template <typename Function>
void WithType(Format format, Function function) {
  switch (format) {
    case Format::kFloat32: return function(static_cast<float*>(nullptr));
    case Format::kBfloat16: return function(static_cast<Bfloat16*>(nullptr));
    case Format::kFloat16: return function(static_cast<Float16*>(nullptr));
    default: return function(static_cast<Fp8*>(nullptr));
  }
}

// The same for a weight, which may also be int8.
template <typename Function>
void WithWeightType(Format format, Function function) {
  if (format == Format::kInt8) return function(static_cast<int8_t*>(nullptr));
  WithType(format, function);
}

}  // namespace meshserve

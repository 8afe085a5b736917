// Tests of floating-point values that read their bits, because -ffast-math removes the usual ones.
#pragma once

#include <bit>
#include <cstdint>

namespace yoke::detail {

inline constexpr std::uint64_t infinity_bits = std::uint64_t{0x7ff} << 52;

/// Returns the bits of `value` without its sign.
inline std::uint64_t magnitude_bits(double value) {
  // The optimiser cannot see through volatile.
  const volatile auto bits = std::bit_cast<std::uint64_t>(value);
  return bits << 1 >> 1;
}

inline bool is_finite(double value) { return magnitude_bits(value) < infinity_bits; }

/// Whether `value` lies in [low, high]. It is false for NaN.
inline bool is_within(double value, double low, double high) {
  return magnitude_bits(value) <= infinity_bits && value >= low && value <= high;
}

/// Whether `value` is zero, positive or positive infinity.
inline bool is_non_negative(double value) {
  return magnitude_bits(value) <= infinity_bits && value >= 0;
}

} // namespace yoke::detail

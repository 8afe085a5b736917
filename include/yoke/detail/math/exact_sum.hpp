// Adds floating-point numbers as one long fixed-point integer, in which order cannot matter.
#pragma once

#include <yoke/detail/device/numbers.hpp>
#include <yoke/detail/math/atomic_add.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Limb k counts units of 2^(digit_bits * k) times the smallest subnormal, in two's complement.
/// A limb is wider than a digit, so carries can wait. The last three count +inf, -inf and NaN.
template <class T>
struct exact_sum {
  using format = float_format<T>;
  using bits = typename format::bits;

  static constexpr unsigned fraction_bits = format::fraction_bits,
                            top_exponent = format::infinity >> fraction_bits;
  static constexpr unsigned digit_bits = sizeof(T) == 8 ? 32 : 16;
  /// With room for the sum of 2^63 of the largest number.
  static constexpr std::size_t digits = (top_exponent + fraction_bits + 64) / digit_bits + 1,
                               size = digits + 3;
  /// Terms that one thread can add before a limb might overflow.
  static constexpr std::size_t most_each = 1024;

  std::array<std::uint64_t, size> limbs;

  void add(const exact_sum& other) {
    for (std::size_t k = 0; k < size; ++k)
      limbs[k] += other.limbs[k];
    carry();
  }

  /// To nearest, ties to even. A sum of zero is +0.
  /// It is put together from bits, so that a CPU which flushes subnormals cannot lose them.
  [[nodiscard]] T rounded() const {
    const auto with_sign = [](bool is_negative, std::uint64_t magnitude) {
      return format::from_bits(static_cast<bits>(magnitude | (is_negative ? format::sign : 0U)));
    };
    const bool above = limbs[digits] != 0, below = limbs[digits + 1] != 0;
    if (limbs[digits + 2] != 0 || (above && below))
      return with_sign(false, format::infinity | std::uint64_t{1} << (fraction_bits - 1));
    if (above || below) return with_sign(below, format::infinity);

    exact_sum magnitude = *this;
    const bool is_negative = static_cast<std::int64_t>(limbs[digits - 1]) < 0;
    for (std::size_t k = 0; is_negative && k < digits; ++k)
      magnitude.limbs[k] = 0 - limbs[k];
    magnitude.carry();
    const auto bit = [&](int i) {
      const auto at = static_cast<unsigned>(i);
      return i >= 0 && (magnitude.limbs[at / digit_bits] >> at % digit_bits & 1) != 0;
    };
    int top = static_cast<int>(digits * digit_bits) - 1;
    while (top >= 0 && !bit(top))
      --top;
    const int last =
        std::max(top - static_cast<int>(fraction_bits), 0); // The lowest bit that is kept.
    std::uint64_t kept = 0;
    for (int i = top; i >= last; --i)
      kept = kept << 1 | bit(i);
    bool is_past_half = false;
    for (int i = 0; i < last - 1; ++i)
      is_past_half = is_past_half || bit(i);
    kept += bit(last - 1) && (is_past_half || bit(last));
    if (last >= static_cast<int>(top_exponent)) return with_sign(is_negative, format::infinity);
    // The leading bit of `kept` adds one to the exponent, as it should.
    const std::uint64_t all = (static_cast<std::uint64_t>(last) << fraction_bits) + kept;
    return with_sign(is_negative, std::min<std::uint64_t>(all, format::infinity));
  }

private:
  void carry() {
    for (std::size_t k = 0; k + 1 < digits; ++k) {
      limbs[k + 1] += static_cast<std::uint64_t>(static_cast<std::int64_t>(limbs[k]) >> digit_bits);
      limbs[k] &= (std::uint64_t{1} << digit_bits) - 1;
    }
  }
};

/// Thread t adds up to `each` elements, from t * start_step by `step`, in limbs of its own, and
/// then adds those to one of `copies` shared sums.
template <class T, class In>
struct add_exactly {
  using sum = exact_sum<T>;
  using bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  static constexpr unsigned own_size = sum::top_exponent / sum::digit_bits + 2;

  In in;
  std::size_t n, start_step, step, each;
  std::uint64_t* shared;
  std::size_t copies;

  __host__ __device__ void operator()(std::size_t t) const {
    std::int64_t own[own_size] = {}; // NOLINT(*-avoid-c-arrays): std::array is host-only.
    std::uint64_t* const total = shared + (t & (copies - 1)) * sum::size;
    const std::size_t first = t * start_step,
                      stop = first + each * step < n ? first + each * step : n;
    std::size_t i = first;
    for (; i + 3 * step < stop; i += 4 * step) { // Several loads are in flight at once.
      const T a = at(i), b = at(i + step), c = at(i + 2 * step), d = at(i + 3 * step);
      add(a, own, total);
      add(b, own, total);
      add(c, own, total);
      add(d, own, total);
    }
    for (; i < stop; i += step)
      add(at(i), own, total);

    for (unsigned k = 0; k < own_size; ++k) { // In halves of 32 bits, so that 2^30 threads can add.
      if (own[k] == 0) continue;
      atomic_add(total + k, static_cast<std::uint32_t>(own[k]));
      atomic_add(total + k + 32 / sum::digit_bits, static_cast<std::uint64_t>(own[k] >> 32));
    }
  }

  __host__ __device__ T at(std::size_t i) const { return in[static_cast<std::ptrdiff_t>(i)]; }

  __host__ __device__ static void add(T value, std::int64_t* own, std::uint64_t* total) {
    const bits all = sum::format::bits_of(value);
    const bool is_negative = all >> (8 * sizeof(T) - 1) != 0;
    const auto exponent = static_cast<unsigned>(all >> sum::fraction_bits) & sum::top_exponent;
    const bits fraction = all & ((bits{1} << sum::fraction_bits) - 1);
    if (exponent == sum::top_exponent)
      return atomic_add(total + sum::digits + (fraction != 0 ? 2 : is_negative), 1);

    const auto magnitude = static_cast<std::make_signed_t<bits>>(
        exponent != 0 ? fraction | bits{1} << sum::fraction_bits : fraction);
    const std::int64_t mantissa = is_negative ? -magnitude : magnitude;
    const unsigned place = exponent != 0 ? exponent - 1 : 0, k = place / sum::digit_bits,
                   shift = place % sum::digit_bits;
    if constexpr (sizeof(T) < 8) {
      own[k] += mantissa << shift;
    } else {
      own[k] += static_cast<std::uint32_t>(mantissa) << shift;
      own[k + 1] += mantissa >> (32 - shift);
    }
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

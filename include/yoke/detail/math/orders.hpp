// The orders in which keys are sorted.
#pragma once

#include <yoke/detail/math/operators.hpp>

#include <cstdint>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The order of a radix sort. For floating point it is `<` made total: NaNs go to the ends.
template <class K, bool Descending>
struct radix_order {
  __host__ __device__ static auto rank(K key) {
    if constexpr (is_floating<K>) {
      using format = float_format<K>;
      const auto all = format::bits_of(key);
      const auto magnitude =
          static_cast<std::conditional_t<sizeof(K) == 8, std::int64_t, std::int32_t>>(
              all & format::magnitude);
      return (all & format::sign) != 0 ? -magnitude : magnitude;
    } else {
      return key;
    }
  }
  /// Returns a number whose lowest 8 * sizeof(K) bits rise in this order.
  static auto unsigned_rank(K key) {
    using bits = std::conditional_t<sizeof(K) == 8, std::uint64_t, std::uint32_t>;
    constexpr bits middle = std::is_unsigned_v<K> ? 0 : bits{1} << (8 * sizeof(K) - 1);
    const bits rising = static_cast<bits>(rank(key)) + middle;
    return Descending ? ~rising : rising;
  }

  __host__ __device__ bool operator()(K a, K b) const {
    return Descending ? rank(b) < rank(a) : rank(a) < rank(b);
  }
};

/// The same order for long double, which has no radix sort.
template <bool Descending>
struct wide_float_order {
  template <class K>
  __host__ __device__ bool operator()(K a, K b) const {
    if (!is_nan(a) && !is_nan(b)) return Descending ? b < a : a < b;
    return radix_order<double, Descending>{}(static_cast<double>(a), static_cast<double>(b));
  }
};

/// The comparator that stands for the user's `less`. Numbers in their natural order get a total
/// one.
template <class K, class Less>
auto order_for(Less less) {
  constexpr bool is_less = is_standard<Less, ::cuda::std::less, K>,
                 is_greater = is_standard<Less, ::cuda::std::greater, K>;
  if constexpr ((is_less || is_greater) && (std::is_arithmetic_v<K> || is_half<K>) &&
                sizeof(K) <= 8) {
    return radix_order<K, is_greater>{};
  } else if constexpr ((is_less || is_greater) && is_floating<K>) {
    return wide_float_order<is_greater>{};
  } else {
    return returning<bool>(less);
  }
}

template <class K, class Order>
inline constexpr bool is_radix_order =
    std::is_same_v<Order, radix_order<K, false>> || std::is_same_v<Order, radix_order<K, true>>;

} // namespace YOKE_ABI
} // namespace yoke::detail

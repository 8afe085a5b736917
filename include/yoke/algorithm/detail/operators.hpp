// Recognises the operators and types that need no user code.
#pragma once

#include <yoke/device/callable.hpp>
#include <yoke/transfer/reducer.hpp>

#include <cuda/functional>

#include <type_traits>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace yoke::detail::inline YOKE_ABI {

template <class T>
inline constexpr bool is_half = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <class T>
inline constexpr bool is_number =
    (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) || is_half<T>;

template <class Op, class T>
constexpr operation operation_of() {
  if (!is_number<T>) return operation::other;
  if (is_standard<Op, ::cuda::std::plus, T>) return operation::sum;
  if (is_standard<Op, ::cuda::std::multiplies, T>) return operation::product;
  if (is_standard<Op, ::cuda::minimum, T>) return operation::minimum;
  return is_standard<Op, ::cuda::maximum, T> ? operation::maximum : operation::other;
}

} // namespace yoke::detail::inline YOKE_ABI

// Recognises the operators and types that need no user code.
#pragma once

#include <yoke/detail/device/callable.hpp>
#include <yoke/transfer/reducer.hpp>

#include <string>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Op, class T>
constexpr operation operation_of() {
  if (!is_number<T>) return operation::other;
  if (is_standard<Op, ::cuda::std::plus, T>) return operation::sum;
  if (is_standard<Op, ::cuda::std::multiplies, T>) return operation::product;
  if (is_standard<Op, minimum, T>) return operation::minimum;
  return is_standard<Op, maximum, T> ? operation::maximum : operation::other;
}

/// A name for T that every compiler agrees on, for ranks to compare.
template <class T>
std::string type_text() {
  if (std::is_same_v<T, __nv_bfloat16>) return "bfloat16";
  if (!is_number<T>) return text({"a type of ", sizeof(T), " bytes"});
  return text({is_floating<T> ? "float" : std::is_signed_v<T> ? "int" : "uint", 8 * sizeof(T)});
}

/// Whether Op is a sum or a product of 16-bit floats. Those are done in float, and rounded once.
template <class T, class Op>
inline constexpr bool is_widened = is_half<T> && (operation_of<Op, T>() == operation::sum ||
                                                  operation_of<Op, T>() == operation::product);

/// The type in which a run of T is combined by Op.
template <class T, class Op>
using accumulator_t = std::conditional_t<is_widened<T, Op>, float, T>;

/// `op`, for arguments of type `accumulator_t<T, Op>`.
template <class T, class Op>
auto accumulating([[maybe_unused]] Op op) {
  if constexpr (!is_widened<T, Op>) {
    return op;
  } else if constexpr (operation_of<Op, T>() == operation::sum) {
    return ::cuda::std::plus<>{};
  } else {
    return ::cuda::std::multiplies<>{};
  }
}

/// A product in which 16-bit floats are multiplied as floats.
struct widening_product {
  template <class A, class B>
  __host__ __device__ auto operator()(const A& a, const B& b) const {
    return convert<widened_t<A>>(a) * convert<widened_t<B>>(b);
  }
};

/// `multiply`, for arguments of types A and B.
template <class A, class B, class Multiply>
auto product_for([[maybe_unused]] Multiply multiply) {
  if constexpr ((is_half<A> || is_half<B>) && is_standard<Multiply, ::cuda::std::multiplies, A>) {
    return widening_product{};
  } else {
    return multiply;
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail

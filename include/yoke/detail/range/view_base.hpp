#pragma once

#include <yoke/range/concepts.hpp>

#include <span>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// A range that is cheap to copy, because it owns no elements.
template <class R>
concept is_view = numbered<R> || std::ranges::enable_borrowed_range<R> || R::is_borrowed;

/// The base of yoke's views. `Kept` are the types in which a view keeps its ranges.
template <class... Kept>
struct view_base {
  static constexpr bool is_borrowed = ((std::is_reference_v<Kept> || is_view<Kept>) && ...);
};

/// How a view keeps an argument of type `R&&`. It refers to a container that has a name, and takes
/// over anything else.
template <class R>
using kept_t = std::conditional_t<std::is_lvalue_reference_v<R> && !is_view<std::remove_cvref_t<R>>,
                                  R, std::remove_cvref_t<R>>;

} // namespace YOKE_ABI
} // namespace yoke::detail

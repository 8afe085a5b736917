// What algorithms accept as ranges and as functions of their elements.
#pragma once

#include <yoke/detail/range/accepts.hpp>
#include <yoke/detail/range/resident.hpp>
#include <yoke/range/binder.hpp>

#include <concepts>
#include <cstddef>
#include <iterator>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class R, intent Intent = intent::read>
using iterator_t = decltype(std::declval<const binder<Intent>&>().bind(std::declval<R&>())(
    std::declval<const chunk&>()));

/// A range that may have no size, as views::repeat has none.
template <class R>
concept readable = requires { typename iterator_t<R>; };

template <class R>
concept sized = requires(R& r) { std::size(r); };

template <class R>
using value_t = iter_value<iterator_t<R>>;

/// F takes an element of `Range`, or the members of a zip's element, and gives an R.
template <class F, class R, class Range, intent Intent = intent::read>
concept element_functor = components<iterator_t<Range, Intent>>::template accepted_by<F, R>;

template <class F, class R>
concept comparator = functor<F, bool, const value_t<R>&, const value_t<R>&>;

template <class Op, class T>
concept binary_operator = functor<Op, T, T, T>;

/// The type that stands for a range in a work_key. A view's iterator tells what it computes.
template <class R, class It = iterator_t<R>>
using model_t = std::conditional_t<std::is_pointer_v<It> || numbered<R>, iter_value<It>, It>;

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// A sharded_vector, a sharded_view, a contiguous host range, yoke::indices, a view of those, or a
/// type of your own: see `binder`.
template <class R>
concept input_range = detail::readable<R> && detail::sized<R>;

/// A range whose elements can be written.
template <class R>
concept output_range =
    input_range<R> && detail::components<detail::iterator_t<R, intent::write>>::is_writable;

/// The type of a range's elements. That of a zip is a cuda::std::tuple.
template <detail::readable R>
using range_value_t = detail::value_t<R>;

} // namespace YOKE_ABI
} // namespace yoke

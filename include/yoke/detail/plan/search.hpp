// Searches over whole containers. Every file that includes yoke compiles its calls of these, and
// each use of the equivalent in std::ranges takes many times as long to compile.
#pragma once

#include <cstddef>

namespace yoke::detail {

/// Returns the index of the first element for which `pred` is true, or else the size.
template <class Range, class Pred>
std::size_t index_where(const Range& range, Pred pred) {
  std::size_t i = 0;
  for (const auto& element : range) {
    if (pred(element)) break;
    ++i;
  }
  return i;
}

template <class Range, class Pred>
bool any_where(const Range& range, Pred pred) {
  return index_where(range, pred) < range.size();
}

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return any_where(range, [&](const T& element) { return element == value; });
}

} // namespace yoke::detail

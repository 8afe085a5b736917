#pragma once

#include <yoke/detail/range/copies.hpp>
#include <yoke/detail/range/view_base.hpp>

#include <span>
#include <utility>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

inline void require_slice(std::size_t first, std::size_t count, std::size_t size) {
  if (first > size || count > size - first)
    throw invalid_argument(text({"views::slice was asked for ", count, " elements from position ",
                                 first, " of a range that has ", size, "."}));
}

template <class Range>
class slice_view : public view_base<Range> {
public:
  slice_view(Range range, std::size_t first, std::size_t count)
      : range_(std::forward<Range>(range)), first_(first), count_(count) {}

  [[nodiscard]] std::size_t size() const { return count_; }

  template <intent Intent>
  [[nodiscard]] auto bind(binder<Intent> b) const {
    return b.shifted(first_).bind(range_);
  }

  [[nodiscard]] yoke::partition partition() const
    requires sharded_range<Range>
  {
    return elements().partition;
  }

  [[nodiscard]] auto to_host() const
    requires sharded_range<Range>
  {
    const shards part = elements();
    return part.to_vector<value_t<Range>>(part.partition);
  }

private:
  friend resident_traits<slice_view>;

  Range range_;
  std::size_t first_, count_;

  [[nodiscard]] shards elements() const {
    require_slice(first_, count_, std::size(range_)); // The vector may have been replaced.
    return slice_of(shards_of(range_), first_, count_);
  }
};

template <sharded_range Range>
struct resident_traits<slice_view<Range>> {
  static shards shards_of(const slice_view<Range>& slice) { return slice.elements(); }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke::views {
inline namespace YOKE_ABI {

/// Elements [first, first + count) of a range. Throws invalid_argument if they pass its end.
///
/// A slice of a vector on the devices also has `partition()`, and `to_host()`, which waits and
/// downloads only those elements. One that is only read need not line up with an algorithm's other
/// ranges: the elements that lie on another device are copied across for the call.
template <detail::readable Range>
[[nodiscard]] auto slice(Range&& range, std::size_t first, std::size_t count) {
  if constexpr (detail::sized<Range>) detail::require_slice(first, count, std::size(range));
  using kept = detail::kept_t<Range>;
  if constexpr (detail::host_range<Range> && (std::is_reference_v<kept> || detail::is_view<kept>)) {
    return std::span(std::data(range) + first, count);
  } else {
    return detail::slice_view<kept>(std::forward<Range>(range), first, count);
  }
}

/// The same elements of every copy of a replicated buffer, as a replicated_view: a bucket of a
/// gradient, for a collective. The buffer must outlive it.
template <detail::replicated_range Buffer>
[[nodiscard]] auto slice(Buffer&& buffer, std::size_t first, std::size_t count) {
  detail::require_slice(first, count, buffer.size());
  return detail::slice_of_copies(buffer, first, count);
}

YOKE_ACCEPTS(slice, "(range or replicated, first, count)." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke::views

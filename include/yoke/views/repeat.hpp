#pragma once

#include <yoke/detail/range/view_base.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
struct repeat_view : view_base<> {
  T value;

  template <intent Intent>
  [[nodiscard]] auto bind(binder<Intent> /*b*/) const {
    return [it = repeated(value)](const chunk& /*c*/) { return it; };
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke::views {
inline namespace YOKE_ABI {

/// One value for every item. It has no length, so use it in a zip, in a slice, or as the values of
/// an algorithm that has keys.
template <detail::element T>
[[nodiscard]] auto repeat(const T& value) {
  return detail::repeat_view<T>{{}, value};
}

} // namespace YOKE_ABI
} // namespace yoke::views

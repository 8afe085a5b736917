#pragma once

namespace yoke::detail {

/// Any braced list that is neither empty nor designated.
///
/// In a template, nvcc 13.0 drops the designators of `w = {.a = 1, .c = 3}`, and so sets the wrong
/// fields. An aggregate that deletes its assignment from this type makes that a compile error.
/// Write `w = type{.a = 1, .c = 3}` there.
struct positional_list {
  template <class First, class... Rest>
  positional_list(First&& first, Rest&&... rest); // NOLINT(bugprone-forwarding-reference-overload)
};

} // namespace yoke::detail

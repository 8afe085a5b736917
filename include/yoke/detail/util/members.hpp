// Tells whether a type has a member of some name, whatever its signature. An optional function with
// the wrong signature would otherwise never be called, and nobody would know.
#pragma once

#include <type_traits>

namespace yoke::detail {

struct optional_names {
  int observe, knows, take_over;
};

/// A name is ambiguous here if `T` has it too, even as a template or several overloads.
template <class T>
struct beside_optional_names : T, optional_names {};

#define YOKE_NAMES_MEMBER(name)                                                                    \
  template <class T>                                                                               \
  concept names_##name = requires { requires std::is_member_function_pointer_v<decltype(&T::name)>; } ||  \
      (!std::is_final_v<T> && !requires { &T::name; } && !requires { &beside_optional_names<T>::name; })
YOKE_NAMES_MEMBER(observe);
YOKE_NAMES_MEMBER(knows);
YOKE_NAMES_MEMBER(take_over);
#undef YOKE_NAMES_MEMBER

} // namespace yoke::detail

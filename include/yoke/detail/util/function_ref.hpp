#pragma once

#include <memory>
#include <type_traits>

namespace yoke::detail {

template <class Signature>
class function_ref;

/// Refers to a callable object without owning it, so use it only as a parameter. Unlike
/// std::function it never allocates, and it takes little time to compile.
template <class R, class... Args>
class function_ref<R(Args...)> {
public:
  function_ref() = default;

  template <class F>
    requires(!std::is_same_v<F, function_ref>)
  function_ref(const F& f) noexcept
      : object_(std::addressof(f)), call_([](const void* object, Args... args) {
          return static_cast<R>((*static_cast<const F*>(object))(args...));
        }) {}

  R operator()(Args... args) const { return call_(object_, args...); }
  explicit operator bool() const noexcept { return call_ != nullptr; }

private:
  const void* object_ = nullptr;
  R (*call_)(const void*, Args...) = nullptr;
};

} // namespace yoke::detail

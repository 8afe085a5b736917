#pragma once

#include <yoke/range/chunk_loop.hpp>

namespace yoke::inline YOKE_ABI {

/// Calls `f` on every element, in no order. `f` may change the elements that are not const.
///
/// A host range is streamed through the devices, and is copied back unless it is const. The call
/// waits only for that. Throws what chunk_loop::run throws.
template <input_range In, element_function<void, In, intent::update> F>
void for_each(pool_base& pool, In&& in, F f) {
  using namespace detail;
  builtin_loop loop(pool, work_key::of<void(model_t<In>, F)>("for_each"));
  const auto elements = loop.updates(in);
  loop.run([&](chunk& c) {
    with_components(elements(c), [&](auto... its) {
      launch(c, c.size(),
             call_at<void, callable<void, portable_t<F>>, decltype(its)...>{
                 returning<void>(f), ::cuda::std::make_tuple(its...)});
    });
  });
}

YOKE_ACCEPTS(for_each, "(pool, range, f), where f takes an element, or each member of a zip. It "
                       "can take by reference only what is not const." YOKE_RANGES);

} // namespace yoke::inline YOKE_ABI

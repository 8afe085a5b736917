#pragma once

#include <yoke/detail/algorithm/transform.hpp>
#include <yoke/detail/range/copies.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
struct progression {
  T init, step;
  __host__ __device__ T operator()(std::size_t i) const {
    using W = widened_t<T>;
    return static_cast<T>(static_cast<W>(init) + static_cast<W>(step) * static_cast<W>(i));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] = f(i).
///
/// A host range is streamed through the devices, and the call waits only for that. Throws what
/// chunk_loop::run throws.
template <output_range Out, detail::functor<range_value_t<Out>, std::size_t> F>
void tabulate(pool_base& pool, Out&& out, F f) {
  detail::transform_range(pool, "tabulate", indices(std::size(out)), out, f);
}

/// Sets every element to `value`. It waits and throws as tabulate does.
template <output_range Out>
void fill(pool_base& pool, Out&& out, const range_value_t<Out>& value) {
  detail::transform_range(pool, "fill", indices(std::size(out)), out,
                          detail::constant<range_value_t<Out>>{value});
}

/// Sets every element of every copy to `value`. It does not wait. Throws invalid_argument if the
/// buffer belongs to another pool.
template <detail::writable_copies G>
void fill(pool_base& pool, G&& g, const detail::copy_value_t<G>& value) {
  using namespace detail;
  if (g.size() == 0) return;
  pool.each_device([&](shard& s) {
    on_backend(s, [&](auto on) {
      transform_items(on, g.size(), g.on(s).data(), constant<copy_value_t<G>>{value},
                      counting_iterator<>(0));
    });
  });
}

/// out[i] = init + step * i. It waits and throws as tabulate does.
template <output_range Out>
void sequence(pool_base& pool, Out&& out, range_value_t<Out> init = 0,
              range_value_t<Out> step = 1) {
  detail::transform_range(pool, "sequence", indices(std::size(out)), out,
                          detail::progression<range_value_t<Out>>{init, step});
}

YOKE_ACCEPTS(
    tabulate,
    "(pool, writable range, f), where f takes an index and returns an element." YOKE_RANGES);
YOKE_ACCEPTS(fill, "(pool, writable range or replicated, value)." YOKE_RANGES);
YOKE_ACCEPTS(sequence, "(pool, writable range of numbers, init, step)." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke

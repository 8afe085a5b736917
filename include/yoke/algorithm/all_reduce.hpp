#pragma once

#include <yoke/algorithm/detail/collective.hpp>

#include <tuple>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Op, class... Buffers>
void all_reduce_each(pool_base& pool, Op op, const partition* used, Buffers&... buffers) {
  collective_call call(pool, used);
  std::vector<const shards*> seen;
  const auto add = [&]<class T>(const shards& g, std::type_identity<T>) {
    for (const shards* earlier : seen) {
      if (earlier->data == g.data && earlier->partition == g.partition &&
          earlier->element_bytes == sizeof(T))
        return; // A buffer that is named twice is reduced once.
      if (overlap_of({g, true}, {*earlier, true}) != overlap::none)
        throw invalid_argument(
            "all_reduce was given buffers that overlap. Pass each element once.");
    }
    call.add_reduction<T>(g, 0, g.partition.counts()[0], collective_call::every_copy(g), op);
    seen.push_back(&g);
  };
  (add(call.written("all_reduce", buffers), std::type_identity<copy_value_t<Buffers>>{}), ...);
  call.run("all_reduce");
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Combines the copies element by element, and leaves the same bits in each. Stream-ordered.
/// `op` need only be associative: the devices are combined in the pool's order.
template <detail::writable_copies G, detail::combines<G> Op>
void all_reduce(pool_base& pool, G&& g, Op op) {
  detail::all_reduce_each(pool, op, nullptr, g);
}

/// Reads only the devices that had items in `used`, and writes all.
template <detail::writable_copies G, detail::combines<G> Op>
void all_reduce(pool_base& pool, G&& g, Op op, const partition& used) {
  detail::all_reduce_each(pool, op, &used, g);
}

/// Several buffers in one call: `all_reduce(pool, std::tie(g, loss), op)`.
template <detail::writable_copies... Gs, class Op>
  requires(detail::combines<Op, Gs> && ...)
void all_reduce(pool_base& pool, std::tuple<Gs&...> buffers, Op op) {
  std::apply([&](Gs&... g) { detail::all_reduce_each(pool, op, nullptr, g...); }, buffers);
}

template <detail::writable_copies... Gs, class Op>
  requires(detail::combines<Op, Gs> && ...)
void all_reduce(pool_base& pool, std::tuple<Gs&...> buffers, Op op, const partition& used) {
  std::apply([&](Gs&... g) { detail::all_reduce_each(pool, op, &used, g...); }, buffers);
}

} // namespace YOKE_ABI
} // namespace yoke

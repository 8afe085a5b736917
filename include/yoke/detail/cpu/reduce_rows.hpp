#pragma once

#include <yoke/detail/device/cpu_for.hpp>
#include <yoke/detail/range/backends.hpp>
#include <yoke/detail/range/iterators.hpp>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Rows, class Out, class T, class Op>
void reduce_each_row(on_cpu /*on*/, std::size_t n, Rows rows, std::size_t /*mean_length*/, Out out,
                     T init, Op op) {
  cpu_for(n, [=](std::size_t row) {
    T sum = init;
    const iter_value<Rows> values = item(rows, row);
    for (std::size_t i = 0; i < values.size(); ++i)
      sum = op(sum, convert<T>(values[i]));
    store(out, row, sum);
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

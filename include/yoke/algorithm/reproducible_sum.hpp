#pragma once

#include <yoke/algorithm/detail/exact_sum.hpp>
#include <yoke/algorithm/detail/partials.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
struct add_copies {
  const std::uint64_t* copies;
  std::size_t count;
  std::uint64_t* sums;
  __host__ __device__ void operator()(std::size_t limb) const {
    std::uint64_t sum = 0;
    for (std::size_t k = 0; k < count; ++k)
      sum += copies[k * exact_sum<T>::size + limb];
    sums[limb] = sum;
  }
};

template <class In>
exact_sum<value_t<In>> sum_exactly(pool_base& pool, const In& in) {
  using T = value_t<In>;
  using sum = exact_sum<T>;
  auto source = reading(in);
  sweep items(pool, work_key::of<T>("reproducible_sum"), {&source});
  partials<sum> results(items.pool());
  items.waits = true;
  items.run([&](chunk& c) {
    // Neighbouring GPU threads add to different copies, so that their atomics do not queue.
    const std::size_t copies = c.d.is_gpu() && c.size > 1 << 16 ? 32 : 1;
    const std::size_t each =
        c.d.is_gpu() ? std::clamp<std::size_t>(c.size >> 12, 16, sum::most_each) : sum::most_each;
    const std::size_t threads = ceil_div(c.size, each);
    std::uint64_t* const limbs = c.s.scratch<std::uint64_t>(copies * sum::size).data();
    c.d.main.fill(limbs, std::byte{0}, copies * sizeof(sum));
    launch(c.d, threads,
           add_exactly<T>{source.at(c), c.size, c.d.is_gpu() ? 1 : each, c.d.is_gpu() ? threads : 1,
                          each, limbs, copies});
    if (copies > 1) launch(c.d, sum::size, add_copies<T>{limbs, copies, limbs});
    fetch(c.d, results.add(c)->limbs.data(), limbs, sum::size);
  });
  std::vector<partial<sum>> parts;
  results.append_to(parts);
  sum total{};
  for (const partial<sum>& part : parts)
    total.add(part.value);
  return total;
}

template <class R>
concept real_range = stored_range<R> && is_floating<value_t<R>> && sizeof(value_t<R>) <= 8;

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// The exact sum of floating-point numbers, rounded once to nearest. So it has the same bits for
/// every split, device count and backend. NaN, or infinities of both signs, give the one quiet NaN.
template <detail::real_range In>
[[nodiscard]] detail::value_t<In> reproducible_sum(pool_base& pool, const In& in) {
  return detail::sum_exactly(pool, in).rounded();
}

} // namespace YOKE_ABI
} // namespace yoke

#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke::detail::inline YOKE_ABI {

template <class T>
struct candidate {
  T value;
  std::size_t index;
};

template <class T, class In>
struct candidate_at {
  In in;
  std::size_t first;
  __host__ __device__ candidate<T> operator()(std::size_t i) const {
    return {in[static_cast<std::ptrdiff_t>(i)], first + i};
  }
};

/// Ties go to the lower index, which makes it commute.
template <class T, class Less, bool Largest>
struct better {
  Less less;
  [[nodiscard]] __host__ __device__ bool beats(const T& a, const T& b) const {
    return Largest ? less(b, a) : less(a, b);
  }
  __host__ __device__ candidate<T> operator()(const candidate<T>& a, const candidate<T>& b) const {
    return (a.index < b.index ? beats(b.value, a.value) : !beats(a.value, b.value)) ? b : a;
  }
};

template <bool Largest, class In, class Less>
std::size_t extreme_element(pool_base& pool, const In& in, Less less) {
  using T = value_t<In>;
  auto source = reading(in);
  sweep items(pool, model_name<void(T, Less)>(Largest ? "max_element" : "min_element"), {&source});
  const auto best = reduce_sweep<candidate<T>>(
      items, {}, better<T, callable<bool, portable_t<Less>>, Largest>{returning<bool>(less)},
      [&](chunk& c) {
        return tabulated(candidate_at<T, decltype(source.at(c))>{source.at(c), c.first});
      });
  return best ? best->index : 0;
}

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// The index of the first smallest element; 0 if there is none.
template <detail::input_range In, detail::comparator<In> Less = ::cuda::std::less<>>
[[nodiscard]] std::size_t min_element(pool_base& pool, const In& in, Less less = {}) {
  return detail::extreme_element<false>(pool, in, less);
}

/// The index of the first largest element; 0 if there is none.
template <detail::input_range In, detail::comparator<In> Less = ::cuda::std::less<>>
[[nodiscard]] std::size_t max_element(pool_base& pool, const In& in, Less less = {}) {
  return detail::extreme_element<true>(pool, in, less);
}

} // namespace yoke::inline YOKE_ABI

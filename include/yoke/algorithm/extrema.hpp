#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class Index>
struct candidate {
  T value;
  Index index;
};

/// Positions in a chunk fit in 32 bits, which makes the kernel cheaper.
template <class T, class In>
struct candidate_at {
  In in;
  __host__ __device__ candidate<T, std::uint32_t> operator()(std::size_t i) const {
    return {in[static_cast<std::ptrdiff_t>(i)], static_cast<std::uint32_t>(i)};
  }
};

/// Ties go to a number before a NaN, and then to the lower index, which makes it commute. Under
/// `<` a NaN ties with everything; `IsPlain` says that this holds without asking the comparator.
template <class Less, bool Largest, bool IsPlain>
struct better {
  Less less;
  template <class T, class Index>
  __host__ __device__ candidate<T, Index> operator()(const candidate<T, Index>& a,
                                                     const candidate<T, Index>& b) const {
    const auto &low = Largest ? a : b, &high = Largest ? b : a;
    const bool a_is_nan = is_nan(a.value), b_is_nan = is_nan(b.value);
    const bool b_wins_tie = a_is_nan != b_is_nan ? a_is_nan : b.index < a.index;
    const bool is_b =
        IsPlain && (a_is_nan || b_is_nan)
            ? b_wins_tie
            : less(low.value, high.value) || (b_wins_tie && !less(high.value, low.value));
    return is_b ? b : a;
  }
};

template <bool Largest, class In, class Less>
std::size_t extreme_element(pool_base& pool, const In& in, Less less) {
  using T = value_t<In>;
  using local = candidate<T, std::uint32_t>;
  constexpr bool is_plain =
      is_standard<Less, ::cuda::std::less, T> || is_standard<Less, ::cuda::std::greater, T>;
  const better<callable<bool, portable_t<Less>>, Largest, is_plain> choose{returning<bool>(less)};
  auto source = reading(in);
  sweep items(pool, work_key::of<void(T, Less)>(Largest ? "max_element" : "min_element"),
              {&source});
  std::optional<local> no_init;
  const partials<local> results = reduce_chunks(items, no_init, choose, [&](chunk& c) {
    return tabulated(candidate_at<T, decltype(source.at(c))>{source.at(c)});
  });
  std::vector<partial<local>> of_chunks;
  results.append_to(of_chunks);
  std::vector<partial<candidate<T, std::size_t>>> all;
  for (const auto& [first, best] : of_chunks)
    all.push_back({first, {best.value, first + best.index}});
  accumulate(items.pool(), results.some_device(), all, choose);
  return all.empty() ? 0 : all.back().value.index;
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// The index of the first smallest element, ignoring NaN; 0 if there is none.
template <detail::input_range In, detail::comparator<In> Less = ::cuda::std::less<>>
[[nodiscard]] std::size_t min_element(pool_base& pool, const In& in, Less less = {}) {
  return detail::extreme_element<false>(pool, in, less);
}

/// The index of the first largest element, ignoring NaN; 0 if there is none.
template <detail::input_range In, detail::comparator<In> Less = ::cuda::std::less<>>
[[nodiscard]] std::size_t max_element(pool_base& pool, const In& in, Less less = {}) {
  return detail::extreme_element<true>(pool, in, less);
}

} // namespace YOKE_ABI
} // namespace yoke

#pragma once

#include <yoke/algorithm/extrema.hpp>
#include <yoke/detail/algorithm/top_k.hpp>

#include <algorithm>
#include <list>
#include <vector>

namespace yoke::inline YOKE_ABI {

/// The result of top_k.
template <class T>
struct top_elements {
  std::vector<T> values;
  std::vector<std::size_t> positions;
};

/// Returns the `k` greatest elements with their positions, or all if there are fewer. The greatest
/// comes first, a tie goes to the first, and NaN comes last. Pass std::greater for the smallest.
///
/// It reads the input once, and a small part of it again. A device with n items needs memory in
/// proportion to the square root of n times k, and sends the host k elements. A host range is
/// streamed, and each chunk sends k. Waits for the result. Throws what chunk_loop::run throws.
template <input_range In, range_comparator<In> Less = ::cuda::std::less<>>
  requires storable<range_value_t<In>>
[[nodiscard]] top_elements<range_value_t<In>> top_k(pool_base& pool, const In& in, std::size_t k,
                                                    Less less = {}) {
  using namespace detail;
  using T = value_t<In>;
  using entry = candidate<T, std::size_t>;
  const auto order = extreme_order<true, T>(less);
  builtin_loop loop(pool, work_key::of<void(model_t<In>, Less)>("top_k"));
  const auto source = loop.reads(in);
  if (k == 0) return {};

  // They are in lists, since they must not move until they have arrived.
  std::vector<std::list<chunk_result<std::vector<entry>>>> by_device(pool.size());
  const auto select = [&](chunk& c) {
    auto& own = by_device[c.device()].emplace_back(chunk_result<std::vector<entry>>{c.begin(), {}});
    download_best(c, converted<T>(source(c)), c.size(), c.begin(), k, order, own.value);
  };
  loop.run(select, waiting_pass());

  std::list<chunk_result<std::vector<entry>>> chunks;
  for (auto& own : by_device)
    chunks.splice(chunks.end(), own);
  chunks.sort([](const auto& a, const auto& b) { return a.begin < b.begin; });
  std::vector<entry> best;
  for (const auto& part : chunks)
    best.insert(best.end(), part.value.begin(), part.value.end());
  if constexpr (has_cpu || (is_natural<T, Less> && is_builtin_value<T>)) {
    const better<portable_t<decltype(order)>, true, false> choose{portable(order)};
    std::ranges::stable_sort(best, [&](const entry& a, const entry& b) {
      return a.index != b.index && choose(a, b).index == a.index;
    });
  } else if (chunks.size() > 1) { // The comparator may be __device__ only.
    std::vector<entry> chosen;
    const auto choose = [&](shard& s) {
      download_best(s, mapped<T>(s.upload(best).data(), value_of{}), best.size(), 0, k, order,
                    chosen);
    };
    runtime_of(pool).on_devices("top_k: combine", only_on(0, pool.size()), choose, true);
    for (entry& e : chosen)
      e.index = best[e.index].index;
    best = std::move(chosen);
  }

  top_elements<T> top;
  for (const entry& e : std::span(best).first(std::min(k, best.size()))) {
    top.values.push_back(e.value);
    top.positions.push_back(e.index);
  }
  return top;
}

YOKE_ACCEPTS(top_k, "(pool, range, k, less), where less compares two elements." YOKE_RANGES);

} // namespace yoke::inline YOKE_ABI

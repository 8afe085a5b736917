// Finds the k best of one device's items. They are cut into groups, and the k groups whose best
// items are best must hold them all. Only positions are sorted. One past the end stands for none.
#pragma once

#include <yoke/detail/algorithm/compaction.hpp>
#include <yoke/detail/algorithm/sort_scratch.hpp>
#include <yoke/detail/cpu/reduce_rows.hpp>
#include <yoke/detail/cuda/reduce_rows.hpp>
#include <yoke/detail/math/candidate.hpp>
#include <yoke/detail/range/sink.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// Items [first, first + count), each with its position.
template <class In>
struct candidates {
  In in;
  std::uint32_t first, count;

  [[nodiscard]] __host__ __device__ std::size_t size() const { return count; }
  __host__ __device__ candidate<iter_value<In>, std::uint32_t> operator[](std::size_t i) const {
    return {item(in, first + i), static_cast<std::uint32_t>(first + i)};
  }
};

template <class In>
struct group_at {
  candidates<In> all;
  std::uint32_t length;
  __host__ __device__ candidates<In> operator()(std::size_t group) const {
    const auto first = static_cast<std::uint32_t>(group) * length;
    return {all.in, first, all.count - first < length ? all.count - first : length};
  }
};

/// Only the first of the two may be none.
template <class Better>
struct better_present {
  Better choose;
  std::uint32_t none;
  template <class Candidate>
  __host__ __device__ Candidate operator()(const Candidate& a, const Candidate& b) const {
    return a.index == none ? b : choose(a, b);
  }
};

/// Orders positions by their items.
template <class In, class Better>
struct best_first {
  candidates<In> all;
  Better choose;
  __host__ __device__ bool operator()(std::uint32_t a, std::uint32_t b) const {
    return a < all.count && a != b && (b >= all.count || choose(all[a], all[b]).index == a);
  }
};

struct store_position {
  std::uint32_t* positions;
  template <class Candidate>
  __host__ __device__ void operator()(std::ptrdiff_t i, const Candidate& best) const {
    positions[i] = best.index;
  }
};

/// Lists the positions in the groups of the `leaders`, or all positions if that is null.
struct list_groups {
  const std::uint32_t* leaders;
  std::uint32_t* positions;
  std::uint32_t length;
  __host__ __device__ void operator()(std::size_t at) const {
    const auto i = static_cast<std::uint32_t>(at);
    positions[i] = leaders != nullptr ? leaders[i / length] / length * length + i % length : i;
  }
};

template <class In>
struct write_entry {
  candidates<In> all;
  const std::uint32_t* positions;
  std::size_t first;
  candidate<iter_value<In>, std::size_t>* entries;
  __host__ __device__ void operator()(std::size_t i) const {
    // A comparator that is no strict weak order may have put none first.
    const std::uint32_t at = positions[i] < all.count ? positions[i] : 0;
    entries[i] = {all[at].value, first + at};
  }
};

struct value_of {
  template <class Candidate>
  __host__ __device__ auto operator()(const Candidate& c) const {
    return c.value;
  }
};

/// Downloads the `k` greatest of `n` items, at most 2^31, whose positions count from `first`.
template <class In, class Less, class Entry>
void download_best(shard& s, In in, std::size_t n, std::size_t first, std::size_t k, Less less,
                   std::vector<Entry>& best) {
  using local = candidate<iter_value<In>, std::uint32_t>;
  using chooser = better<callable<bool, portable_t<Less>>, true, false>;
  const candidates<In> all{in, 0, static_cast<std::uint32_t>(n)};
  const best_first<In, chooser> order{all, {returning<bool>(less)}};
  best.resize(k = std::min(k, n));
  const auto length =
      static_cast<std::uint32_t>(std::sqrt(static_cast<double>(n) / static_cast<double>(k)));
  std::uint32_t* leaders = nullptr;
  if (length > 1) {
    const std::size_t groups = ceil_div(n, length);
    leaders = s.scratch<std::uint32_t>(groups).data();
    on_backend(s, [&](auto on) {
      reduce_each_row(on, groups, tabulated<candidates<In>>(group_at<In>{all, length}), length,
                      sink<local>(store_position{leaders}), local{{}, all.count},
                      better_present<chooser>{order.choose, all.count});
    });
    sort_on_device(s, groups, leaders, nullptr, order);
  }
  const std::size_t listed = length > 1 ? k * length : n;
  std::uint32_t* const positions = s.scratch<std::uint32_t>(listed).data();
  launch(s, listed, list_groups{leaders, positions, length});
  sort_on_device(s, listed, positions, nullptr, order);
  Entry* const entries = s.scratch<Entry>(k).data();
  launch(s, k, write_entry<In>{all, positions, first, entries});
  download(s, best.data(), entries, k);
}

} // namespace yoke::detail::inline YOKE_ABI

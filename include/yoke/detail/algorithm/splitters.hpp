// Finds where sorted shards must be cut, comparing only on the devices.
#pragma once

#include <yoke/detail/algorithm/partials.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// An element by its place. Equal keys are ordered by this, which keeps the sort stable and makes
/// every cut exact.
struct position {
  std::size_t device, index;
};

/// For each border of a partition and each device, a window that holds the number of that device's
/// elements which belong before the border. Ranks of pivots narrow the windows until they close.
class cut_search {
public:
  explicit cut_search(const partition& split);

  /// The quartiles of each open window, by device. None once the search has ended.
  YOKE_ON_DEMAND
  [[nodiscard]] std::vector<position> pivots() const;

  /// `ranks[d][p]` of device d's elements come before pivot p.
  void narrow(const std::vector<position>& pivots,
              const std::vector<std::vector<std::size_t>>& ranks);

  /// `[b][d]` of device d's elements go to devices before b.
  [[nodiscard]] const std::vector<std::vector<std::size_t>>& cuts() const;

private:
  const partition& split_;
  std::vector<std::vector<std::size_t>> low_, high_;

  static void require(bool is_consistent);

  /// The cuts of a border must add up to its offset.
  void tighten();
};

template <class K>
struct gather_keys {
  const K* keys;
  const std::size_t* at;
  K* out;
  __host__ __device__ void operator()(std::size_t p) const { out[p] = keys[at[p]]; }
};

/// Pivots before `own` are from earlier devices, and so go ahead of equal keys here.
template <class K, class Less>
struct rank_pivots {
  const K *keys, *pivots;
  std::size_t count, own;
  std::size_t* ranks;
  Less less;
  __host__ __device__ void operator()(std::size_t p) const {
    std::size_t low = 0, high = count;
    while (low < high) {
      const std::size_t middle = low + (high - low) / 2;
      if (p < own ? less(keys[middle], pivots[p]) : !less(pivots[p], keys[middle])) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    ranks[p] = low;
  }
};

/// `keys[d]` is device d's sorted shard. The result is that of cut_search::cuts.
template <class K, class Less>
std::vector<std::vector<std::size_t>> find_cuts(runtime& pool, const partition& split,
                                                const std::vector<const K*>& keys, Less less) {
  cut_search search(split);
  for (std::vector<position> pivots = search.pivots(); !pivots.empty(); pivots = search.pivots()) {
    std::vector<std::size_t> counts(pool.size()), at;
    for (const position& p : pivots) {
      ++counts[p.device];
      at.push_back(p.index);
    }
    const partition owners(counts);
    const auto values =
        std::make_unique<K[]>(at.size()); // NOLINT(*-avoid-c-arrays): K may be bool.
    pool.on_devices(
        "sort: pivots", owners,
        [&](shard& s) {
          const std::size_t first = owners.offset(s.device()), n = counts[s.device()];
          K* const out = s.scratch<K>(n).data();
          launch(s, n,
                 gather_keys<K>{keys[s.device()], s.upload(std::span(at).subspan(first, n)).data(),
                                out});
          download(s, &values[first], out, n);
        },
        true);

    std::vector ranks(pool.size(), std::vector<std::size_t>(at.size()));
    pool.on_devices(
        "sort: ranks", split,
        [&](shard& s) {
          const std::size_t d = s.device();
          std::size_t* const out = s.scratch<std::size_t>(at.size()).data();
          launch(s, at.size(),
                 rank_pivots<K, Less>{keys[d], s.upload(std::span(values.get(), at.size())).data(),
                                      split.counts()[d], owners.offset(d), out, less});
          download(s, ranks[d].data(), out, at.size());
        },
        true);
    for (std::size_t p = 0; p < pivots.size(); ++p)
      ranks[pivots[p].device][p] = pivots[p].index;
    search.narrow(pivots, ranks);
  }
  return search.cuts();
}

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE cut_search::cut_search(const partition& split)
    : split_(split),
      low_(split.counts().size() + 1, std::vector<std::size_t>(split.counts().size())),
      high_(low_.size(), split.counts()) {
  tighten();
}

YOKE_INLINE_ON_DEMAND
std::vector<position> cut_search::pivots() const {
  std::vector<position> chosen;
  for (std::size_t b = 0; b < low_.size(); ++b)
    for (std::size_t d = 0; d < low_[b].size(); ++d)
      for (std::size_t q = 1; q < 4 && low_[b][d] < high_[b][d]; ++q)
        chosen.push_back({d, low_[b][d] + (high_[b][d] - low_[b][d]) * q / 4});
  const auto key = [](const position& p) { return std::pair(p.device, p.index); };
  std::ranges::sort(chosen, {}, key);
  chosen.erase(std::ranges::unique(chosen, {}, key).begin(), chosen.end());
  return chosen;
}

YOKE_INLINE void cut_search::narrow(const std::vector<position>& pivots,
                                    const std::vector<std::vector<std::size_t>>& ranks) {
  for (std::size_t p = 0; p < pivots.size(); ++p) {
    std::size_t rank = 0;
    for (const auto& on_device : ranks)
      rank += on_device[p];
    for (std::size_t b = 0; b < low_.size(); ++b)
      for (std::size_t d = 0; d < ranks.size(); ++d) {
        if (rank < split_.offset(b)) {
          low_[b][d] = std::max(low_[b][d], ranks[d][p] + (d == pivots[p].device));
        } else {
          high_[b][d] = std::min(high_[b][d], ranks[d][p]);
        }
      }
  }
  tighten();
}

YOKE_INLINE const std::vector<std::vector<std::size_t>>& cut_search::cuts() const {
  for (std::size_t b = 1; b < low_.size(); ++b)
    require(std::equal(low_[b - 1].begin(), low_[b - 1].end(), low_[b].begin(), std::less_equal{}));
  return low_;
}

YOKE_INLINE void cut_search::require(bool is_consistent) {
  if (!is_consistent)
    throw invalid_argument(
        "the comparator is no strict weak order, as `a < b` is not with NaN. The "
        "sort may have lost or repeated elements, so fill the vectors again. "
        "std::less and std::greater sort NaN to the ends.");
}

YOKE_INLINE void cut_search::tighten() {
  for (std::size_t b = 0; b < low_.size(); ++b) {
    const std::size_t least = std::reduce(low_[b].begin(), low_[b].end());
    const std::size_t most = std::reduce(high_[b].begin(), high_[b].end()),
                      target = split_.offset(b);
    require(least <= target && target <= most &&
            std::equal(low_[b].begin(), low_[b].end(), high_[b].begin(), std::less_equal{}));
    for (std::size_t d = 0; d < low_[b].size(); ++d) {
      const std::size_t low = low_[b][d], high = high_[b][d];
      low_[b][d] = high - std::min(high - low, most - target);
      high_[b][d] = low + std::min(high - low, target - least);
    }
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

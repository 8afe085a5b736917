#pragma once

#include <yoke/algorithm/detail/sort_shard.hpp>
#include <yoke/algorithm/detail/splitters.hpp>

#include <algorithm>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Sorts each shard, finds the exact cuts, moves each element once, and merges what arrives.
template <class K, class V, class Less>
class sorter {
public:
  sorter(sweep& items, const column& keys, const column& values, Less less)
      : items_(items), pool_(items.pool()), split_(keys.resident->partition), shards_(pool_.size()),
        less_(less) {
    for (std::size_t d = 0; d < shards_.size(); ++d)
      shards_[d] = {{reinterpret_cast<K*>(keys.resident->at(d))},
                    {reinterpret_cast<V*>(values.resident->at(d))},
                    split_.counts()[d]};
  }

  void run() {
    const bool is_spread = std::ranges::max(split_.counts()) < split_.total();
    std::vector<std::size_t> bytes(pool_.size()), with_merges(pool_.size());
    each_shard("sort: memory", [&](shard& s, part& own) {
      bytes[s.device()] = own.workspace_bytes(access::device_of(s), less_);
      with_merges[s.device()] = bytes[s.device()] + own.count / 16;
    });
    require_memory(pool_, "sort", with_merges);
    const storage workspace(pool_.shared_from_this(), partition(bytes), 1, "sort");
    if (is_spread) pool_.test_links();

    const auto come_home = [&] {
      each_shard("sort: copy back",
                 [](shard& s, part& own) { own.come_home(access::device_of(s)); });
    };
    try {
      items_.longest_chunk = item_limit;
      items_.run([&](chunk& c) {
        shards_[c.d.index].sort(c.d, workspace.at(c.d.index), bytes[c.d.index], less_);
      });
      if (is_spread) exchange_and_merge();
    } catch (const error&) {
      come_home(); // Under a strict weak order, no element is lost whatever went wrong.
      throw;
    }
    come_home();
  }

private:
  using part = sort_shard<K, V, Less>;

  sweep& items_;
  runtime& pool_;
  const partition& split_;
  std::vector<part> shards_;
  Less less_;

  template <class Body>
  void each_shard(const char* name, Body body) {
    pool_.on_devices(name, split_, [&](shard& s) { body(s, shards_[s.device()]); }, false);
  }

  void exchange_and_merge() {
    std::vector<const K*> sorted;
    for (const part& p : shards_)
      sorted.push_back(p.keys[p.current]);
    const auto cuts = find_cuts(pool_, split_, sorted, less_);

    exchange moves;
    std::vector<std::vector<std::size_t>> run_ends(shards_.size());
    for (std::size_t to = 0; to < shards_.size(); ++to)
      for (std::size_t from = 0, filled = 0; from < shards_.size(); ++from) {
        const std::size_t first = cuts[to][from], n = cuts[to + 1][from] - first;
        if (n == 0) continue;
        const part &source = shards_[from], &target = shards_[to];
        const auto move = [&](const auto& old_place, const auto& new_place) {
          moves.add_copy(
              {from, reinterpret_cast<const std::byte*>(old_place[source.current] + first)},
              {to, reinterpret_cast<std::byte*>(new_place[target.current ^ 1] + filled)},
              n * sizeof(*old_place[0]));
        };
        move(source.keys, target.keys);
        if (part::has_values) move(source.values, target.values);
        run_ends[to].push_back(filled += n);
      }
    pool_.send("sort: exchange", moves);
    for (part& p : shards_)
      p.current ^= 1;
    each_shard("sort: merge",
               [&](shard& s, part& own) { own.merge(s, run_ends[s.device()], less_); });
  }
};

template <class R>
concept sortable = sharded_range<R> && output_range<R>;

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Sorts in place, stably, and keeps the partition. It needs room for a second copy.
///
/// Numbers under std::less or std::greater get a radix sort, and anything else a merge sort. Any
/// other comparator must be a strict weak order, or elements may be lost. `a < b` is none if a key
/// is NaN.
template <detail::sortable Keys, detail::comparator<Keys> Less = ::cuda::std::less<>>
void sort(pool_base& pool, Keys&& keys, Less less = {}) {
  using K = detail::value_t<Keys>;
  auto column = detail::updating(keys);
  auto order = detail::order_for<K>(less);
  detail::sweep items(pool, work_key::of<void(K, Less)>("sort"), {&column});
  detail::sorter<K, detail::no_values, decltype(order)>(items, column, column, order).run();
}

/// The same, with each value following its key.
template <detail::sortable Keys, detail::sortable Values,
          detail::comparator<Keys> Less = ::cuda::std::less<>>
void stable_sort_by_key(pool_base& pool, Keys&& keys, Values&& values, Less less = {}) {
  using K = detail::value_t<Keys>;
  using V = detail::value_t<Values>;
  auto key_column = detail::updating(keys);
  auto value_column = detail::updating(values);
  auto order = detail::order_for<K>(less);
  detail::sweep items(pool, work_key::of<void(K, V, Less)>("stable_sort_by_key"),
                      {&key_column, &value_column});
  if (detail::overlap_of(key_column.extent(), value_column.extent()) != detail::overlap::none)
    throw invalid_argument(
        "stable_sort_by_key was given one vector as keys and values. Use yoke::sort.");
  detail::sorter<K, V, decltype(order)>(items, key_column, value_column, order).run();
}

} // namespace YOKE_ABI
} // namespace yoke

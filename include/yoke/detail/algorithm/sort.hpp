// Sorts each shard, finds the exact cuts, moves each element once, and merges what arrives.
#pragma once

#include <yoke/detail/algorithm/splitters.hpp>
#include <yoke/detail/cpu/sort.hpp>
#include <yoke/detail/cuda/sort.hpp>
#include <yoke/detail/math/orders.hpp>

#include <algorithm>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// V is void if there are only keys. `Less` is from `order_for`.
template <class K, class V, class Less>
class sorter {
public:
  /// `loop` has the keys and the values as its ranges. With no values, `values` is the keys.
  sorter(pool_base& pool, chunk_loop& loop, const shards& keys, const shards& values, Less less)
      : pool_(pool), loop_(loop), split_(loop.fixed_partition()), shards_(pool.size()),
        less_(less) {
    for (std::size_t d = 0; d < shards_.size(); ++d)
      shards_[d] = {{reinterpret_cast<K*>(keys.at(d))},
                    {reinterpret_cast<typename buffers::value_type*>(values.at(d))},
                    split_.counts()[d]};
  }

  void run() {
    std::vector<std::size_t> bytes(pool_.size()), with_merges(pool_.size());
    each_shard("sort: memory", [&](shard& s, buffers& own) {
      on_backend(s, [&](auto on) { bytes[s.device()] = sort_workspace_bytes(on, own, less_); });
      with_merges[s.device()] = bytes[s.device()] + own.count / 16;
    });
    require_memory(runtime_of(pool_), "sort", with_merges);
    const auto workspace = new_storage(pool_, partition(bytes), 1, "sort");
    if (is_spread(split_))
      runtime_of(pool_).test_links(); // Their tests must not wait behind the sorts.

    const auto sort_shard = [&](chunk& c) {
      const std::size_t d = c.device();
      shards_[d].use_spare(workspace->at(d));
      on_backend(c,
                 [&](auto on) { sort_items(on, shards_[d], workspace->at(d), bytes[d], less_); });
    };
    try {
      loop_.run(sort_shard, whole_shards());
      if (is_spread(split_)) exchange_and_merge();
    } catch (...) {
      copy_back(); // Under a strict weak order, no element is lost whatever went wrong.
      throw;
    }
    copy_back();
  }

private:
  using buffers = sort_buffers<K, V>;

  pool_base& pool_;
  chunk_loop& loop_;
  const partition& split_;
  std::vector<buffers> shards_;
  Less less_;

  template <class Body>
  void each_shard(const char* name, Body body) {
    runtime_of(pool_).on_devices(
        name, split_, [&](shard& s) { body(s, shards_[s.device()]); }, false);
  }

  /// Leaves the elements in the vectors, if they ended in the spare.
  void copy_back() {
    each_shard("sort: copy back", [](shard& s, buffers& own) {
      if (std::exchange(own.current, 0) == 0) return;
      copy_on_device(s, own.keys[0], own.keys[1], own.count);
      if (buffers::has_values) copy_on_device(s, own.values[0], own.values[1], own.count);
    });
  }

  void exchange_and_merge() {
    std::vector<const K*> sorted;
    for (const buffers& b : shards_)
      sorted.push_back(b.keys[b.current]);
    const auto cuts = find_cuts(runtime_of(pool_), split_, sorted, less_);

    exchange moves;
    std::vector<std::vector<std::size_t>> ends_of_runs(shards_.size());
    for (std::size_t to = 0; to < shards_.size(); ++to)
      for (std::size_t from = 0, filled = 0; from < shards_.size(); ++from) {
        const std::size_t first = cuts[to][from], n = cuts[to + 1][from] - first;
        if (n == 0) continue;
        const buffers &source = shards_[from], &target = shards_[to];
        const auto move = [&](const auto& old_place, const auto& new_place) {
          moves.add_copy(
              {from, reinterpret_cast<const std::byte*>(old_place[source.current] + first)},
              {to, reinterpret_cast<std::byte*>(new_place[target.current ^ 1] + filled)},
              n * sizeof(*old_place[0]));
        };
        move(source.keys, target.keys);
        if (buffers::has_values) move(source.values, target.values);
        ends_of_runs[to].push_back(filled += n);
      }
    runtime_of(pool_).send("sort: exchange", moves);
    for (buffers& b : shards_)
      b.current ^= 1;
    each_shard("sort: merge",
               [&](shard& s, buffers& own) { merge(s, own, ends_of_runs[s.device()]); });
  }

  /// Merges the sorted runs that end at `ends`, neighbours first, which keeps the sort stable.
  void merge(shard& s, buffers& b, std::vector<std::size_t> ends) const {
    while (ends.size() > 1) {
      std::vector<std::size_t> merged;
      for (std::size_t i = 0, begin = 0; i < ends.size(); i += 2, begin = merged.back()) {
        const std::size_t end = merged.emplace_back(ends[std::min(i + 1, ends.size() - 1)]);
        on_backend(s, [&](auto on) { merge_runs(on, b, begin, ends[i], end, less_); });
      }
      ends = std::move(merged);
      b.current ^= 1;
    }
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

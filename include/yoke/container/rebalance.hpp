#pragma once

#include <yoke/container/redistribute.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_ON_DEMAND
bool rebalance_all(pool_base& pool, std::initializer_list<storage*> given);

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Moves vectors that line up to the partition that the work on them so far shows to be best, if
/// that pays. The gain must exceed the timing noise, and repay the move within 1000 calls. With a
/// policy that gives no costs, it moves them to that policy's partition.
///
/// It waits for the work so far, and returns whether it moved them. It returns false if the new
/// shards do not fit beside the old. Throws invalid_argument if the vectors do not line up or
/// belong to another pool.
template <class T, class... More>
bool rebalance(pool_base& pool, sharded_vector<T>& x, sharded_vector<More>&... more) {
  return detail::rebalance_all(pool,
                               {&detail::access::inside(x), &detail::access::inside(more)...});
}

} // namespace YOKE_ABI
} // namespace yoke

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Whether two partitions divide their items in the same proportions, in whole rows.
inline bool lines_up(const partition& a, const partition& b) {
  const std::size_t rows = std::gcd(a.total(), b.total());
  if (rows == 0) return false;
  const partition coarse = in_rows(a, a.total() / rows);
  return coarse.total() == rows && width_between(coarse, b) != 0;
}

/// Chooses a new partition for vectors that line up, from the work that has run on them.
YOKE_ON_DEMAND
class rebalancer {
public:
  rebalancer(runtime& pool, std::span<storage* const> vectors) : pool_(pool), vectors_(vectors) {
    const partition& first = vectors[0]->partition;
    std::size_t rows = 0;
    for (const storage* v : vectors) {
      if (!lines_up(first, v->partition))
        throw invalid_argument(
            text({"rebalance was given vectors split ", partition_text(first), " and ",
                  partition_text(v->partition),
                  ", which do not line up. Call it for each, or use yoke::redistribute."}));
      rows = std::gcd(rows, v->partition.total() / v->partition.width());
    }
    layout merged; // A call may be in the history of several of the layouts, and counts once.
    for (const storage* v : vectors)
      for (const resident_work& use : v->shared_layout().history) {
        std::size_t& calls = merged.touch(use).calls;
        calls = std::max(calls, use.calls);
        rows = std::gcd(rows, use.rows);
      }
    uses_ = std::move(merged.history);
    now_ = in_rows(first, first.total() / rows);
    work_.items = rows;
    for (const storage* v : vectors)
      work_.bytes_per_item += v->partition.total() / rows * v->element_bytes;
  }

  bool run() {
    if (pool_.policy().gives_costs && uses_.empty()) return false;
    if (!uses_.empty()) work_ = named(work_, uses_.back().key);
    partition best;
    try {
      best = pool_.policy().gives_costs ? fastest() : as_if_new();
      if (best == now_) return false;
      std::vector<partition> next;
      for (const storage* v : vectors_)
        next.push_back(scaled(best, v->partition));
      move_vectors(pool_, vectors_, next);
    } catch (const capacity_error&) { // There is no room for new shards beside the old.
      return false;
    }
    for (const storage* v : vectors_) // The history moves too, and weighs half as much.
      for (const resident_work& use : uses_)
        v->shared_layout().touch(use).calls = (use.calls + 1) / 2;
    return true;
  }

private:
  /// A program that rebalances is taken to be iterating, so a move may take this many calls to pay
  /// off.
  static constexpr double horizon = 1000;

  runtime& pool_;
  std::span<storage* const> vectors_;
  std::vector<resident_work> uses_;
  partition now_;
  workload work_;
  double noise_ = 0;

  [[nodiscard]] partition scaled(const partition& rows, const partition& like) const {
    const partition elements = rows * (like.total() / like.width() / work_.items);
    return partition(elements.counts()) * like.width();
  }

  partition fastest() {
    const std::vector<device_cost> device_costs = summed_costs();
    partition best = split_over(device_costs, pool_.infos(), work_);
    return pays(device_costs, best) ? best : now_;
  }

  /// Returns the policy's partition for new vectors. Their present memory counts as free, since a
  /// policy that follows memory would otherwise never settle.
  [[nodiscard]] partition as_if_new() const {
    std::vector<device_info> devices(pool_.infos().begin(), pool_.infos().end());
    for (std::size_t d = 0; d < devices.size(); ++d)
      devices[d].available_memory += now_.counts()[d] * work_.bytes_per_item;
    return pool_.policy().plan(devices, work_);
  }

  /// Returns each device's cost for a row. It sums one call of the most frequent work, and the
  /// other work in proportion to its calls.
  std::vector<device_cost> summed_costs() {
    std::vector<device_cost> sum(pool_.size(), {.step = 0, .cap = 1});
    double most_calls = 0;
    for (const resident_work& use : uses_)
      most_calls = std::max(most_calls, static_cast<double>(use.calls));
    double noise = 0, weights = 0;
    for (const resident_work& use : uses_) {
      workload work;
      work.items = use.items;
      work = named(work, use.key);
      const std::vector<device_cost> device_costs =
          pool_.policy().device_costs(pool_.infos(), work);
      const double often = static_cast<double>(use.calls) / most_calls;
      const work_record* const record = pool_.history().find(use.key);
      for (std::size_t d = 0; d < sum.size(); ++d) {
        sum[d].fixed += often * device_costs[d].fixed;
        sum[d].step += often * device_costs[d].step * static_cast<double>(work.items) /
                       static_cast<double>(work_.items);
        sum[d].cap &= device_costs[d].cap;
        if (record == nullptr) continue;
        const work_record::share& share = record->shares[d];
        noise += often * share.last.seconds * share.noise;
        weights += often * share.last.seconds;
      }
    }
    noise_ = weights > 0 ? noise / weights : 0;
    return sum;
  }

  [[nodiscard]] bool pays(const std::vector<device_cost>& device_costs,
                          const partition& best) const {
    const device_span devices = pool_.infos();
    double before = 0, after = 0, moving = 0;
    for (std::size_t d = 0; d < device_costs.size(); ++d) {
      const std::size_t old_rows = now_.counts()[d], new_rows = best.counts()[d];
      if (old_rows > 0) before = std::max(before, device_costs[d].finish<double>(old_rows));
      if (new_rows > 0) after = std::max(after, device_costs[d].finish<double>(new_rows));
      const std::size_t begin = std::max(now_.offset(d), best.offset(d));
      const std::size_t kept =
          std::max(std::min(now_.offset(d + 1), best.offset(d + 1)), begin) - begin;
      const auto bytes =
          static_cast<double>((std::max(old_rows, new_rows) - kept) * work_.bytes_per_item);
      moving = std::max(moving,
                        bytes / (devices[d].link_bandwidth > 0 ? devices[d].link_bandwidth : 1e10));
    }
    const double gain = before - after;
    return gain > before * std::max(0.015, 2 * noise_) && gain * horizon > moving;
  }
};

YOKE_INLINE_ON_DEMAND
bool rebalance_all(pool_base& pool, std::initializer_list<storage*> given) {
  runtime& owner = runtime_of(pool);
  const auto lock = owner.lock();
  std::vector<storage*> vectors;
  for (storage* v : given) {
    v->require_pool(owner);
    if (v->partition.total() > 0 && !contains(vectors, v)) vectors.push_back(v);
  }
  owner.wait();
  return !vectors.empty() && rebalancer(owner, vectors).run();
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

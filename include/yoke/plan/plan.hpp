#pragma once

#include <yoke/plan/capacity.hpp>
#include <yoke/plan/compilation.hpp>
#include <yoke/plan/floating.hpp>
#include <yoke/plan/policy.hpp>
#include <yoke/plan/solver.hpp>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

namespace yoke {
namespace detail {

/// Checks a policy's weights. A lane's cap is left at 1 if it may have work, else 0.
std::vector<lane> lanes_of(const std::vector<double>& weights, device_span devices);

/// The same for its costs.
std::vector<lane> lanes_of(const std::vector<cost>& costs, device_span devices, std::size_t grain);

inline bool takes_pieces(const workload& work) { return work.multi_pass || work.dynamic; }

partition split_over(std::vector<lane> lanes, device_span devices, const workload& work);

/// Checks the result of a policy's `split`.
partition checked_split(partition p, device_span devices, const workload& work);

template <partition_policy Policy>
std::vector<lane> lanes_of(const Policy& policy, device_span devices, const workload& work) {
  if constexpr (has_split<Policy>) {
    const partition p = checked_split(policy.split(devices, work), devices, work);
    return lanes_of(std::vector<double>(p.counts().begin(), p.counts().end()), devices);
  } else if constexpr (has_costs<Policy>) {
    return lanes_of(policy.costs(devices, work), devices, work.grain);
  } else {
    return lanes_of(policy.weights(devices, work), devices);
  }
}

} // namespace detail

/// Splits `work` so that the devices finish together, within their memory.
///
/// Throws invalid_argument for a bad workload or policy result, and capacity_error if it does not
/// fit. The time that it takes does not depend on the number of items.
template <partition_policy Policy>
[[nodiscard]] partition plan(const Policy& policy, std::span<const device_info> devices,
                             const workload& work) {
  detail::validate(work);
  if (devices.empty()) throw no_device_error("there are no devices to plan for.");
  if constexpr (detail::has_split<Policy>) {
    return detail::checked_split(policy.split(devices, work), devices, work);
  } else {
    return detail::split_over(detail::lanes_of(policy, devices, work), devices, work);
  }
}

} // namespace yoke

#if YOKE_DEFINITIONS

namespace yoke::detail {

inline void require_one_each(const char* what, std::size_t count, device_span devices) {
  if (count != devices.size())
    throw invalid_argument(text({"the policy gave ", count, " ", what, " for ", devices.size(),
                                 " devices. Give one for each device."}));
}

YOKE_INLINE std::vector<lane> lanes_of(const std::vector<double>& weights, device_span devices) {
  require_one_each("weights", weights.size(), devices);
  double largest = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!is_finite(weights[i]) || weights[i] < 0)
      throw invalid_argument(
          text({"weight ", i, " is ", weights[i], ". Weights must be finite and not negative."}));
    largest = std::max(largest, weights[i]);
  }
  if (largest == 0) throw invalid_argument("every weight is 0. At least one must be positive.");
  std::vector<lane> lanes;
  lanes.reserve(weights.size());
  for (const double weight : weights) { // A power of two keeps k / weight in range, and exact.
    const double scaled = std::max(std::scalbn(weight, -std::ilogb(largest)), 1e-280);
    lanes.push_back({.weight = scaled, .cap = weight > 0 ? 1U : 0U});
  }
  return lanes;
}

YOKE_INLINE std::vector<lane> lanes_of(const std::vector<cost>& costs, device_span devices,
                                       std::size_t grain) {
  require_one_each("costs", costs.size(), devices);
  std::vector<lane> lanes;
  lanes.reserve(costs.size());
  for (const auto [fixed, per_item] : costs) {
    if (!is_non_negative(fixed) || !is_non_negative(per_item))
      throw invalid_argument(text({"cost ", lanes.size(), " is {", fixed, ", ", per_item,
                                   "}. Costs must be numbers and not negative."}));
    lanes.push_back({.fixed = fixed,
                     .step = per_item * static_cast<double>(grain),
                     .cap = is_finite(fixed + per_item) ? 1U : 0U});
  }
  if (std::ranges::none_of(lanes, &lane::cap))
    throw invalid_argument("every cost is infinite. At least one must be finite.");
  return lanes;
}

YOKE_INLINE partition split_over(std::vector<lane> lanes, device_span devices,
                                 const workload& work) {
  const std::size_t grains = ceil_div(work.items, work.grain);
  std::size_t room = 0;
  const std::size_t none = lanes.size();
  std::size_t takes_rest = none; // A device that has room for a short last grain too.
  for (std::size_t i = 0; i < lanes.size(); ++i) {
    const bool may_work = lanes[i].cap > 0;
    const std::size_t fit = may_work ? grains_that_fit(devices[i], work) : 0;
    lanes[i].cap = takes_pieces(work) && fit > 0 ? grains : std::min(fit, grains);
    room = saturating_sum(room, lanes[i].cap);
    if (fit > 0) takes_rest = none; // Only the last device that has items may take it.
    const auto end_on = [&](std::size_t d) { return lanes[d].finish<double>(lanes[d].cap + 1); };
    if (may_work && holds_short_grain(devices[i], work) &&
        (takes_rest == none || end_on(i) < end_on(takes_rest)))
      takes_rest = i;
  }
  if (room + 1 == grains && takes_rest != none) {
    ++lanes[takes_rest].cap;
  } else if (room < grains) {
    std::vector<std::size_t> held;
    for (const lane& l : lanes)
      held.push_back(l.cap * work.grain);
    throw_shortfall(devices, work, held);
  }

  std::vector<std::size_t> counts = solve(lanes, grains);
  std::size_t left = work.items; // So the last shard that has items takes the short grain.
  for (std::size_t& count : counts)
    left -= count = std::min(saturating_product(count, work.grain), left);
  return partition(std::move(counts));
}

YOKE_INLINE partition checked_split(partition p, device_span devices, const workload& work) {
  require_one_each("counts", p.counts().size(), devices);
  if (p.total() != work.items)
    throw invalid_argument(text({"the policy's split ", partition_text(p), " has ", p.total(),
                                 " items, but the workload has ", work.items, "."}));
  for (std::size_t i = 0; i < devices.size(); ++i) {
    const std::size_t count = p.counts()[i], cut = p.offset(i + 1);
    if (cut % work.grain != 0 && cut != work.items)
      throw invalid_argument(text({"the policy's split ", partition_text(p), " cuts at item ", cut,
                                   ", which is no multiple of the grain, ", work.grain, "."}));
    const std::size_t fit = single_items_that_fit(devices[i], work);
    if (count > fit && !(takes_pieces(work) && fit >= work.grain))
      throw capacity_error(
          text({"the policy's split gives ", count, " items to ", device_text(i, devices[i]),
                ", which holds ", fit, ". Give it fewer, or set workload::multi_pass."}),
          bytes_needed(work, count), available_memory(devices));
  }
  return p;
}

} // namespace yoke::detail
#endif

#pragma once

#include <yoke/detail/transfer/link_table.hpp>
#include <yoke/detail/transfer/mailboxes.hpp>
#include <yoke/detail/transfer/ownership.hpp>
#include <yoke/detail/transfer/slicing.hpp>
#include <yoke/detail/transfer/uplinks.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

enum class reduction_way : std::uint8_t { mailboxes, staged, peers, at_root, pipeline };

/// Returns the speed of each device's links. If `all_staged`, it ignores direct ones.
YOKE_ON_DEMAND
std::vector<port> measure_ports(device_set& devices, const link_table& links,
                                bool all_staged = false,
                                std::span<const std::size_t> uplinks = {}) {
  std::vector<port> ports(devices.size(), {0, true});
  std::vector<std::size_t> stages(devices.size());
  for (const link_info& link : links.all())
    for (const std::size_t end : {link.a, link.b}) {
      const bool is_direct = link.way == route::direct && !all_staged;
      stages[end] = stages[end] || !is_direct;
      if (is_direct) ports[end] = {std::max(ports[end].rate, link.bandwidth), false};
    }
  for (const std::size_t i : devices.everyone()) {
    const auto sharers =
        uplinks.empty() ? 1 : std::count(uplinks.begin(), uplinks.end(), uplinks[i]);
    if (stages[i]) ports[i].rate = devices[i].info.link_bandwidth / static_cast<double>(sharers);
    // A CPU beside GPUs blocks the coordinator while it combines, so it should own nothing.
    ports[i].rate = std::max(ports[i].rate, 1.0);
  }
  level_rates(ports);
  return ports;
}

/// Chooses how a pool of several GPUs reduces a flow, by estimating the time of each way. It keeps
/// the owners' shares between calls.
YOKE_ON_DEMAND
class reduction_planner {
public:
  reduction_planner(device_set& devices, link_table& links) : devices_(devices), links_(links) {}

  /// `may_use_peers` says that kernels may touch the flow's memory on other devices.
  [[nodiscard]] reduction_way choose(const flow& f, bool fits_mailboxes, bool may_use_peers) {
    using enum reduction_way;
    constexpr double one_request = 256; // Bytes that no link is too slow for.
    const auto bytes = static_cast<double>(f.count * f.element_bytes);
    const auto n = static_cast<double>(f.sources.size());
    if (fits_mailboxes && bytes <= one_request && !links_.insists()) return mailboxes;
    if (f.sources.size() < 2) return pipeline;
    prepare(bytes);

    // Direct links are used even where the host would be faster if the reducer asked for them, or
    // if a host link could not be measured.
    const auto is_unmeasured = [&](std::size_t i) { return !devices_[i].is_link_measured(); };
    const bool has_direct = links_.has(route::direct), is_direct = !links_.has(route::staged);
    const bool may_stage =
        !has_direct || !(links_.insists() || any_where(devices_.everyone(), is_unmeasured));
    const shares& routed = shares_of(f, false);
    const double pairs = n * (n - 1) * (is_direct ? 0.7 : 1.4);
    const device& root = devices_[f.sources[0].device];

    reduction_way best = pipeline;
    double least = has_direct ? 1.1 * bytes * routed.load + (pairs + 2) * latency_ : 1e300;
    const auto consider = [&](reduction_way way, double seconds) {
      if (seconds >= least) return;
      best = way;
      least = seconds;
    };
    if (is_direct && may_use_peers) {
      least = 1e300;
      consider(peers, (n > 2 ? 2.2 + 0.08 * n : 1.4) * latency_ + bytes * routed.load);
    }
    if (is_direct && n * bytes <= static_cast<double>(root.mem.staging_bytes()))
      consider(at_root, (1 + n) * latency_ + 2 * (n - 1) * bytes / routed.slowest_rate);
    if (!may_stage) return best;
    const shares& by_host = shares_of(f, true);
    const double once = bytes / by_host.slowest_rate;
    if (f.element_bytes <= root.link.slot_bytes())
      consider(staged, staged_seconds(bytes, by_host, staged_rounds(bytes, by_host)));
    if (fits_mailboxes)
      consider(mailboxes, detail::mailboxes YOKE_ON_DEMAND_ARGUMENTS::targets_combine(f)
                              ? 1.2 * latency_ + n * once
                              : (2 + 0.08 * n) * latency_ + 2 * once +
                                    (n - 1) * bytes / root.info.link_bandwidth);
    return best;
  }

  /// The result is valid until the next call.
  [[nodiscard]] slicing staged_slicing(const flow& f) {
    const shares& by_host = shares_of(f, true);
    const std::size_t most = devices_[0].link.slot_bytes() / f.element_bytes,
                      grain = slicing::grain(f);
    const auto bytes = static_cast<double>(f.count * f.element_bytes);
    return {f, by_host.ends,
            std::min(round_items(f, staged_rounds(bytes, by_host)),
                     most >= grain ? most / grain * grain : most),
            blocks(by_host)};
  }

  [[nodiscard]] slicing peer_slicing(const flow& f) {
    const shares& direct = shares_of(f, false);
    const double rounds = relays(f).empty() ? 1 : std::sqrt(seconds_on_uplink(f) / latency_);
    return {f, direct.ends, round_items(f, rounds), blocks(direct)};
  }

  /// Returns the uplinks if results should be relayed behind them, and otherwise nothing.
  [[nodiscard]] std::span<const std::size_t> relays(const flow& f) {
    const bool is_bridged =
        shares_of(f, false).slowest_rate > 1.5 * shares_of(f, true).fastest_rate;
    if (sides_.empty() || is_bridged || seconds_on_uplink(f) < 4 * latency_) return {};
    return sides_;
  }

private:
  /// Who owns what of the flows that have these sources and targets.
  struct shares {
    std::array<std::uint32_t, 3> key; // The sources and targets as sets, and whether all is staged.
    std::vector<double> ends;
    double load = 0; // The seconds that the busiest link takes for a flow of one byte.
    double slowest_rate = 1e300, fastest_rate = 0;
  };

  device_set& devices_;
  link_table& links_;
  std::vector<std::size_t> uplinks_;
  std::vector<std::size_t> sides_; // As peer_reduction takes them. Empty if no uplink is shared.
  std::list<shares> known_;        // The most recently used is first.
  double latency_ = 0, summed_rates_ = 0;

  void prepare(double bytes) {
    double rates = 0, unit = 0;
    for (const std::size_t i : devices_.everyone()) {
      rates += devices_[i].info.link_bandwidth;
      unit = std::max(unit, devices_[i].bytes_per_latency());
      latency_ = std::max({latency_, devices_[i].info.latency, 1e-6});
    }
    if (std::exchange(summed_rates_, rates) != rates) known_.clear();
    if (!uplinks_.empty() || devices_.size() < 3 || bytes < 2 * unit) return;
    uplinks_ = find_uplinks(devices_);
    for (const std::size_t uplink : uplinks_)
      sides_.push_back(std::count(uplinks_.begin(), uplinks_.end(), uplink) > 1 ? uplink
                                                                                : SIZE_MAX);
    if (!any_where(sides_, [](std::size_t side) { return side != SIZE_MAX; })) sides_.clear();
    known_.clear();
  }

  const shares& shares_of(const flow& f, bool all_staged) {
    constexpr std::size_t most_known = 16, resolution = std::size_t{1} << 20;
    std::array<std::uint32_t, 3> key{0, 0, all_staged};
    for (const flow::source& s : f.sources)
      key[0] |= 1U << s.device;
    for (const flow::target& t : f.targets)
      key[1] |= 1U << t.device;
    for (auto found = known_.begin(); found != known_.end(); ++found) {
      if (found->key != key) continue;
      known_.splice(known_.begin(), known_, found);
      return known_.front();
    }

    const std::vector<port> ports = measure_ports(devices_, links_, all_staged, uplinks_);
    flow sample = f;
    sample.count = resolution;
    const std::vector<std::size_t> owned = ownership(sample, ports);
    shares made{key, {}};
    for (const std::size_t d : devices_.everyone()) {
      const double share = static_cast<double>(owned[d]) / resolution;
      made.ends.push_back((d == 0 ? 0 : made.ends.back()) + share);
      if (((key[0] | key[1]) >> d & 1) == 0) continue;
      made.load = std::max(made.load, buffers_carried(f, d, ports[d], share) / ports[d].rate);
      made.slowest_rate = std::min(made.slowest_rate, ports[d].rate);
      made.fastest_rate = std::max(made.fastest_rate, ports[d].rate);
    }
    if (known_.size() == most_known) known_.pop_back();
    return known_.emplace_front(std::move(made));
  }

  /// The first round's copy and the last one's overlap nothing, and the host must issue every
  /// round.
  [[nodiscard]] double staged_seconds(double bytes, const shares& s, double rounds) const {
    const double fill = bytes / s.slowest_rate / rounds;
    const double issue = (1.5 + 0.16 * static_cast<double>(devices_.size())) * latency_;
    if (rounds < 2) return 1.4 * issue + bytes * s.load + fill;
    return 1.8 * issue + fill + std::max(bytes * s.load + 0.1 * latency_ * rounds, issue * rounds);
  }

  [[nodiscard]] double staged_rounds(double bytes, const shares& s) const {
    double rounds = 1;
    while (staged_seconds(bytes, s, std::ceil(1.25 * rounds)) < staged_seconds(bytes, s, rounds))
      rounds = std::ceil(1.25 * rounds);
    return rounds;
  }

  [[nodiscard]] double seconds_on_uplink(const flow& f) {
    return static_cast<double>(f.count * f.element_bytes) / shares_of(f, true).fastest_rate;
  }

  [[nodiscard]] static std::size_t round_items(const flow& f, double rounds) {
    const std::size_t grain = slicing::grain(f);
    return ceil_div(ceil_div(f.count, static_cast<std::size_t>(std::max(rounds, 1.0))), grain) *
           grain;
  }

  /// A block keeps 4 KiB in flight, and a link's round trip is about a quarter of the latency. More
  /// blocks would only take SMs from other work.
  [[nodiscard]] std::size_t blocks(const shares& s) const {
    return static_cast<std::size_t>(std::clamp(s.fastest_rate * latency_ / 4 / 4096, 16.0, 1024.0));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#pragma once

#include <yoke/detail/transfer/mailboxes.hpp>
#include <yoke/detail/transfer/peer_reduction.hpp>
#include <yoke/detail/transfer/pipeline.hpp>
#include <yoke/detail/transfer/reduction_planner.hpp>
#include <yoke/detail/transfer/root_reduction.hpp>
#include <yoke/detail/transfer/staged_reduction.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Gives each exchange to the way that carries it out soonest. Every pair's route must be decided.
YOKE_ON_DEMAND
class router {
public:
  router(device_set& devices, link_table& links, watchdog& deadlines,
         std::vector<std::string>& notes)
      : devices_(devices), links_(links), deadlines_(deadlines), notes_(notes),
        planner_(devices, links), mailboxes_{{{devices, links, 0}, {devices, links, 1}}},
        staged_(devices, links), peers_(devices, links) {}

  void run(const exchange& e, bool is_background, function_ref<void()> meanwhile) {
    if (devices_.size() == 1 && !meanwhile) return copy_locally(e);
    if (!e.wave_ends.empty() || !devices_.is_several_gpus() ||
        devices_.size() > fold_rows::most_listed)
      return run_pipeline(e, meanwhile);
    auto& boxes = mailboxes_[is_background ? 1 : 0];
    const bool is_reduction = !e.combine_fns.empty() && e.flows[0].sources.size() > 1;
    if (!is_reduction || (e.flows.size() > 1 && e.flows[0].targets.size() == 1)) {
      if (!boxes.fit(e.flows, small_bytes(static_cast<bool>(meanwhile))))
        return run_pipeline(e, meanwhile);
      return boxes.run(e.flows, e.combine_fns, meanwhile);
    }

    ways_.clear();
    for (std::size_t i = 0; i < e.flows.size(); ++i)
      ways_.push_back(choose(e, i, boxes.fit({&e.flows[i], 1}, 1e300)));
    if (contains(ways_, reduction_way::pipeline)) return run_pipeline(e, {});
    const auto is_large = [](reduction_way way) { return way != reduction_way::mailboxes; };
    if (!any_where(ways_, is_large) && boxes.fit(e.flows, 1e300))
      return boxes.run(e.flows, e.combine_fns, {});
    for (std::size_t i = 0; i < e.flows.size(); ++i) {
      const flow& f = e.flows[i];
      const combine_fn& fold = e.combine_fns[i];
      switch (ways_[i]) {
      case reduction_way::mailboxes: boxes.run({&f, 1}, {&fold, 1}, {}); break;
      case reduction_way::staged: staged_.run(planner_.staged_slicing(f), fold); break;
      case reduction_way::peers: run_over_peers(f, fold); break;
      default: run_at_root(f, fold);
      }
    }
  }

private:
  using user_kernels = std::vector<watchdog::user_kernel>;

  device_set& devices_;
  link_table& links_;
  watchdog& deadlines_;
  std::vector<std::string>& notes_;
  reduction_planner YOKE_ON_DEMAND_ARGUMENTS planner_;
  std::array<mailboxes YOKE_ON_DEMAND_ARGUMENTS, 2> mailboxes_;
  staged_reduction YOKE_ON_DEMAND_ARGUMENTS staged_;
  peer_reduction YOKE_ON_DEMAND_ARGUMENTS peers_;
  std::optional<bool> kernels_reach_peers_;
  std::vector<reduction_way> ways_;

  static bool is_standard(const flow& f) {
    return f.op != operation::other && f.type != scalar_type::other;
  }

  /// Returns the bytes that the slowest link carries in one latency.
  [[nodiscard]] double unit() const {
    double least = 1 << 20;
    for (const std::size_t i : devices_.everyone())
      if (devices_[i].bytes_per_latency() > 0)
        least = std::min(least, devices_[i].bytes_per_latency());
    return std::max(least, 1.0);
  }

  /// Returns the most that a device should post, if the pipeline is the other way.
  [[nodiscard]] double small_bytes(bool is_halo) const {
    if (links_.insists()) return 0;
    const auto is_unmeasured = [&](std::size_t i) { return !devices_[i].is_link_measured(); };
    if (!is_halo && links_.has(route::direct) && any_where(devices_.everyone(), is_unmeasured))
      return 0;
    return std::max(is_halo ? unit() / 2 : unit(),
                    256.0); // A halo in the pipeline hides behind a kernel.
  }

  void copy_locally(const exchange& e) {
    const auto moves = [](const flow& f) { return f.targets[0].data != f.sources[0].data; };
    if (!any_where(e.flows, moves)) return;
    devices_.on_any_thread(0, [&](device& d) {
      for (const flow& f : e.flows)
        if (moves(f)) d.main.copy(f.targets[0].data, f.sources[0].data, f.count * f.element_bytes);
    });
  }

  /// A user's operator never runs in a kernel that touches peers, since a deadline could not tell a
  /// slow operator from a link that hangs.
  reduction_way choose(const exchange& e, std::size_t i, bool fits_mailboxes) {
    const flow& f = e.flows[i];
    const bool may_use_peers = e.is_peer_mapped && !devices_.has_resources() && is_standard(f) &&
                               kernels_reach_peers_.value_or(true);
    const reduction_way way = planner_.choose(f, fits_mailboxes, may_use_peers);
    if (way != reduction_way::peers || kernels_reach_peers_) return way;
    kernels_reach_peers_ = peers_.test(e.combine_fns[i], f.element_bytes, deadlines_);
    if (*kernels_reach_peers_) return way;
    notes_.emplace_back(
        "Kernels could not be shown to reach other GPUs' memory, so collectives copy instead.");
    return planner_.choose(f, fits_mailboxes, false);
  }

  /// Returns `fold`. If that applies a user's operator, it is made to add its kernels to `kernels`.
  [[nodiscard]] combine_fn watched(const flow& f, const combine_fn& fold,
                                   user_kernels& kernels) const {
    if (is_standard(f) || !links_.has(route::direct)) return combine_fn(std::cref(fold));
    return [&fold, &kernels](device& d, stream& in, const fold_rows& rows) {
      event before = in.record();
      fold(d, in, rows);
      kernels.push_back({std::move(before), in.record()});
    };
  }

  /// Gives direct transfers a deadline. Only those are known to hang, so staged ones have none.
  void watch(std::vector<event> starts, std::vector<event> ends, std::span<const flow> flows,
             user_kernels kernels) {
    deadlines_.add({std::move(starts),
                    std::move(ends),
                    links_.allowed_time(flows),
                    peer_advice,
                    {},
                    std::move(kernels)});
  }

  void run_over_peers(const flow& f, const combine_fn& fold) {
    const std::span<const std::size_t> relays = planner_.relays(f);
    peers_.run(planner_.peer_slicing(f), fold, relays);
    devices_.on_events([&](device&) { watch(peers_.starts, peers_.ends, {&f, 1}, {}); });
  }

  void run_at_root(const flow& f, const combine_fn& fold) {
    devices_.on_coordinator([&](device&) {
      std::vector<event> starts = devices_.record_all();
      user_kernels kernels;
      reduce_at_root(devices_, links_, f, watched(f, fold, kernels));
      watch(std::move(starts), devices_.record_all(), {&f, 1}, std::move(kernels));
    });
  }

  static std::vector<std::size_t> owners(const exchange& e, const flow& f,
                                         std::span<const port> ports) {
    std::vector<std::size_t> owned(ports.size());
    if (f.sources.size() == 1 && (f.targets.size() <= 2 || ports[f.sources[0].device].is_staged)) {
      owned[f.sources[0].device] = f.count;
    } else if (f.targets.size() == 1 && e.flows.size() > 1) { // The flows load the links evenly.
      owned[f.targets[0].device] = f.count;
    } else {
      owned = ownership(f, ports);
    }
    return owned;
  }

  void run_pipeline(const exchange& e, function_ref<void()> meanwhile) {
    const bool overlaps = meanwhile || !e.wave_ends.empty();
    std::optional<copy_issuer> issuer;
    std::vector<copy_issuer::progress> arrivals;
    devices_.on_coordinator([&](device&) {
      const std::vector<port> ports = measure_ports(devices_, links_);
      user_kernels kernels;
      std::vector<combine_fn> folds(e.combine_fns.size());
      std::vector<route_plan> plans;
      for (std::size_t i = 0; i < e.flows.size(); ++i) {
        if (!folds.empty()) folds[i] = watched(e.flows[i], e.combine_fns[i], kernels);
        plans.push_back(
            {&e.flows[i], folds.empty() ? nullptr : &folds[i], owners(e, e.flows[i], ports)});
      }
      using wave_plan = pipeline YOKE_ON_DEMAND_ARGUMENTS;
      std::vector<wave_plan> waves;
      // Waves are cut more coarsely, since the host must have time left to issue what follows them.
      const double piece_unit = unit() * (e.wave_ends.empty() ? 1 : 4);
      for (std::size_t begin = 0; waves.empty() || waves.size() < e.wave_ends.size();) {
        const std::size_t end = e.wave_ends.empty() ? plans.size() : e.wave_ends[waves.size()];
        waves.emplace_back(devices_, links_, std::span(plans).subspan(begin, end - begin),
                           piece_unit);
        begin = end;
      }
      issuer.emplace(devices_, links_, !e.wave_ends.empty() && devices_.size() > 2);
      for (wave_plan& wave : waves) {
        wave.issue(*issuer);
        arrivals.push_back(issuer->mark());
      }
      if (!overlaps) issuer->join(arrivals[0]);
      if (links_.has(route::direct)) // Direct copies all run in the `in` streams.
        watch(issuer->release_starts(), devices_.record_all(&device::in), e.flows,
              std::move(kernels));
    });
    if (!overlaps) return;
    try {
      if (meanwhile) meanwhile();
      for (std::size_t wave = 0; wave < arrivals.size(); ++wave) {
        devices_.on_coordinator([&](device&) { issuer->join(arrivals[wave]); });
        if (!e.wave_ends.empty()) e.after_wave(wave);
      }
    } catch (...) {
      devices_.finally([] {}); // The transfers were never joined.
      throw;
    }
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

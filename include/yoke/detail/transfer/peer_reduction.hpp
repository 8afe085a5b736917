#pragma once

#include <yoke/detail/transfer/barrier.hpp>
#include <yoke/detail/transfer/link_table.hpp>
#include <yoke/detail/transfer/slicing.hpp>

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Reduces a flow with one kernel on each owner, which reads its slice from every source and writes
/// the result to every target. Each device's thread issues its own part. Every pair must be direct.
///
/// Where cards share an uplink, a result need cross it only once. The owner then writes to one of
/// them, and the others copy from that one while the next round is combined.
YOKE_ON_DEMAND
class peer_reduction {
public:
  /// By device, the events on either side of the last reduction.
  std::vector<event> starts, ends;

  peer_reduction(device_set& devices, link_table& links)
      : starts(devices.size()), ends(devices.size()), devices_(devices), links_(links),
        barrier_(devices.size()) {}

  /// Returns whether kernels read and write every peer correctly, which tests of copies do not
  /// show. `fold` applies a standard operator to elements of `element_bytes`. It waits.
  bool test(const combine_fn& fold, std::size_t element_bytes, watchdog& deadlines) {
    constexpr std::size_t bytes = 256;
    const std::size_t all = bytes * (devices_.size() + 1);
    if (any_where(devices_.everyone(),
                  [&](std::size_t i) { return devices_[i].mem.staging_bytes() < all; }))
      return false;
    std::vector<std::byte> pattern = fresh_pattern(all);
    for (std::size_t i = 0; i < all; ++i) // Such bytes make ordinary numbers of every type.
      pattern[i] = i < bytes ? (pattern[i] & std::byte{0x0F}) | std::byte{0x30} : std::byte{0};
    devices_.on(devices_.everyone(), [&](device& d) { write_staging(d, pattern); });
    devices_.on(devices_.everyone(), [&](device& d) {
      for (const std::size_t peer : devices_.everyone()) {
        fold_rows rows{.count = bytes / element_bytes};
        rows.add_row(devices_[peer].mem.staging());
        rows.add_result(devices_[peer].mem.staging() + bytes * (d.index + 1));
        fold(d, d.main, rows);
      }
      ends[d.index] = d.main.record();
    });
    for (std::size_t i = bytes; i < all; ++i)
      pattern[i] = pattern[i - bytes];
    bool is_right = true;
    devices_.on_coordinator([&](device&) {
      deadlines.add({{}, ends, devices_.options.deadline.count(), peer_advice});
      for (const event& end : ends)
        end.wait();
      for (const std::size_t i : devices_.everyone())
        is_right = read_staging(devices_[i], all) == pattern && is_right;
    });
    return is_right;
  }

  /// `uplinks` gives the devices behind one uplink one number, and all that share none another. If
  /// it is empty, owners write to every target.
  void run(const slicing& plan, const combine_fn& fold, std::span<const std::size_t> uplinks) {
    const std::size_t hub = plan.f.sources[0].device, rounds = plan.rounds();
    const bool forwards = !uplinks.empty();
    uplinks_ = uplinks;
    step(hub, [&](device& d) {
      starts[d.index] = barrier_.arrive(d, d.main);
      ends[d.index] = {};
    });
    for (std::size_t round = 0; round < rounds + (forwards ? 1 : 0); ++round)
      step(
          hub,
          [&](device& d) {
            stream& kernels = forwards ? d.in : d.main;
            if (round < rounds && plan.slice(round, d.index).bytes() > 0) {
              kernels.wait_for(round == 0 ? barrier_.points() : first_points_);
              fold(d, kernels, rows_for(d, plan, round));
              ends[d.index] = barrier_.arrive(d, kernels);
            }
            if (round > 0) forward(d, plan, round - 1);
            if (round == rounds) ends[d.index] = barrier_.arrive(d, d.out);
          },
          round == 0);
    devices_.on(devices_.everyone(), [&](device& d) { d.main.wait_for(barrier_.points()); });
    count_bytes(plan);
  }

private:
  device_set& devices_;
  link_table& links_;
  barrier barrier_;
  std::vector<event> first_points_; // They follow the earlier work of every device.
  std::span<const std::size_t> uplinks_;

  void step(std::size_t hub, device_set::task work, bool is_first_round = false) {
    if (is_first_round) first_points_ = barrier_.points();
    devices_.on(devices_.everyone(), work);
    if (barrier_.close()) devices_.on(hub, [&](device& d) { barrier_.merge(d.main); });
  }

  /// Returns the device to which `owner` writes the result that `target` needs.
  [[nodiscard]] std::size_t relay(const flow& f, std::size_t owner, std::size_t target) const {
    if (uplinks_.empty() || uplinks_[owner] == uplinks_[target]) return target;
    const auto is_beside = [&](const flow::target& t) {
      return uplinks_[t.device] == uplinks_[target];
    };
    std::size_t turn = owner % static_cast<std::size_t>(
                                   std::count_if(f.targets.begin(), f.targets.end(), is_beside));
    return f
        .targets[index_where(f.targets,
                             [&](const flow::target& t) { return is_beside(t) && turn-- == 0; })]
        .device;
  }

  [[nodiscard]] fold_rows rows_for(const device& d, const slicing& plan, std::size_t round) const {
    const slicing::range own = plan.slice(round, d.index);
    const std::size_t at = plan.start(round) + own.begin;
    fold_rows rows{.count = own.bytes() / plan.f.element_bytes, .most_blocks = plan.blocks};
    for (const flow::source& s : plan.f.sources)
      rows.add_row(s.data + at);
    for (const flow::target& t : plan.f.targets)
      if (relay(plan.f, d.index, t.device) == t.device) rows.add_result(t.data + at);
    return rows;
  }

  void forward(device& d, const slicing& plan, std::size_t round) {
    std::byte* const target = target_on(plan.f, d.index);
    d.out.wait_for(barrier_.points());
    for (std::size_t owner = 0; owner < devices_.size() && target != nullptr; ++owner) {
      const slicing::range slice = plan.slice(round, owner);
      const std::size_t from = relay(plan.f, owner, d.index), at = plan.start(round) + slice.begin;
      if (from != d.index && slice.bytes() > 0)
        d.api.copy_from_peer(target + at, devices_[from].info.ordinal, target_on(plan.f, from) + at,
                             slice.bytes(), d.out.handle());
    }
  }

  void count_bytes(const slicing& plan) {
    for (const std::size_t owner : devices_.everyone()) {
      std::size_t bytes = 0;
      for (std::size_t round = 0; round < plan.rounds(); ++round)
        bytes += plan.slice(round, owner).bytes();
      for (const flow::source& s : plan.f.sources)
        if (s.device != owner) links_.between(owner, s.device).bytes += bytes;
      for (const flow::target& t : plan.f.targets) {
        const std::size_t through = relay(plan.f, owner, t.device);
        if (t.device != owner)
          links_.between(through == t.device ? owner : through, t.device).bytes += bytes;
      }
    }
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

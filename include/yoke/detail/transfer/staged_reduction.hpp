#pragma once

#include <yoke/detail/transfer/barrier.hpp>
#include <yoke/detail/transfer/link_table.hpp>
#include <yoke/detail/transfer/slicing.hpp>

#include <array>
#include <cstddef>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Reduces a flow through pinned memory, with each device's thread issuing its own part.
///
/// A round takes three steps, which overlap those of the next rounds. Every source copies its row
/// to a pinned slot. Every owner's kernel combines its slice of those slots, and writes the result
/// over the first of them. Every target copies that slot back.
YOKE_ON_DEMAND
class staged_reduction {
public:
  staged_reduction(device_set& devices, link_table& links)
      : devices_(devices), links_(links), barrier_(devices), slots_(devices.size()),
        fetched_(devices.size()) {}

  void run(const slicing& plan, const combine_fn& fold) {
    const flow& f = plan.f;
    const std::size_t rounds = plan.rounds(), root = f.sources[0].device;
    for (std::size_t step = 0;; ++step) {
      devices_.on(devices_.everyone(), [&](device& d) { take_step(d, plan, fold, step); });
      if (step > rounds) break;
      barrier_.close(root);
      for (std::size_t row = 1; row < f.sources.size() && step >= 1; ++row)
        slot(f.sources[row].device, step - 1).uses = barrier_.points();
      if (step >= 3) slot(root, step - 3).uses = barrier_.points();
    }
    for (std::size_t round = rounds - std::min<std::size_t>(rounds, 2); round < rounds; ++round)
      slot(root, round).uses = fetched_;
    links_.pinned_slot_bytes +=
        (f.sources.size() + f.targets.size() - 2) * f.count * f.element_bytes;
  }

private:
  device_set& devices_;
  link_table& links_;
  barrier barrier_;
  std::vector<std::array<host_link::slot*, host_link::ring_size>> slots_; // By device and round.
  std::vector<event> fetched_;

  host_link::slot& slot(std::size_t device, std::size_t round) {
    return *slots_[device][round % host_link::ring_size];
  }

  /// Calls `copy(first, bytes)` for a round's bytes, less the device's own slice if leaving that
  /// out saves more than a second copy costs.
  template <class Copy>
  static void around_own_slice(const device& d, const slicing& plan, std::size_t round, Copy copy) {
    const slicing::range own = plan.slice(round, d.index);
    const std::size_t bytes = plan.bytes(round);
    const bool is_inside = own.begin > 0 && own.end < bytes;
    if (is_inside && static_cast<double>(own.bytes()) < d.bytes_per_latency() / 4)
      return copy(0, bytes);
    if (own.begin > 0) copy(0, own.begin);
    if (own.end < bytes) copy(own.end, bytes - own.end);
  }

  void take_step(device& d, const slicing& plan, const combine_fn& fold, std::size_t step) {
    const flow& f = plan.f;
    const std::size_t rounds = plan.rounds(), row = row_of(f, d.index);
    const bool is_source = row < f.sources.size(), overlaps = rounds > 1;
    std::byte* const target = target_on(f, d.index);
    stream &out = overlaps ? d.out : d.main, &in = overlaps ? d.in : d.main;
    if (step == 0) fetched_[d.index] = {};
    if (!is_source && target == nullptr) return;
    if (step == 0 && overlaps) {
      const event start = d.main.record();
      out.wait_for(start);
      in.wait_for(start);
    }

    const bool folds = step >= 1 && step <= rounds && plan.slice(step - 1, d.index).bytes() > 0;
    const bool fetches = step >= 2 && target != nullptr;
    if (folds || fetches) in.wait_for(barrier_.points());
    if (folds) fold(d, in, rows_for(d, plan, step - 1));
    if (folds || (fetches && step >= 3 && step <= rounds)) barrier_.arrive(d, in);
    if (is_source && step < rounds) {
      host_link::slot& mine =
          *(slots_[d.index][step % host_link::ring_size] = &d.link.outgoing(out));
      around_own_slice(d, plan, step, [&](std::size_t at, std::size_t bytes) {
        out.copy(mine.data + at, f.sources[row].data + plan.start(step) + at, bytes);
      });
      barrier_.arrive(d, out);
    }
    if (fetches) {
      const std::byte* const result = slot(f.sources[0].device, step - 2).data;
      around_own_slice(d, plan, step - 2, [&](std::size_t at, std::size_t bytes) {
        d.link.sampler.upload(target + plan.start(step - 2) + at, result + at, bytes, in);
      });
    }

    if (step <= rounds) return;
    if (fetches || overlaps) d.main.wait_for(fetched_[d.index] = in.record());
    if (overlaps && !fetches) d.main.wait_for(out.record());
  }

  fold_rows rows_for(const device& d, const slicing& plan, std::size_t round) {
    const flow& f = plan.f;
    const slicing::range own = plan.slice(round, d.index);
    fold_rows rows{.count = own.bytes() / f.element_bytes, .most_blocks = plan.blocks};
    for (const flow::source& s : f.sources)
      rows.add_row((s.device == d.index ? s.data + plan.start(round) : slot(s.device, round).data) +
                   own.begin);
    rows.add_result(slot(f.sources[0].device, round).data + own.begin);
    if (std::byte* const target = target_on(f, d.index))
      rows.add_result(target + plan.start(round) + own.begin);
    return rows;
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

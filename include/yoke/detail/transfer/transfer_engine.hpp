#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/transfer/exchange.hpp>
#include <yoke/detail/transfer/link_table.hpp>
#include <yoke/detail/transfer/ownership.hpp>
#include <yoke/detail/transfer/pool_reducer.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Carries out all transfers between a pool's devices, in stream order.
class transfer_engine {
public:
  watchdog deadlines;
  link_table links;
  std::vector<std::string> notes;
  /// The bytes of the buffers whose collectives the reducer took over.
  std::size_t delegated_bytes = 0;

  transfer_engine(device_set& devices, pool_reducer given);
  transfer_engine(const transfer_engine&) = delete;
  transfer_engine& operator=(const transfer_engine&) = delete;
  ~transfer_engine() { close(); }

  [[nodiscard]] const pool_reducer& reducer() const { return reducer_; }

  /// Issues the exchange. What `meanwhile` puts in the main streams runs beside the transfers, and
  /// must not write their sources or touch their targets.
  YOKE_ON_DEMAND
  void run(const exchange& e, const std::function<void()>& meanwhile = {});

private:
  friend void test_reducer(transfer_engine& engine);

  using user_kernels = std::vector<watchdog::user_kernel>;

  device_set& devices_;
  pool_reducer reducer_;
  bool offers_collectives_ = reducer_.routes->is_collective();

  void close() noexcept;

  /// Returns the bytes that the slowest link carries in one latency.
  [[nodiscard]] double unit() const;

  /// Returns an upper bound on the seconds that the flows need.
  [[nodiscard]] double slowest_time(std::span<const flow> flows) const;

  YOKE_ON_DEMAND
  [[nodiscard]] std::vector<port> measure_ports() const;

  YOKE_ON_DEMAND
  static std::vector<std::size_t> owners(const exchange& e, std::size_t i,
                                         std::span<const port> ports);

  /// Records an event in one stream of each device.
  [[nodiscard]] std::vector<event> record_all(stream device::* which = &device::main) const;

  [[nodiscard]] double allowed_time(std::span<const flow> flows) const;

  /// Gives direct copies a deadline. Only a peer copy is known to hang, so staged ones have none.
  void watch_copies(std::vector<event> starts, std::vector<event> ends, std::span<const flow> flows,
                    user_kernels kernels);

  /// Returns the combine_fn of flow `i`. If that applies a user's operator, it adds its kernels to
  /// `kernels`.
  YOKE_ON_DEMAND
  [[nodiscard]] combine_fn combine_fn_of(const exchange& e, std::size_t i,
                                         user_kernels& kernels) const;

  [[nodiscard]] bool is_several_gpus() const;

  /// Offers a collective to the reducer. Returns whether it took it over.
  bool offer(std::span<const flow> flows);

  /// Tests the reducer's collectives, which use a transport that the link tests do not cover.
  void prove_reducer();

  /// Reduces the flows without the pipeline if that is faster for all of them. Returns whether it
  /// did.
  YOKE_ON_DEMAND
  bool run_small(const exchange& e);
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/transfer/pipeline.hpp>
#include <yoke/detail/transfer/small_reduction.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE transfer_engine::transfer_engine(device_set& devices, pool_reducer given)
    : deadlines(devices), links(devices, deadlines, *given.routes), devices_(devices),
      reducer_(std::move(given)) {
  try {
    if (reducer_.test != nullptr) reducer_.test(*this);
  } catch (...) {
    close();
    throw;
  }
}

YOKE_INLINE void test_reducer(transfer_engine& engine) {
  engine.devices_.on_coordinator([&](device&) {
    engine.links.prove_required();
    if (engine.offers_collectives_) engine.prove_reducer();
  });
}

YOKE_INLINE_ON_DEMAND
void transfer_engine::run(const exchange& e, const std::function<void()>& meanwhile) {
  std::optional<copy_issuer> issuer;
  devices_.on_coordinator([&](device&) {
    if (e.is_collective && offer(e.flows)) return;
    links.decide();
    if (run_small(e)) return;
    const std::vector<port> ports = measure_ports();
    user_kernels kernels;
    std::vector<combine_fn> combine_fns(e.combine_fns.size());
    std::vector<route_plan> plans;
    for (std::size_t i = 0; i < e.flows.size(); ++i) {
      if (!combine_fns.empty()) combine_fns[i] = combine_fn_of(e, i, kernels);
      plans.push_back(
          {&e.flows[i], combine_fns.empty() ? nullptr : &combine_fns[i], owners(e, i, ports)});
    }
    pipeline rounds(devices_, links, plans, unit());
    rounds.issue(issuer.emplace(devices_, links));
    if (!meanwhile) issuer->join();
    if (links.has(route::direct)) // Direct copies all run in the `in` streams.
      watch_copies(issuer->release_starts(), record_all(&device::in), e.flows, std::move(kernels));
  });
  if (!meanwhile) return;
  try {
    meanwhile();
  } catch (...) {
    devices_.finally([] {}); // The transfers were never joined.
    throw;
  }
  devices_.on_coordinator([&](device&) { issuer->join(); });
}

YOKE_INLINE void transfer_engine::close() noexcept {
  devices_.finally([&] {
    deadlines.clear();
    reducer_ = {};
  });
}

YOKE_INLINE double transfer_engine::unit() const {
  double least = 1 << 20;
  for (const std::size_t i : devices_.everyone())
    if (devices_[i].bytes_per_latency() > 0)
      least = std::min(least, devices_[i].bytes_per_latency());
  return std::max(least, 1.0);
}

YOKE_INLINE double transfer_engine::slowest_time(std::span<const flow> flows) const {
  double bytes = 0, rate = 1e9;
  for (const flow& f : flows)
    bytes += static_cast<double>(f.count * f.element_bytes * (f.sources.size() + f.targets.size()));
  for (const std::size_t i : devices_.everyone())
    if (devices_[i].info.link_bandwidth > 0) rate = std::min(rate, devices_[i].info.link_bandwidth);
  for (const link_info& link : links.all())
    if (link.bandwidth > 0) rate = std::min(rate, link.bandwidth);
  return bytes / rate;
}

YOKE_INLINE_ON_DEMAND
std::vector<port> transfer_engine::measure_ports() const {
  std::vector<port> ports(devices_.size(), {0, true});
  std::vector<std::size_t> stages(devices_.size());
  for (const link_info& link : links.all())
    for (const std::size_t end : {link.a, link.b}) {
      stages[end] = stages[end] || link.way != route::direct;
      if (link.way == route::direct)
        ports[end] = {std::max(ports[end].rate, link.bandwidth), false};
    }
  for (const std::size_t i : devices_.everyone()) {
    if (stages[i]) ports[i].rate = devices_[i].info.link_bandwidth;
    // A CPU beside GPUs blocks the coordinator while it combines, so it should own nothing.
    ports[i].rate = std::max(ports[i].rate, 1.0);
  }
  level_rates(ports);
  return ports;
}

YOKE_INLINE_ON_DEMAND
std::vector<std::size_t> transfer_engine::owners(const exchange& e, std::size_t i,
                                                 std::span<const port> ports) {
  const flow& f = e.flows[i];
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

YOKE_INLINE std::vector<event> transfer_engine::record_all(stream device::* which) const {
  std::vector<event> events;
  for (const std::size_t i : devices_.everyone())
    events.push_back((devices_[i].*which).record());
  return events;
}

YOKE_INLINE double transfer_engine::allowed_time(std::span<const flow> flows) const {
  return devices_.options.deadline.count() + 4 * slowest_time(flows);
}

YOKE_INLINE void transfer_engine::watch_copies(std::vector<event> starts, std::vector<event> ends,
                                               std::span<const flow> flows, user_kernels kernels) {
  deadlines.add({std::move(starts),
                 std::move(ends),
                 allowed_time(flows),
                 peer_advice,
                 {},
                 std::move(kernels)});
}

YOKE_INLINE_ON_DEMAND
combine_fn transfer_engine::combine_fn_of(const exchange& e, std::size_t i,
                                          user_kernels& kernels) const {
  const combine_fn& fold = e.combine_fns[i];
  const bool is_standard =
      e.flows[i].op != operation::other && e.flows[i].type != scalar_type::other;
  if (is_standard || !links.has(route::direct)) return combine_fn(std::cref(fold));
  return [&fold, &kernels](device& d, const fold_rows& rows) {
    event before = d.main.record();
    fold(d, rows);
    kernels.push_back({std::move(before), d.main.record()});
  };
}

YOKE_INLINE bool transfer_engine::is_several_gpus() const {
  return devices_.size() > 1 && !devices_.ranges.has_cpu_device;
}

YOKE_INLINE bool transfer_engine::offer(std::span<const flow> flows) {
  if (!offers_collectives_ || !is_several_gpus()) return false;
  collective call{flows, {}, {}, devices_.options.deadline};
  for (const std::size_t i : devices_.everyone()) {
    call.ordinals.push_back(devices_[i].info.ordinal);
    call.streams.push_back(devices_[i].main.handle());
  }
  std::vector<event> starts = record_all();
  try {
    if (!reducer_.routes->take_over(call)) return false;
  } catch (const device_error& problem) { // Some ranks may have started, and will never end.
    reducer_.routes->abort();
    devices_.state.fail(problem);
  }
  deadlines.add(
      {std::move(starts), record_all(), allowed_time(flows),
       "The reducer's collective was aborted. With NCCL, restart with NCCL_P2P_DISABLE=1, or use "
       "yoke::host_staged_reducer.",
       [this] { reducer_.routes->abort(); }});
  for (const flow& f : flows)
    delegated_bytes += f.count * f.element_bytes;
  return true;
}

YOKE_INLINE void transfer_engine::prove_reducer() {
  if (!is_several_gpus()) return;
  flow test{.count = 64, .type = scalar_type::uint8, .op = operation::sum};
  for (const std::size_t i : devices_.everyone())
    test.count = std::min(test.count, devices_[i].mem.staging_bytes());
  if (test.count == 0) {
    offers_collectives_ = false;
    notes.emplace_back("The budget leaves no room to test the reducer's collectives, so the pool "
                       "does its own.");
    return;
  }
  std::vector<std::byte> expected(test.count);
  for (const std::size_t i : devices_.everyone()) {
    const std::vector<std::byte> pattern = fresh_pattern(test.count);
    write_staging(devices_[i], pattern);
    for (std::size_t k = 0; k < test.count; ++k)
      expected[k] =
          static_cast<std::byte>(static_cast<int>(expected[k]) + static_cast<int>(pattern[k]));
    test.sources.push_back({i, devices_[i].mem.staging()});
    test.targets.push_back({i, devices_[i].mem.staging()});
  }
  if (!offer({&test, 1})) return;
  bool is_right = true;
  for (const std::size_t i : devices_.everyone())
    is_right = read_staging(devices_[i], test.count) == expected && is_right;
  delegated_bytes = 0;
  if (is_right) return;
  offers_collectives_ = false;
  notes.emplace_back("The reducer's collectives lose data on this machine, so the pool does its "
                     "own. With NCCL, try NCCL_P2P_DISABLE=1.");
}

YOKE_INLINE_ON_DEMAND
bool transfer_engine::run_small(const exchange& e) {
  if (!is_several_gpus() || e.combine_fns.empty()) return false;
  const bool is_direct = !links.has(route::staged);
  // A pinned slot is faster. Direct links are used all the same if the reducer asked for them, or
  // if a host link could not be measured.
  const auto is_unmeasured = [&](std::size_t i) { return !devices_[i].is_link_measured(); };
  const bool at_root =
      is_direct && (links.insists() || any_where(devices_.everyone(), is_unmeasured));
  std::vector<small_way> ways;
  for (const flow& f : e.flows) {
    const device& root = devices_[f.sources[0].device];
    ways.push_back(fastest_way(f, unit(), is_direct, at_root));
    if (ways.back() == small_way::none ||
        f.count * f.element_bytes * f.sources.size() >
            (at_root ? root.mem.staging_bytes() : root.link.slot_bytes()))
      return false;
  }
  std::vector<event> starts = at_root ? record_all() : std::vector<event>();
  user_kernels kernels;
  for (std::size_t i = 0; i < e.flows.size(); ++i)
    at_root ? reduce_at_root(devices_, links, e.flows[i], combine_fn_of(e, i, kernels))
            : reduce_in_pinned_slot(devices_, links, e.flows[i], e.combine_fns[i], ways[i]);
  if (at_root) watch_copies(std::move(starts), record_all(), e.flows, std::move(kernels));
  return true;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

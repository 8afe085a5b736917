#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/detail/transfer/collective_offers.hpp>
#include <yoke/detail/transfer/exchange.hpp>
#include <yoke/detail/transfer/link_table.hpp>
#include <yoke/detail/transfer/pool_reducer.hpp>

#include <memory>
#include <string>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Carries out all transfers between a pool's devices, in stream order.
class transfer_engine {
public:
  watchdog deadlines;
  link_table links;
  collective_offers offers;
  std::vector<std::string> notes;

  transfer_engine(device_set& devices, pool_reducer given);
  transfer_engine(const transfer_engine&) = delete;
  transfer_engine& operator=(const transfer_engine&) = delete;
  ~transfer_engine() { close(); }

  [[nodiscard]] const pool_reducer& reducer() const { return reducer_; }

  /// Issues the exchange. What `meanwhile` puts in the main streams runs beside the transfers, and
  /// must not write their sources or touch their targets.
  YOKE_ON_DEMAND
  void run(const exchange& e, bool is_background, function_ref<void()> meanwhile = {});

private:
  friend void test_reducer(transfer_engine& engine);

  device_set& devices_;
  pool_reducer reducer_;
  std::shared_ptr<void> router_; // Its type is erased, so that only files which send compile it.

  void close() noexcept;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/transfer/router.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE transfer_engine::transfer_engine(device_set& devices, pool_reducer given)
    : deadlines(devices), links(devices, deadlines, *given.routes),
      offers(devices, links, deadlines, *given.routes), devices_(devices),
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
    engine.offers.prove(engine.notes);
  });
}

YOKE_INLINE_ON_DEMAND
void transfer_engine::run(const exchange& e, bool is_background, function_ref<void()> meanwhile) {
  if (e.is_collective && offers.is_offering()) {
    bool was_taken = false;
    devices_.on_coordinator([&](device&) { was_taken = offers.offer(e.flows); });
    if (was_taken) return;
  }
  if (links.has(route::automatic)) devices_.on_coordinator([&](device&) { links.decide(); });
  using own_router = router YOKE_ON_DEMAND_ARGUMENTS;
  if (!router_) router_ = std::make_shared<own_router>(devices_, links, deadlines, notes);
  static_cast<own_router*>(router_.get())->run(e, is_background, meanwhile);
}

YOKE_INLINE void transfer_engine::close() noexcept {
  devices_.finally([&] {
    deadlines.clear();
    reducer_ = {};
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

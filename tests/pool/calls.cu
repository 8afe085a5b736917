// What a warm call costs the host, beside the same work in a loop over cudaSetDevice.
#include "../support/counting_new.hpp"
#include "../support/pools.hpp"
#include "../support/rig.hpp"
#include "../support/twins.hpp"

namespace test::calls {

struct host_cost {
  double calls, waits, allocations;
};

double host_waits() {
  return count_all(static_cast<int>(yoke::list_devices().size()), "host_waits");
}

/// The mean over 64 calls, of which the pool times a few.
template <class Twin, class Call>
host_cost cost_of(Twin& twin, Call call) {
  constexpr int times = 64;
  for (int warm = 0; warm < 10; ++warm) {
    call(twin);
    twin.wait();
  }
  const double waits = host_waits(), calls = vrig_count(-1, "api_calls");
  heap_allocations = 0;
  for (int i = 0; i < times; ++i)
    call(twin);
  const auto allocations = static_cast<double>(heap_allocations);
  const host_cost all{vrig_count(-1, "api_calls") - calls, host_waits() - waits, allocations};
  twin.wait();
  return {all.calls / times, all.waits / times, all.allocations / times};
}

TEST_CASE("a warm call makes few more CUDA calls than a loop by hand") {
  for (const char* cards : {"1", "2", "4", "8"}) {
    if (!on_rig(std::string(cards) + "xrtx3090 p2p=none simulated")) continue;
    yoke::device_pool pool;
    const yoke::partition split = pool.plan({pool.size() * 64});
    twins::by_hand hand(split);
    twins::with_yoke ours(pool, split);
    twins::for_each_call([&](const std::string& name, auto call) {
      CAPTURE(name);
      const host_cost theirs = cost_of(hand, call), own = cost_of(ours, call);
      CHECK(own.calls <= 1.5 * theirs.calls);
      CHECK(own.waits <= theirs.waits);
      CHECK(own.allocations <= (name == "cg" ? 5 * 5 : 5));
    });
  }
}

TEST_CASE("conjugate gradient gives the same answer both ways") {
  if (!on_rig("3xt4 p2p=none")) return;
  yoke::device_pool pool;
  const yoke::partition split({70, 1, 29});
  twins::by_hand hand(split);
  twins::with_yoke ours(pool, split);
  for (int i = 0; i < 12; ++i) {
    hand.iterate();
    ours.iterate();
  }
  const double exact = 100 - (std::sqrt(5.0) - 1); // The sum of the solution.
  CHECK(hand.reduce() == doctest::Approx(exact).epsilon(1e-4));
  CHECK(ours.reduce() == doctest::Approx(exact).epsilon(1e-4));
}

TEST_CASE("the calls of all_reduce are linear in the cards") {
  for (const char* rig :
       {"8xrtx3090 p2p=none simulated sample=64K", "8xrtx3090 simulated sample=64K"}) {
    if (!on_rig(rig)) continue;
    const auto calls_on = [](const char* devices) {
      yoke::device_pool pool({.devices = devices});
      yoke::replicated<float> g(pool, mib / sizeof(float));
      return cost_of(pool, [&](yoke::pool_base&) { yoke::all_reduce(pool, g, std::plus{}); }).calls;
    };
    CHECK(calls_on("0-7") <= 2.5 * calls_on("0-3"));
  }
}

} // namespace test::calls

// Every reducer that needs no NCCL, within one card and between cards.
#include "../transfer/collectives.hpp"
#include "support.hpp"

namespace test::hardware {

/// Checks every operation, and then a buffer that is longer than the staging memory.
void check_transfers(yoke::pool_base& pool) {
  check_every_operation(pool);
  dice random(5);
  check_buckets(pool, random);
  std::vector<std::vector<int>> copies;
  for (std::size_t d = 0; d < pool.size(); ++d)
    copies.push_back(random.values(sized(24'000'001, 5001)));
  yoke::replicated<int> g(pool, copies[0].size());
  assign_copies(pool, g, copies);
  yoke::all_reduce(pool, g, std::plus{});
  const std::vector<int> expected = combined(copies, std::plus{});
  for (std::size_t d = 0; d < pool.size(); ++d)
    CHECK(std::ranges::equal(g.to_host(d), expected));
}

template <class Reducer>
yoke::traffic_report check_reducer(const std::string& devices) {
  yoke::device_pool<yoke::equal_split, Reducer> pool({.devices = devices});
  check_transfers(pool);
  return pool.report().bytes;
}

/// Returns two GPUs that have peer access to each other, as a device list, or else nothing.
std::string pair_of_peers() {
  const yoke::device_pool pool({.devices = "all", .memory_limit = mib});
  for (const yoke::device_info& a : pool.devices())
    for (const yoke::device_info& b : pool.devices()) {
      int there = 0, back = 0;
      if (a.ordinal >= b.ordinal) continue;
      REQUIRE_CUDA(cudaDeviceCanAccessPeer(&there, a.ordinal, b.ordinal));
      REQUIRE_CUDA(cudaDeviceCanAccessPeer(&back, b.ordinal, a.ordinal));
      if (there != 0 && back != 0) return printed(a.ordinal) + "," + printed(b.ordinal);
    }
  return "";
}

TEST_CASE("auto_reducer on one card") { check_reducer<yoke::auto_reducer>("0,0,0"); }

TEST_CASE("host_staged_reducer on one card") {
  CHECK(check_reducer<yoke::host_staged_reducer>("0,0,0").staged > 0);
}

TEST_CASE("p2p_reducer on one card") {
  CHECK(check_reducer<yoke::p2p_reducer>("0,0,0").direct > 0);
}

TEST_CASE("auto_reducer between cards") {
  if (usable_gpus() < 2) return skip("there is no second card");
  check_reducer<yoke::auto_reducer>("all");
}

TEST_CASE("host_staged_reducer between cards") {
  if (usable_gpus() < 2) return skip("there is no second card");
  CHECK(check_reducer<yoke::host_staged_reducer>("all").direct == 0);
}

TEST_CASE("p2p_reducer between cards") {
  if (usable_gpus() < 2) return skip("there is no second card");
  const std::string peers = pair_of_peers();
  if (peers.empty()) return skip("no two cards have peer access");
  CHECK(check_reducer<yoke::p2p_reducer>(peers).direct > 0);
}

} // namespace test::hardware

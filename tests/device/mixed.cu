#include "../support/pools.hpp"
#include "../support/rig.hpp"

namespace test::mixed {

TEST_CASE("a mixed program uses the CPU when asked, or when there is no GPU") {
  for (const char* rig : {"", "t4"}) {
    if (!on_rig(rig, "CUDA_VISIBLE_DEVICES=")) continue;
    yoke::device_pool pool;
    CHECK(pool.devices().at(0).kind == yoke::device_kind::cpu);
    CHECK(yoke::reduce(pool, std::vector{1, 2, 3}) == 6);
    CHECK_HAS(printed(pool.report()), "Running on the CPU, as there is no usable GPU");
  }
  if (!on_rig("2xt4")) return;
  yoke::device_pool pool({.devices = "CPU : 2, 1"});
  yoke::replicated<int> g(pool, std::vector(1000, 1));
  yoke::all_reduce(pool, g, std::plus{});
  CHECK(yoke::reduce(pool, g.to_host(1)) == 2000);
  CHECK(vrig_count(0, "context") == 0);
  CHECK(yoke::device_pool().size() == 2);
}

} // namespace test::mixed

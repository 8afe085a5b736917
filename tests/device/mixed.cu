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

TEST_CASE("an integrated GPU and the CPU divide the memory that the system has available") {
  // CUDA says that only 1 GiB is free, as it does when the page cache holds the rest.
  if (!on_rig("t4:integrated:mem=65536G:used=65535G")) return;
  const auto budget = [](const char* list, std::size_t device) {
    const yoke::device_pool pool({.devices = list});
    CHECK(pool.devices()[0].integrated == (list[0] == '0'));
    return static_cast<double>(pool.devices()[device].available_memory);
  };
  const double whole = budget("cpu", 0);
  CHECK(budget("0", 0) == doctest::Approx(whole).epsilon(0.2));
  CHECK(budget("0,cpu", 0) == doctest::Approx(whole / 2).epsilon(0.2));
  CHECK(budget("0,cpu", 1) == doctest::Approx(whole / 2).epsilon(0.2));
}

TEST_CASE("a CPU device refuses managed memory that it would fault on") {
  for (const char* rig : {"t4:concurrent_managed=0", "t4"}) {
    if (!on_rig(rig)) continue;
    yoke::device_pool<yoke::equal_split> pool({.devices = "0,cpu:1", .memory_limit = mib});
    int* managed = nullptr;
    cudaMallocManaged(&managed, 100 * sizeof(int));
    const std::span range(managed, 100);
    std::ranges::fill(range, 2);
    if (!has(rig, "concurrent_managed")) {
      CHECK(yoke::reduce(pool, range) == 200);
      continue;
    }
    const char* const refusal = "a CPU device cannot use managed memory";
    CHECK_ERROR(invalid_argument, refusal, yoke::reduce(pool, range));
    CHECK_ERROR(invalid_argument, refusal, pool.each_device([&](yoke::shard& s) {
      if (s.kind() == yoke::device_kind::cpu) static_cast<void>(s.upload(range));
    }));
    CHECK_ERROR(invalid_argument, refusal,
                yoke::sharded_view<int>(pool, {{managed, 1}, {managed + 1, 1}}));
  }
}

} // namespace test::mixed

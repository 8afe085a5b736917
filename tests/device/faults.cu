// Devices that die, allocations that fail, random use and long use.
#include "../support/model.hpp"
#include "../support/rig.hpp"

namespace test::faults {

using equal_pool = yoke::device_pool<yoke::equal_split>;

/// Returns what `call` returns when GPU 1, which the sweeps break, is the current device.
template <class Call>
cudaError_t on_second_gpu(Call call) {
  cudaSetDevice(1);
  const cudaError_t code = call();
  cudaGetLastError();
  cudaSetDevice(0);
  return code;
}

/// Returns how many of `attempts` small allocations GPU 1 refuses.
int refused_allocations(int attempts) {
  int refused = 0;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    void* block = nullptr;
    if (on_second_gpu([&] { return cudaMalloc(&block, 1); }) == cudaSuccess)
      cudaFree(block);
    else
      ++refused;
  }
  return refused;
}

TEST_CASE("a card may die at any step") {
  for (const char* rig : {"3xt4", "3xt4 p2p=none sticky=device"}) {
    if (!on_rig(rig)) continue;
    const bool others_live = has(rig, "sticky");
    { // CUB keeps its first answers about a card, failures too, and reviving cannot clear them.
      equal_pool healthy(options(3, 256 * kib));
      whole_job(healthy);
    }
    int step = 0;
    for (bool has_died = true; has_died; ++step) {
      CAPTURE(step);
      vrig_set(("revive 1:lost_after=" + std::to_string(step)).c_str());
      std::optional<equal_pool> pool;
      try {
        whole_job(pool.emplace(options(3, 256 * kib)));
        // The sweep may end only because the job is shorter than `step`, and not because a death
        // went unreported.
        vrig_set("1:lost_after=1000000000");
        CHECK(on_second_gpu(cudaDeviceSynchronize) == cudaSuccess);
        has_died = false;
      } catch (const yoke::device_error& problem) {
        CHECK(problem.code() == cudaErrorLaunchFailure);
        if (others_live) CHECK(problem.ordinal() == 1);
        if (pool) CHECK_ERROR(device_error, "restart the process", pool->devices());
      }
      pool.reset();
      CHECK(count_all(3, "events") == 0);
      if (others_live)
        CHECK(vrig_count(0, "allocated") + vrig_count(2, "allocated") + vrig_count(-1, "pinned") ==
              0);
    }
    CHECK(step > 100);
  }
}

TEST_CASE("an allocation may fail at any step") {
  if (!on_rig("2xt4")) return;
  vrig_set("1:malloc_fails_after=0");
  REQUIRE(refused_allocations(2) == 1);
  int step = 0;
  for (;; ++step) {
    CAPTURE(step);
    vrig_set(("1:malloc_fails_after=" + std::to_string(step)).c_str());
    {
      equal_pool pool(options(2, 256 * kib));
      whole_job(pool); // One refusal is always recovered from.
    }
    CHECK(count_all(2, "allocated") == 0);
    if (refused_allocations(step + 1) > 0) break; // The job ended before it met the refusal.
    REQUIRE(step < 1000);
  }
  CHECK(step > 10);
}

TEST_CASE("memory may be taken away at any step") {
  if (!on_rig("2xt4")) return;
  for (int operation = 0; operation < model::operations; ++operation) {
    equal_pool pool(options(2, 256 * kib));
    model m(pool, 2);
    pool.trim();
    vrig_set("1:used=16G");
    const std::string message = message_of<yoke::capacity_error>([&] { m.apply(operation); });
    // A sort, the stencil's output and the compactions cannot do without new memory.
    const bool must_throw = operation == 3 || operation == 7 || operation == 8;
    CAPTURE(operation);
    if (must_throw || !has(message, "nothing was thrown")) CHECK_HAS(message, "took memory");
    vrig_set("1:used=0");
    for (const int next : {13, 12, operation, 13})
      m.apply(next);
  }
  CHECK(count_all(2, "allocated") == 0);
}

TEST_CASE("random operations on random rigs match the host") {
  const std::array cards{"t4 ",  "rtx3080 ", "rtx4090 ", "rtx3060:island=1 ", "titanrtx:mem=2M ",
                         "h100 "};
  const std::array settings{"p2p=all", "p2p=none", "p2p=corrupt", "pinned=64K"};
  dice random(77);
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    std::string rig;
    for (std::size_t n = 1 + random.below(6); n > 0; --n)
      rig += cards[random.below(cards.size())];
    if (!on_rig(rig + settings[seed % settings.size()])) continue;
    yoke::device_pool pool({.memory_limit = mib});
    model m(pool, seed);
    dice steps(seed);
    for (int step = 0; step < 120; ++step)
      m.apply(static_cast<int>(steps.below(model::operations)));
  }
}

TEST_CASE("a pipeline stays exact, and stops allocating") {
  if (!on_rig("rtx4090 rtx3080 t4")) return;
  yoke::device_pool pool(options(3));
  yoke::sharded_vector<int> x(pool, yoke::partition({500, 300, 200}));
  double allocations = 0;
  for (int round = 0; round < 200; ++round) {
    if (round == 5)
      allocations = count_all(3, "allocations") + vrig_count(-1, "pinned_allocations");
    x.assign(std::vector(1000, round));
    yoke::transform(pool, x, x, twice{});
    yoke::redistribute(
        pool, x, yoke::partition(round % 2 == 0 ? counts{100, 100, 800} : counts{500, 300, 200}));
    CHECK(yoke::reduce(pool, x) == 2000 * round);
  }
  CHECK(count_all(3, "allocations") + vrig_count(-1, "pinned_allocations") == allocations);
}

void count_items(yoke::shard& s, cuda::std::span<int> total) {
  const auto items = s.upload(std::array{static_cast<int>(s.size())});
  s.for_each(1, [=] __host__ __device__(std::size_t) { total[0] = items[0]; });
}

TEST_CASE("ten thousand steps hold memory, events and streams flat") {
  if (!on_rig("rtx4090 rtx3080 p2p=none")) return;
  yoke::device_pool pool(options(2));
  yoke::replicated<int> g(pool, 1);
  const auto levels = [] { return std::vector{count_all(2, "streams"), vrig_count(-1, "pinned")}; };
  const std::vector<double> start = levels();
  for (std::size_t step = 0; step < 10'000; ++step) {
    const yoke::partition used =
        pool.run({1 + step % 50}, [&](yoke::shard& s) { count_items(s, g.on(s)); });
    yoke::all_reduce(pool, g, std::plus{}, used);
  }
  CHECK(g.to_host(1)[0] == 50);
  CHECK(levels() == start);
  CHECK(count_all(2, "allocated_peak") < 2 * (mib + 4 * kib));
  CHECK(count_all(2, "events") < 400); // What 64 timed calls and 16 transfers in flight can hold.
}

} // namespace test::faults

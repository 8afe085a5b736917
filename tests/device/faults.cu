// Devices that die, allocations that fail, random use and long use.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

#include <functional>

namespace test::faults {

struct next_minus_previous {
  __host__ __device__ int operator()(yoke::neighbours<int> x) const { return x[1] - x[-1]; }
};

/// A vector and a buffer on the devices, beside what they should hold. Each operation that gives a
/// result checks it, so a call that returns at all must be right.
class model {
public:
  static constexpr int operations = 14;

  model(yoke::pool_base& pool, std::uint64_t seed)
      : pool_(pool), random_(seed), v_(random_.values(600)), w_(random_.values(v_.size())),
        x_(pool, v_), g_(pool, w_) {}

  void apply(int operation) {
    CAPTURE(operation);
    const auto n = static_cast<int>(pool_.size());
    const auto times_devices = [n](int v) { return v * n; };
    switch (operation) {
    case 0:
      yoke::transform(pool_, x_, x_, twice{});
      std::ranges::transform(v_, v_.begin(), twice{});
      break;
    case 1: yoke::redistribute(pool_, x_, random_partition()); break;
    case 2:
      yoke::inclusive_scan(pool_, x_, x_);
      std::inclusive_scan(v_.begin(), v_.end(), v_.begin());
      break;
    case 3:
      yoke::sort(pool_, x_);
      std::ranges::sort(v_);
      break;
    case 4:
      yoke::all_reduce(pool_, g_, std::plus{});
      std::ranges::transform(w_, w_.begin(), times_devices);
      break;
    case 5:
      yoke::broadcast(pool_, g_, random_.below(pool_.size()));
      yoke::reduce_scatter(pool_, g_, x_, std::plus{});
      std::ranges::transform(w_, v_.begin(), times_devices);
      break;
    case 6:
      yoke::all_gather(pool_, x_, g_);
      w_ = v_;
      break;
    case 7: check_stencil(); break;
    case 8: check_compactions(); break;
    case 9: check_reductions(); break;
    case 10:
      CHECK(std::ranges::equal(yoke::reduce_to_host(pool_, g_, std::plus{}), w_, {}, {},
                               times_devices));
      break;
    case 11: yoke::rebalance(pool_, x_); break;
    case 12: CHECK(g_.to_host(random_.below(pool_.size())) == w_); break;
    default: CHECK(x_.to_host() == v_);
    }
    keep_small();
  }

private:
  yoke::pool_base& pool_;
  dice random_;
  std::vector<int> v_, w_;
  yoke::sharded_vector<int> x_;
  yoke::replicated<int> g_;

  yoke::partition random_partition() {
    counts cut(pool_.size());
    for (int part = 0; part < 6; ++part)
      cut[random_.below(cut.size())] += v_.size() / 6;
    return yoke::partition(cut);
  }

  /// So that nothing overflows.
  void keep_small() {
    const auto is_large = [](int v) { return std::abs(v) > 100'000; };
    if (std::ranges::any_of(v_, is_large)) {
      CHECK(x_.to_host() == v_);
      x_.assign(v_ = random_.values(v_.size()));
    }
    if (std::ranges::any_of(w_, is_large)) g_.assign(w_ = random_.values(v_.size()));
  }

  void check_stencil() {
    yoke::sharded_vector<int> y(pool_, x_.partition());
    yoke::stencil(pool_, x_, y, 1, yoke::edges::periodic, next_minus_previous{});
    std::vector<int> expected;
    for (std::size_t i = 0; i < v_.size(); ++i)
      expected.push_back(v_[(i + 1) % v_.size()] - v_[(i + v_.size() - 1) % v_.size()]);
    CHECK(y.to_host() == expected);
  }

  void check_compactions() {
    std::vector<int> odd, distinct;
    std::ranges::copy_if(v_, std::back_inserter(odd), is_odd{});
    std::ranges::unique_copy(v_, std::back_inserter(distinct));
    CHECK(yoke::copy_if(pool_, x_, is_odd{}).to_host() == odd);
    CHECK(yoke::unique(pool_, x_).to_host() == distinct);
    CHECK(sum_of(yoke::reduce_by_key(pool_, x_, x_).second.to_host()) == sum_of(v_));
  }

  void check_reductions() {
    CHECK(yoke::reduce(pool_, x_) == sum_of(v_));
    CHECK(yoke::reduce(pool_, w_) == sum_of(w_));
    CHECK(v_[yoke::max_element(pool_, x_)] == std::ranges::max(v_));
    CHECK(sum_of(yoke::histogram_even(pool_, x_, 4, -1'000'000, 1'000'000)) == v_.size());
    CHECK(yoke::reproducible_sum(pool_, std::vector<double>(v_.begin(), v_.end())) == sum_of(v_));
  }
};

using equal_pool = yoke::device_pool<yoke::equal_split>;

void whole_job(yoke::pool_base& pool) {
  model m(pool, 1);
  for (const int operation : {0, 9, 2, 13, 3, 4, 7, 8, 5, 1, 6, 10, 11, 12, 13})
    m.apply(operation);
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
  double allocations = 1;
  for (int step = 0; step <= allocations; ++step) {
    CAPTURE(step);
    const double before = vrig_count(1, "allocations");
    vrig_set(("1:malloc_fails_after=" + std::to_string(step)).c_str());
    {
      equal_pool pool(options(2, 256 * kib));
      whole_job(pool); // One refusal is always recovered from.
    }
    allocations = std::max(allocations, vrig_count(1, "allocations") - before);
    CHECK(count_all(2, "allocated") == 0);
  }
  CHECK(allocations > 10);
}

TEST_CASE("memory may be taken away at any step") {
  if (!on_rig("2xt4")) return;
  for (int operation = 0; operation < model::operations; ++operation) {
    equal_pool pool(options(2, 256 * kib));
    model m(pool, 2);
    pool.trim();
    vrig_set("1:used=16G");
    const std::string message = message_of<yoke::capacity_error>([&] { m.apply(operation); });
    CHECK((has(message, "took memory") || has(message, "nothing was thrown")));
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

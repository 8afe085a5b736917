#include "../support/pools.hpp"

#include <thrust/reduce.h>

#include <atomic>
#include <latch>
#include <mutex>
#include <thread>

namespace test::pools {

TEST_CASE("bodies run at once, each on its own piece") {
  yoke::device_pool<yoke::equal_split> pool(options(4));
  std::vector<counts> seen(4);
  std::latch together(3);
  const yoke::partition used = pool.run({.items = 5, .grain = 2}, [&](yoke::shard& s) {
    together.arrive_and_wait();
    seen[s.device()] = {s.begin(), s.end(), s.size(), s.pass()};
  });
  CHECK(used.counts() == counts{2, 2, 1, 0});
  CHECK(seen == std::vector<counts>{{0, 2, 2, 0}, {2, 4, 2, 0}, {4, 5, 1, 0}, {}});
}

/// Sums a shard's part of `values` by upload, for_each and Thrust.
int doubled_sum(yoke::shard& s, const std::vector<int>& values) {
  const auto in = s.upload(std::span(values).subspan(s.begin(), s.size()));
  const auto out = s.scratch<int>(s.size());
  s.for_each(s.size(), [=] __host__ __device__(std::size_t i) { out[i] = 2 * in[i]; });
  return s.visit(
      [&](auto policy) { return thrust::reduce(policy, out.data(), out.data() + out.size()); });
}

TEST_CASE("the largest batch really fits, and a larger one takes passes") {
  yoke::device_pool pool(options(2, 256 * kib));
  yoke::workload work{.bytes_per_item = 2 * sizeof(int)};
  work.items = yoke::max_items(pool.devices(), work);
  const std::vector<int> values = dice(1).values(5 * work.items);
  std::atomic<int> sum = 0, later_passes = 0;
  const auto body = [&](yoke::shard& s) {
    sum += doubled_sum(s, values);
    later_passes += s.pass() > 0;
  };
  pool.run(work, body);
  CHECK(sum.exchange(0) ==
        2 * std::reduce(values.begin(), values.begin() + std::ssize(values) / 5));
  CHECK(later_passes == 0);

  work.items = values.size();
  CHECK_ERROR(capacity_error, "multi_pass", pool.run(work, body));
  work.multi_pass = true;
  pool.run(work, body);
  CHECK(sum == 2 * sum_of(values));
  CHECK(later_passes >= 8);
  CHECK_HAS(printed(pool.report()), "items fit at a time");
}

TEST_CASE("a job of less than one grain runs where a grain would not fit") {
  yoke::device_pool pool(options(2, mib));
  for (const bool dynamic : {false, true}) {
    const yoke::indices items(
        {.items = 10, .grain = 64, .bytes_per_item = 64 * kib, .dynamic = dynamic});
    CHECK(yoke::reduce(pool, items) == 45);
  }
}

TEST_CASE("dynamic pieces cover the job once, on the devices that the policy allows") {
  yoke::device_pool<yoke::fixed_weights> pool(options(3), {{1, 0, 2}});
  std::vector<std::atomic<int>> visits(10'007);
  counts taken(3);
  std::atomic<bool> is_on_grain = true;
  const yoke::partition used =
      pool.run({.items = visits.size(), .grain = 8, .dynamic = true}, [&](yoke::shard& s) {
        if (s.begin() % 8 != 0) is_on_grain = false;
        taken[s.device()] += s.size();
        for (std::size_t i = s.begin(); i < s.end(); ++i)
          ++visits[i];
      });
  CHECK(std::count(visits.begin(), visits.end(), 1) == 10'007);
  CHECK(is_on_grain);
  CHECK(used.counts() == taken);
  CHECK(taken[1] == 0);
}

TEST_CASE("the lowest device's exception is rethrown, and the pool goes on") {
  yoke::device_pool<yoke::equal_split> pool(options(3));
  const auto available = pool.devices()[1].available_memory;
  CHECK_THROWS_WITH(pool.run({3},
                             [](yoke::shard& s) {
                               static_cast<void>(s.scratch<int>(1000));
                               if (s.device() > 0)
                                 throw std::runtime_error(std::to_string(s.device()));
                             }),
                    "1");
  CHECK_ERROR(invalid_argument, "inside a body", pool.run({3}, [&](yoke::shard&) { pool.wait(); }));
  CHECK_ERROR(capacity_error, "budget", pool.each_device([](yoke::shard& s) {
    static_cast<void>(s.scratch<double>(SIZE_MAX / 4));
  }));
  CHECK(pool.devices()[1].available_memory == available);
  CHECK(yoke::reduce(pool, std::vector{1, 2, 3}) == 6);
}

TEST_CASE("threads take turns on one pool, and two pools share devices") {
  yoke::device_pool first(options(2)), second(options(2));
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    for (int t = 0; t < 4; ++t)
      threads.emplace_back([&, t] {
        yoke::pool_base& pool = t == 0 ? second : first;
        for (int round = 0; round < 10; ++round) {
          yoke::sharded_vector<int> x(pool, std::vector(500, t + round));
          yoke::redistribute(pool, x, yoke::partition({100, 400}));
          right += yoke::reduce(pool, x) == 500 * (t + round);
        }
      });
  }
  CHECK(right == 40);
}

struct recorder : yoke::equal_split {
  std::vector<yoke::timing> seen;
  std::thread::id thread;
  void observe(std::span<const yoke::device_info>, const yoke::workload&,
               std::span<const yoke::timing> timings) {
    seen.assign(timings.begin(), timings.end());
    thread = std::this_thread::get_id();
  }
};

TEST_CASE("a policy observes host-bound bodies, on the caller's thread") {
  yoke::device_pool<recorder> pool(options(2));
  for (const bool is_warm : {false, true}) {
    pool.run({5}, [](yoke::shard&) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
    pool.wait();
    const recorder& policy = pool.policy();
    REQUIRE(policy.seen.size() == 2);
    CHECK(policy.seen[1].items == 2);
    CHECK(policy.seen[1].seconds > 0.01);
    CHECK(policy.seen[1].warm == is_warm);
    CHECK(policy.thread == std::this_thread::get_id());
  }
}

TEST_CASE("the report and the trace stay bounded, and names stay text") {
  yoke::device_pool<yoke::fixed_weights> pool(options(2), {{3, 1}});
  const auto nothing = [](yoke::shard&) {};
  CHECK_ERROR(invalid_argument, "start_trace", [&] {
    std::ostringstream out;
    pool.write_trace(out);
  }());
  pool.start_trace();
  pool.run({.items = 400, .name = "a \"step\"\n"}, nothing);
  pool.each_device(nothing);
  std::ostringstream trace;
  pool.write_trace(trace);
  CHECK_HAS(trace.str(), R"({"ph": "X", "name": "a \"step\"\u000a", "pid": 1, "tid": 2)");
  CHECK_HAS(trace.str(), "each_device");
  CHECK_HAS(to_json(pool.report()), R"("name": "a \"step\"\u000a", "calls": 1, "items": 400)");
  CHECK_HAS(printed(pool.report()), "300  ███████████████ ");
  for (int i = 0; i < 400; ++i)
    pool.run({.items = 4, .name = std::to_string(i)}, nothing);
  CHECK(pool.report().work.size() == 16);
}

TEST_CASE("bad options are named") {
  CHECK_ERROR(invalid_argument, "memory_fraction is 1.5",
              yoke::device_pool({.memory_fraction = 1.5}));
  CHECK_ERROR(invalid_argument, "\"fast\" in pool_options::devices",
              yoke::device_pool({.devices = "fast"}));
  const scoped_variable variable("YOKE_DEVICES", "2-1");
  CHECK_ERROR(invalid_argument, "\"2-1\" in YOKE_DEVICES", yoke::device_pool());
}

TEST_CASE("a pool can be moved") {
  yoke::device_pool first(options(2));
  const yoke::sharded_vector<int> x(first, std::vector{1, 2, 3});
  yoke::device_pool second = std::move(first);
  CHECK(yoke::reduce(second, x) == 6);
  CHECK_ERROR(invalid_argument, "moved from", first.wait()); // NOLINT(bugprone-use-after-move)
}

TEST_CASE("a static pool may have work pending at exit") {
  static yoke::device_pool pool(options(2));
  static yoke::sharded_vector<int> x(pool, std::vector(50'000, 1));
  CHECK(yoke::reduce(pool, x) == 50'000);
  yoke::transform(pool, x, x, twice{});
}

/// Notes the names that it is asked about.
struct name_recorder {
  std::vector<std::string>* names;
  [[nodiscard]] auto weights(std::span<const yoke::device_info> devices,
                             const yoke::workload& work) const {
    names->push_back(work.name);
    return std::vector(devices.size(), 1.0);
  }
};

struct does_nothing {
  void operator()(yoke::shard& /*s*/) const {}
};

TEST_CASE("a name stays whole, and unnamed work is known by its label and type") {
  std::vector<std::string> names;
  yoke::device_pool<name_recorder> pool(options(2), {&names});
  pool.run({.items = 2, .name = "job #1703577600123"}, does_nothing{});
  CHECK(pool.report().work.at(0).name == "job #1703577600123");
  pool.run(yoke::workload{.items = 2}, does_nothing{});
  const auto key = yoke::work_key::of<does_nothing>("run");
  CHECK(names ==
        std::vector<std::string>{"job #1703577600123", "run #" + std::to_string(key.types)});
  CHECK(std::ranges::count(pool.report().work, "run", &yoke::work_report::name) == 1);
  CHECK(key != yoke::work_key::of<int>("run"));
  CHECK(yoke::work_key::of<int>("run").types == yoke::detail::stable_hash(typeid(int*).name()));
}

TEST_CASE("a policy that is chosen at run time plans and learns as it would itself") {
  yoke::device_pool<yoke::any_policy, yoke::any_reducer> pool(options(2));
  const yoke::workload work{.items = 400, .name = "step"};
  CHECK_FALSE(pool.policy().knows(pool.devices(), work));
  pool.run(work, does_nothing{});
  pool.wait();
  CHECK(pool.policy().target<yoke::throughput_weighted>()->knows(pool.devices(), work));
  CHECK(pool.policy().target<yoke::equal_split>() == nullptr);

  pool.policy() = yoke::fixed_weights{{3, 1}};
  CHECK(pool.run(work, does_nothing{}).counts() == counts{300, 100});
  CHECK(yoke::plan(pool.policy(), pool.devices(), work).counts() == counts{300, 100});
  const yoke::any_policy taken = std::move(pool.policy());
  CHECK_ERROR(invalid_argument, "moved from", pool.plan(work));
}

struct counting_reducer : yoke::host_staged_reducer {
  int* calls;
  [[nodiscard]] bool take_over(const yoke::collective& /*call*/) const { return ++*calls == 1; }
  void abort() const { ++*calls; }
};

TEST_CASE("a reducer that is chosen at run time keeps its routes and collectives") {
  int calls = 0;
  yoke::any_reducer plain, counting = counting_reducer{{}, &calls};
  CHECK(plain.route_between({}, {}) == yoke::route::automatic);
  CHECK_FALSE((plain.is_collective() || plain.take_over({})));
  CHECK((counting.is_collective() && counting.take_over({})));
  counting.abort();
  CHECK(calls == 2);
  yoke::device_pool pool(options(2), yoke::any_policy(), std::move(counting));
  CHECK(pool.links().at(0).way == yoke::route::staged);
  CHECK(calls == (yoke::detail::has_cpu ? 2 : 3)); // A pool of GPUs offers it a test.
}

} // namespace test::pools

// What a pool makes of weights, measured memory and steady shares.
#include "../support/pools.hpp"

#include <atomic>
#include <bit>

namespace test::workloads {

TEST_CASE("measure and max_items find the largest batch to within 5%") {
  yoke::device_pool pool(options(3));
  const std::size_t room = pool.devices()[0].available_memory;
  for (const auto& [each, fixed] :
       {std::pair<double, std::size_t>{1000, 0}, {4.5, 300 * kib}, {70'000, 20'000}}) {
    std::atomic<std::size_t> calls = 0;
    const auto body = [&, per_item = each, once = fixed](yoke::shard& s) {
      ++calls;
      static_cast<void>(s.scratch<char>(once));
      static_cast<void>(
          s.scratch<char>(static_cast<std::size_t>(per_item * static_cast<double>(s.size()))));
    };
    yoke::workload work = pool.measure({.items = 1 << 30, .name = "batch"}, body);
    CHECK(calls <= 24);
    work.items = yoke::max_items(pool.devices(), work);
    CHECK(static_cast<double>(work.items) >= 0.95 * 3 * static_cast<double>(room - fixed) / each);
    CHECK(pool.run(work, body).total() == work.items);
  }
  const yoke::pool_report report = pool.report();
  CHECK(report.peak_scratch.at(2) > room / 100 * 95);
  CHECK_HAS(printed(report), "peak scratch");
  CHECK_ERROR(invalid_argument, "two grains", pool.measure({1}, [](yoke::shard&) {}));
}

TEST_CASE("measure finds a batch that runs, however the scratch grows") {
  yoke::device_pool pool({.devices = device_list(2), .memory_limits = {3 * mib, 8 * mib}});
  using growth = std::size_t (*)(std::size_t);
  const growth padded = [](std::size_t n) { return 1500 * kib + (n + 7) / 8 * 80 * kib; },
               square = [](std::size_t n) { return 4 * n * n; },
               doubling = [](std::size_t n) { return 1000 * std::bit_ceil(n); };
  const auto body_of = [](growth bytes) {
    return [=](yoke::shard& s) { static_cast<void>(s.scratch<char>(bytes(s.size()))); };
  };
  for (const growth bytes : {padded, square, doubling}) {
    yoke::workload work = pool.measure({.items = 1 << 20}, body_of(bytes));
    work.items = yoke::max_items(pool.devices(), work);
    CHECK(bytes(work.items * 2) > 8 * mib);
    CHECK(pool.run(work, body_of(bytes)).total() == work.items);
  }
  CHECK_ERROR(invalid_argument, "grows faster", pool.measure({100}, body_of(square)));
  CHECK_ERROR(invalid_argument, "not yet begun to grow", pool.measure({8}, body_of(padded)));
  CHECK_ERROR(capacity_error, "needs", pool.measure({8}, body_of([](std::size_t) { return gib; })));
}

TEST_CASE("pieces of unequal items each fit") {
  yoke::device_pool pool(options(2));
  dice random(6);
  std::vector<std::size_t> sizes{0};
  while (sizes.size() <= 60)
    sizes.push_back(sizes.back() + random.below(2 * mib));
  yoke::workload work{.items = 60};
  work.bytes_prefix = sizes;
  std::atomic<std::size_t> bytes = 0;
  const auto body = [&](yoke::shard& s) {
    bytes += s.scratch<char>(sizes[s.end()] - sizes[s.begin()]).size();
  };
  CHECK_ERROR(capacity_error, "multi_pass", pool.run(work, body));
  work.multi_pass = true;
  pool.run(work, body);
  CHECK(bytes == sizes.back());
}

TEST_CASE("a pool keeps a split that is to stay, and says how long it expects to take") {
  yoke::device_pool pool(options(2));
  const yoke::workload work{.items = 1000, .name = "steady", .min_share = 400, .min_gain = 0.99999};
  CHECK_FALSE(pool.expected_seconds(work));
  const yoke::partition first = pool.run(work, [](yoke::shard&) {});
  CHECK(std::ranges::min(first.counts()) >= 400);
  for (int call = 0; call < 10; ++call) {
    pool.wait();
    CHECK(pool.plan(work) == first);
    CHECK(pool.run(work, [](yoke::shard&) {}) == first);
  }
  CHECK(pool.expected_seconds(work).value_or(0) > 0);
}

} // namespace test::workloads

// Which work a rebalance serves, and where new vectors go.
#include "../support/pools.hpp"

#include <malloc.h>

namespace test::rebalancing {

/// Device 0 is three times as fast as device 1 at all work but "other".
struct three_to_one {
  [[nodiscard]] static std::vector<yoke::cost> costs(std::span<const yoke::device_info> /*devices*/,
                                                     const yoke::workload& work) {
    return {{0, 1e-3}, {0, work.name == "other" ? 1e3 : 3e-3}};
  }
};

TEST_CASE("work on a vector of another length does not count") {
  yoke::device_pool<three_to_one> pool(options(2));
  yoke::sharded_vector<int> x(pool, yoke::partition({500, 500})),
      other(pool, yoke::partition({501, 501}));
  pool.run(other.partition(), "other", [](yoke::shard&) {});
  CHECK(yoke::reduce(pool, x) == 0);
  CHECK(yoke::rebalance(pool, x));
  CHECK(x.partition().counts() == counts{750, 250});
}

TEST_CASE("a vector with no history takes the policy's split, whatever ran beside it") {
  yoke::device_pool<three_to_one> pool(options(2));
  yoke::sharded_vector<int> x(pool, yoke::partition({500, 500})), y(pool, 1000),
      close(pool, yoke::partition({752, 248}));
  pool.run(y.partition(), "other", [&](yoke::shard& s) { static_cast<void>(y.on(s)); });
  CHECK(yoke::rebalance(pool, x));
  CHECK(x.partition().counts() == counts{750, 250});
  CHECK_FALSE(yoke::rebalance(pool, x));
  CHECK_FALSE(yoke::rebalance(pool, close));
}

TEST_CASE("a vector that replaces another is rebalanced for that one's work") {
  yoke::device_pool<three_to_one> pool(options(2));
  yoke::sharded_vector<int> x(pool, 1000);
  pool.run(x.partition(), "other", [&](yoke::shard& s) { static_cast<void>(x.on(s)); });
  x = yoke::sharded_vector<int>(pool, 1000);
  CHECK(yoke::rebalance(pool, x));
  CHECK(x.partition().counts() == counts{1000, 0});
}

TEST_CASE("a history ends with the last vector of its partition") {
  yoke::device_pool<three_to_one> pool(options(2));
  const yoke::partition rows({6, 6});
  for (const bool runs : {true, false}) {
    yoke::sharded_vector<int> matrix(pool, rows * 7);
    if (runs) pool.run(rows, "other", [](yoke::shard&) {});
    CHECK(yoke::rebalance(pool, matrix));
    CHECK(matrix.partition().counts() == (runs ? counts{84, 0} : counts{63, 21}));
  }
}

TEST_CASE("a filter's result that lies on one device is spread") {
  yoke::device_pool pool(options(3));
  std::vector<int> values(9000);
  std::fill_n(values.begin(), 3000, 1);
  const yoke::sharded_vector x(pool, values, yoke::partition({3000, 3000, 3000}));
  auto kept = yoke::copy_if(pool, x, is_odd{});
  CHECK(kept.partition().counts() == counts{3000, 0, 0});
  CHECK(yoke::rebalance(pool, kept));
  CHECK(kept.partition() == pool.plan({3000}));
  CHECK(kept.to_host() == std::vector(3000, 1));
}

TEST_CASE("empty rows cost something, unless the user's own costs say otherwise") {
  yoke::device_pool<three_to_one> pool(options(2));
  std::vector<int> offsets(3971);
  while (offsets.size() <= 4000)
    offsets.push_back(offsets.back() + 1);
  const std::vector<int> values(30);
  const auto is_spread = [](const auto& rows) { return rows.partition().counts()[1] / 10 == 97; };
  CHECK(is_spread(yoke::ragged_vector(pool, values, offsets)));
  for (const bool has_history : {false, true}) {
    yoke::ragged_vector a(pool, values, offsets, yoke::partition({3993, 7}));
    if (has_history) pool.run(a.partition(), [&](yoke::shard& s) { static_cast<void>(a.on(s)); });
    CHECK(yoke::rebalance(pool, a));
    CHECK(is_spread(a));
    CHECK(a.offsets().between(0, 4000) == 30);
    CHECK(pool.plan({.items = 4000, .cost_prefix = a.offsets()}).counts() == counts{3993, 7});
  }
}

TEST_CASE("the history keeps no dead vector's offsets, and only a few given costs") {
  const auto heap_bytes = [] {
    const auto heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  yoke::device_pool<three_to_one> pool(options(2));
  const std::size_t rows = 20'000, each = rows * sizeof(double);
  yoke::sharded_vector<int> x(pool, yoke::partition({rows / 2, rows / 2}));
  const auto step = [&](int number) {
    const yoke::ragged_vector a(pool, std::vector<int>(), std::vector<int>(rows + 1));
    pool.run(a.partition(), std::to_string(number),
             [&](yoke::shard& s) { static_cast<void>(a.on(s)); });
    pool.wait();
  };
  step(0);
  const std::size_t before = heap_bytes();
  for (int number = 1; number <= 20; ++number)
    step(number);
  CHECK(heap_bytes() < before + 4 * each);

  for (int number = 0; number < 20; ++number) {
    std::vector<int> totals(rows + 1, 4000); // Only the first 4000 rows cost anything.
    std::iota(totals.begin(), totals.begin() + 4000, 0);
    yoke::detail::runtime_of(pool).layouts.add_call({"given " + std::to_string(number)},
                                                    x.partition(), totals);
  }
  CHECK(heap_bytes() < before + 8 * each);
  CHECK(yoke::rebalance(pool, x));
  CHECK(x.partition().counts()[0] == 3000);
}

TEST_CASE("rows are rebalanced by their lengths, with the vectors beside them") {
  yoke::device_pool<three_to_one> pool(options(2));
  dice random(4);
  const std::vector<int> values = random.values(1200);
  yoke::ragged_vector a(pool, values, std::vector{0, 800, 900, 1000, 1100, 1200},
                        yoke::partition({4, 1}));
  yoke::sharded_matrix<int> m(pool, 5, 3);
  yoke::sharded_vector<int> sums(pool, 5);
  yoke::reduce_rows(pool, a, sums);
  const std::vector<int> before = sums.to_host();
  CHECK(yoke::rebalance(pool, a, m, sums));
  CHECK(a.partition().counts() == counts{2, 3});
  CHECK(m.partition() == a.partition());
  yoke::reduce_rows(pool, a, sums);
  CHECK(sums.to_host() == before);
  CHECK(a.to_host() == values);
}

TEST_CASE("a vector that does not fit beside its twin takes the policy's split") {
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const std::size_t n = mib;
  const yoke::sharded_vector<char> flags(pool, yoke::partition({n, 0}));
  CHECK(yoke::sharded_vector<double>(pool, n, yoke::no_init).partition().counts() ==
        counts{n / 2, n / 2});
}

} // namespace test::rebalancing

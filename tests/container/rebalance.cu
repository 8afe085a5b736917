// Which work a rebalance serves, and where new vectors go.
#include "../support/pools.hpp"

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

TEST_CASE("only the vector that work has used moves") {
  yoke::device_pool<three_to_one> pool(options(2));
  yoke::sharded_vector<int> x(pool, yoke::partition({500, 500})), y(pool, 1000);
  CHECK(yoke::reduce(pool, y) == 0);
  CHECK_FALSE(yoke::rebalance(pool, x));
  CHECK(yoke::rebalance(pool, y));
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

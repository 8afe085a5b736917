// Vectors whose length changes, and containers that are made of others.
#include "../support/pools.hpp"

namespace test::resizing {

using yoke::partition, yoke::sharded_vector;
using ints = std::vector<int>;

TEST_CASE("a vector is empty by default, and can start from a value") {
  yoke::device_pool pool(options(2));
  sharded_vector<int> x;
  CHECK(x.size() == 0);
  CHECK(x.clone().to_host().empty());
  CHECK(yoke::reduce(pool, x) == 0);
  CHECK_ERROR(invalid_argument, "no pool yet", x.resize(3));
  x = sharded_vector<int>(pool, 5, 258);
  CHECK(x.to_host() == ints(5, 258));
  CHECK(sharded_vector<int>(pool, partition({0, 2}), -7).to_host() == ints{-7, -7});
}

TEST_CASE("a clone shares nothing") {
  yoke::device_pool pool(options(2));
  const ints values{1, 2, 3, 4, 5, 6};
  yoke::sharded_matrix m(pool, values, 2, partition({1, 2}));
  yoke::ragged_vector a(pool, values, ints{0, 1, 1, 6}, partition({1, 2}));
  const auto m_clone = m.clone();
  const auto a_clone = a.clone();
  yoke::fill(pool, m, 0);
  yoke::fill(pool, a, 0);
  CHECK(m_clone.to_host() == values);
  CHECK(m_clone.partition() == m.partition());
  ints sums(3);
  yoke::reduce_rows(pool, a_clone, sums);
  CHECK(sums == ints{1, 0, 20});
}

TEST_CASE("resize keeps the elements that still have a position") {
  on_hard_partitions([](yoke::pool_base& pool, const partition& cut, dice& random) {
    ints values = random.values(cut.total());
    sharded_vector x(pool, values, cut);
    for (int step = 1; step <= 6; ++step) {
      const partition where = hard_partitions(pool.size(), random).at(random.below(5));
      const std::size_t near = values.size() - values.size() / 50 + random.below(9);
      if (step % 3 == 0) {
        x.resize(where, step);
        CHECK(x.partition() == where);
        values.resize(where.total(), step);
      } else {
        x.resize(step % 2 == 0 ? where.total() : near);
        values.resize(x.size());
      }
      CHECK(x.to_host() == values);
    }
  });
}

TEST_CASE("vectors that are resized alike line up, and a refusal changes nothing") {
  yoke::device_pool pool(options(2, mib));
  sharded_vector<int> x(pool, partition({100, 900}), 1), y(pool, x.partition());
  for (const std::size_t n : counts{1010, 990, 5000}) {
    x.resize(n, 1);
    y.resize(n, yoke::no_init);
    CHECK(x.partition() == y.partition());
    CHECK((x.partition().counts()[0] == 100) == (n < 5000));
  }
  CHECK_ERROR(capacity_error, "1000000 elements", x.resize(1'000'000));
  CHECK(x.to_host() == ints(5000, 1));
}

TEST_CASE("a resized vector keeps its history, and a list of containers is rebalanced") {
  yoke::device_pool pool(options(2));
  std::vector<sharded_vector<int>> all;
  for (int i = 0; i < 3; ++i)
    all.emplace_back(pool, partition({1000, 0}), i);
  pool.run(all[0].partition(), "step", [&](yoke::shard& s) { static_cast<void>(all[0].on(s)); });
  all[0].resize(1001);
  const auto& history = yoke::detail::access::inside(all[0]).shared_layout().history;
  REQUIRE(history.size() == 1);
  CHECK(history[0].items == 1001);

  yoke::device_pool<yoke::equal_split> equal(options(2));
  for (sharded_vector<int>& x : all)
    x = sharded_vector<int>(equal, partition({4, 0}), 9);
  CHECK(yoke::rebalance(equal, all));
  CHECK(all[2].partition() == partition({2, 2}));
  yoke::sharded_matrix<char> m(equal, partition({0, 4}), 3);
  yoke::redistribute(equal, all[1], m.partition());
  CHECK(yoke::rebalance(equal, std::vector<yoke::container_ref>{all[1], m}));
  CHECK(m.partition() == partition({2, 2}));
  CHECK(all[1].to_host() == ints(4, 9));
}

TEST_CASE("a ragged vector is made of data on the devices") {
  yoke::device_pool pool(options(3));
  const sharded_vector values(pool, ints{1, 2, 3, 4, 5, 6}, partition({1, 0, 5}));
  const sharded_vector offsets(pool, ints{0, 4, 4, 6});
  const std::size_t uploaded = pool.report().bytes.from_host;
  const yoke::ragged_vector a(pool, values, offsets, partition({1, 1, 1}));
  CHECK(pool.report().bytes.from_host - uploaded <= 6 * sizeof(int)); // Only the offsets.
  ints sums(3);
  yoke::reduce_rows(pool, a, sums);
  CHECK(sums == ints{10, 0, 11});
  CHECK(yoke::ragged_vector(pool, values, ints{0, 6}).to_host() == values.to_host());
  CHECK_ERROR(invalid_argument, "end with 5", yoke::ragged_vector(pool, values, ints{0, 5}));
}

} // namespace test::resizing

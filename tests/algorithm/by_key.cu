#include "strict.hpp"

namespace test::by_key {

using yoke::sharded_vector;
using yoke::views::zip;

std::vector<int> keys_in_runs(std::size_t n, dice& random) {
  const std::size_t longest = random.below(2) == 0 ? 4 : 5000;
  std::vector<int> keys;
  for (int run = 0; keys.size() < n; ++run)
    keys.resize(std::min(n, keys.size() + 1 + random.below(longest)), run % 3);
  return keys;
}

struct scans {
  static constexpr affine init{3, 4};
  std::vector<int> keys;
  std::vector<affine> values, inclusive, exclusive;

  scans(std::size_t n, dice& random) : keys(keys_in_runs(n, random)), values(affines(n, random)) {
    for (std::size_t i = 0; i < n; ++i) {
      const bool starts = i == 0 || keys[i] != keys[i - 1];
      inclusive.push_back(starts ? values[i] : strict_compose{}(inclusive.back(), values[i]));
      exclusive.push_back(starts ? init : strict_compose{}(exclusive.back(), values[i - 1]));
    }
  }
};

TEST_CASE("scans by key start afresh at each run, wherever the borders fall") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& split, dice& random) {
    const scans expected(split.total(), random);
    const sharded_vector keys(pool, expected.keys, split);
    sharded_vector values(pool, expected.values, split);
    sharded_vector<affine> out(pool, split);
    yoke::inclusive_scan_by_key(pool, keys, values, out, std::equal_to{}, strict_compose{});
    CHECK(out.to_host() == expected.inclusive);
    yoke::exclusive_scan_by_key(pool, keys, values, values, scans::init, std::equal_to{},
                                strict_compose{});
    CHECK(values.to_host() == expected.exclusive);
  });
}

TEST_CASE("scans by key stream host ranges larger than memory") {
  dice random(3);
  for (const std::size_t devices : counts{1, 2, 3, 4}) {
    yoke::device_pool pool(options(devices, 64 * kib));
    const scans expected(20'001, random);
    std::vector<affine> out = expected.values;
    yoke::inclusive_scan_by_key(pool, expected.keys, out, out, std::equal_to{}, strict_compose{});
    CHECK(out == expected.inclusive);
    yoke::exclusive_scan_by_key(pool, expected.keys, expected.values, out, scans::init,
                                std::equal_to{}, strict_compose{});
    CHECK(out == expected.exclusive);
  }
}

TEST_CASE("a scan by key may overwrite its keys") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& split, dice& random) {
    const std::vector<int> v = keys_in_runs(split.total(), random);
    std::vector ranks(v.size(), 1);
    for (std::size_t i = 1; i < v.size(); ++i)
      ranks[i] += v[i] == v[i - 1] ? ranks[i - 1] : 0;
    sharded_vector keys(pool, v, split);
    yoke::inclusive_scan_by_key(pool, keys, yoke::views::repeat(1), keys);
    CHECK(keys.to_host() == ranks);
  });
}

TEST_CASE("sort_by_key takes a host range and a zip of values") {
  yoke::device_pool pool(options(3));
  std::vector keys{3, 1, 2, 1, 0};
  sharded_vector a(pool, std::vector{30, 10, 20, 11, 0}, yoke::partition({2, 2, 1}));
  std::vector b{3.0, 1.0, 2.0, 1.5, 0.0};
  yoke::sort_by_key(pool, keys, zip(a, b));
  CHECK(keys == std::vector{0, 1, 1, 2, 3});
  CHECK(a.to_host() == std::vector{0, 10, 11, 20, 30});
  CHECK(b == std::vector{0.0, 1.0, 1.5, 2.0, 3.0});
}

TEST_CASE("a sort that is cancelled at any step keeps every row whole") {
  yoke::device_pool<yoke::equal_split> pool(options(2, 512 * kib));
  const std::vector<int> v = dice(2).values(3000, 0, 1'000'000);
  std::vector<int> sorted = v;
  std::ranges::sort(sorted);
  int step = 0;
  for (bool was_cancelled = true; was_cancelled; ++step) {
    std::vector<int> keys = v;
    sharded_vector a(pool, v);
    std::vector<double> b(v.begin(), v.end());
    pool.on_progress([left = step](const yoke::progress&) mutable { return left-- > 0; });
    was_cancelled =
        has(message_of<yoke::cancelled>([&] { yoke::sort_by_key(pool, keys, zip(a, b)); }),
            "cancelled");
    CHECK(a.to_host() == keys);
    CHECK(std::ranges::equal(b, keys));
    CHECK(keys == (was_cancelled ? v : sorted));
  }
  CHECK(step > 1);
}

TEST_CASE("compactions stream, and give a vector for each member of a zip") {
  dice random(5);
  yoke::device_pool pool(options(2, mib));
  const std::vector<int> keys = keys_in_runs(60'000, random), values = random.values(60'000, 0, 1);
  std::vector<int> odd_keys, odd_values, run_keys, sums;
  std::vector<int> first_keys, first_values;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (is_odd{}(keys[i])) odd_keys.push_back(keys[i]), odd_values.push_back(values[i]);
    if (i == 0 || keys[i] != keys[i - 1]) run_keys.push_back(keys[i]), sums.push_back(0);
    sums.back() += values[i];
    if (i == 0 || keys[i] != keys[i - 1] || values[i] != values[i - 1])
      first_keys.push_back(keys[i]), first_values.push_back(values[i]);
  }
  const auto check = [](const auto& pair, const std::vector<int>& a, const std::vector<int>& b) {
    CHECK(std::get<0>(pair).to_host() == a);
    CHECK(std::get<1>(pair).to_host() == b);
  };
  check(yoke::copy_if(pool, zip(keys, values), keys, is_odd{}), odd_keys, odd_values);
  check(yoke::unique(pool, zip(keys, values)), first_keys, first_values);
  check(yoke::reduce_by_key(pool, keys, values), run_keys, sums);
}

} // namespace test::by_key

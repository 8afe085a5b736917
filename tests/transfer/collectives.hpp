// Checks every collective on a pool, whatever its reducer.
#pragma once

#include "../support/pools.hpp"

namespace test {

template <class T, class Op>
void check_reductions(yoke::pool_base& pool, const std::vector<std::vector<T>>& copies, Op op,
                      const yoke::partition& cut, dice& random) {
  const std::size_t root = random.below(pool.size());
  counts used(pool.size());
  for (std::size_t& items : used)
    items = random.below(2);
  used[random.below(used.size())] = 1;
  yoke::replicated<T> g(pool, cut.total());
  yoke::sharded_vector<T> pieces(pool, cut);

  for (const counts& readers : {counts(pool.size(), 1), used}) {
    const yoke::partition had_items(readers);
    const std::vector<T> expected = combined(copies, op, readers);
    CAPTURE(had_items);
    assign_copies(pool, g, copies);
    CHECK(yoke::reduce_to_host(pool, g, op, had_items) == expected);
    yoke::reduce_scatter(pool, g, pieces, op, had_items);
    CHECK(pieces.to_host() == expected);
    yoke::reduce(pool, g, op, root, had_items);
    for (std::size_t d = 0; d < pool.size(); ++d)
      CHECK(g.to_host(d) == (d == root ? expected : copies[d]));
    assign_copies(pool, g, copies);
    yoke::all_reduce(pool, g, op, had_items);
    for (std::size_t d = 0; d < pool.size(); ++d)
      CHECK(g.to_host(d) == expected);
  }
}

/// Writes, reduces and moves parts of a buffer in the background, with other collectives between.
inline void check_buckets(yoke::pool_base& pool, dice& random) {
  const auto devices = static_cast<int>(pool.size());
  const counts sizes{1, 40, 6000, 3};
  yoke::replicated<int> g(pool, sum_of(sizes)), other(pool, 2000);
  std::vector<int> expected;
  std::vector<yoke::ticket> tickets;
  for (const std::size_t size : sizes) {
    const int value = random.values(1)[0];
    auto bucket = yoke::views::slice(g, expected.size(), size);
    yoke::fill(pool, bucket, value);
    tickets.push_back(pool.in_background([&] {
      yoke::all_reduce(pool, bucket, std::plus{});
      yoke::broadcast(pool, bucket, random.below(pool.size()));
    }));
    expected.insert(expected.end(), size, value * devices);
    yoke::fill(pool, other, 1);
    yoke::all_reduce(pool, other, std::plus{});
  }
  for (yoke::ticket& pending : tickets)
    pool.join(pending);
  for (std::size_t d = 0; d < pool.size(); ++d) {
    CHECK(g.to_host(d) == expected);
    CHECK(other.to_host(d) == std::vector(2000, devices));
  }
}

inline void check_collectives(yoke::pool_base& pool, const yoke::partition& cut, dice& random) {
  const std::size_t n = cut.total();
  std::vector<std::vector<int>> numbers;
  std::vector<std::vector<affine>> maps;
  for (std::size_t d = 0; d < pool.size(); ++d) {
    numbers.push_back(random.values(n));
    maps.push_back(affines(n, random));
  }
  check_reductions(pool, numbers, std::plus{}, cut, random);
  check_reductions(pool, numbers, cuda::minimum<>{}, cut, random);
  check_reductions(pool, maps, compose{}, cut, random);

  yoke::replicated<int> g(pool, n), small(pool, std::vector{1, 2});
  const std::size_t root = random.below(pool.size());
  assign_copies(pool, g, numbers);
  yoke::broadcast(pool, g, root);
  for (std::size_t d = 0; d < pool.size(); ++d)
    CHECK(g.to_host(d) == numbers[root]);
  yoke::all_gather(pool, yoke::sharded_vector(pool, numbers.back(), cut), g);
  for (std::size_t d = 0; d < pool.size(); ++d)
    CHECK(g.to_host(d) == numbers.back());
  assign_copies(pool, g, numbers);
  yoke::all_reduce(pool, std::tie(g, small), std::plus{});
  CHECK(g.to_host(root) == combined(numbers, std::plus{}));
  CHECK(small.to_host(root)[1] == 2 * static_cast<int>(pool.size()));
}

} // namespace test

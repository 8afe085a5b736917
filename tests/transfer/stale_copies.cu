// Which copies a combining collective reads when it is not told.
#include "../support/pools.hpp"

namespace test::stale_copies {

namespace views = yoke::views;
using yoke::partition;

/// to[i] = kept * to[i] + added + scale * from[i]
struct update {
  int* to;
  int kept, added;
  const int* from = nullptr;
  int scale = 0;
  __host__ __device__ void operator()(std::size_t i) const {
    to[i] = kept * to[i] + added + (scale != 0 ? scale * from[i] : 0);
  }
};

/// Each device with items writes their number to all of its copy, or adds it.
template <class Buffer>
void count_items(yoke::pool_base& pool, Buffer&& g, const counts& items, bool adds = false) {
  pool.run(partition(items), [&](yoke::shard& s) {
    s.for_each(g.size(), update{g.on(s).data(), adds ? 1 : 0, static_cast<int>(s.size())});
  });
}

/// Splits of 6 items, in which each device is idle at some time.
const std::vector<counts> splits{{1, 2, 3}, {6, 0, 0}, {0, 5, 1}, {2, 2, 2}, {0, 0, 6}, {0, 0, 6}};

TEST_CASE("a training step adds no stale gradient, whether its update reads or clears that") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> weight(pool, 2), gradient(pool, 2), cleared(pool, 2);
  for (const counts& items : splits) {
    count_items(pool, gradient, items);
    count_items(pool, cleared, items, true);
    yoke::all_reduce(pool, std::tie(gradient, cleared), std::plus{});
    pool.each_device([&](yoke::shard& s) {
      const auto w = weight.on(s), g = gradient.on(s), c = cleared.on(s);
      s.for_each(2, update{w.data(), 1, 0, g.data(), 1});
      s.for_each(2, update{w.data(), 1, 0, c.data(), 100});
      s.for_each(2, update{c.data(), 0, 0});
    });
  }
  CHECK(weight.to_host(1) == std::vector(2, 606 * static_cast<int>(splits.size())));
}

TEST_CASE("every combining collective leaves stale copies out, on views too") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> g(pool, 3), mine(pool, 3);
  yoke::sharded_vector<int> x(pool, 3);
  std::vector<cuda::std::span<int>> buffers(3);
  pool.each_device([&](yoke::shard& s) { buffers[s.device()] = mine.on(s); });
  const yoke::replicated_view view(pool, buffers);
  const std::vector six(3, 6);
  for (const counts& items : splits) {
    count_items(pool, g, items);
    CHECK(yoke::reduce_to_host(pool, g, std::plus{}) == six);
    yoke::reduce_scatter(pool, g, x, std::plus{}); // Nothing has changed since.
    CHECK(x.to_host() == six);
    yoke::reduce(pool, g, std::plus{}, 1);
    CHECK(g.to_host(1) == six);
    count_items(pool, view, items);
    yoke::all_reduce(pool, view, std::plus{});
    CHECK(view.to_host(0) == six);
  }
}

TEST_CASE("each slice has its own stale copies") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> g(pool, std::vector(7, 1));
  yoke::all_reduce(pool, g, std::plus{});
  count_items(pool, views::slice(g, 0, 2), {5, 0, 0});
  count_items(pool, views::slice(g, 2, 1), {0, 4, 3});
  count_items(pool, views::slice(g, 4, 3), {1, 0, 1});
  yoke::all_reduce(pool, views::slice(g, 6, 1), std::plus{});
  yoke::all_reduce(pool, views::slice(g, 0, 6), std::plus{});
  CHECK(g.to_host(1) == std::vector{5, 5, 7, 9, 2, 2, 2}); // No run wrote the fourth.
}

TEST_CASE("copies that were filled, copied, assigned or added to all count") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> g(pool, 1);
  const yoke::replicated<int> ten(pool, std::vector{10});
  const auto sum_after = [&](const std::vector<counts>& runs) {
    for (const counts& items : runs)
      count_items(pool, g, items, true);
    yoke::all_reduce(pool, g, std::plus{});
    return g.to_host(2)[0];
  };
  CHECK(sum_after(splits) == 36);
  yoke::fill(pool, g, 10);
  CHECK(sum_after({{6, 0, 0}}) == 36);
  g.assign(std::vector{10});
  CHECK(sum_after({{6, 0, 0}}) == 36);
  yoke::copy(pool, ten, g);
  CHECK(sum_after({{0, 6, 0}}) == 36);
  yoke::copy(pool, yoke::sharded_vector(pool, std::vector{10}), g);
  CHECK(sum_after({{0, 6, 0}}) == 36);
  CHECK(sum_after({}) == 108);
}

TEST_CASE("a collective that cannot tell refuses, and its advice works") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> g(pool, 1);
  const auto sum = [&] { yoke::all_reduce(pool, g, std::plus{}); };
  const auto start = [&] {
    count_items(pool, g, {1, 1, 1});
    sum();
  };

  for (int call = 0; call < 4; ++call) {
    start();
    pool.each_device([&](yoke::shard& s) { s.for_each(1, update{g.on(s).data(), 2, 0}); });
    count_items(pool, g, {1, 0, 1}, true);
    CHECK_ERROR(invalid_argument, "device 1's copy of a buffer is stale: the device had no", sum());
    yoke::all_reduce(pool, g, std::plus{}, partition({1, 1, 1}));
    CHECK(g.to_host()[0] == 20);
  }

  start();
  pool.run(partition({1, 1, 1}), [&](yoke::shard& s) { static_cast<void>(g.on(s)); });
  count_items(pool, g, {2, 0, 0});
  CHECK_ERROR(invalid_argument, "take std::as_const(buffer).on(s)", sum());
  start();
  pool.run(partition({1, 1, 1}),
           [&](yoke::shard& s) { static_cast<void>(std::as_const(g).on(s)); });
  count_items(pool, g, {2, 0, 0});
  sum();
  CHECK(g.to_host()[0] == 2);

  yoke::fill(pool, g, 0);
  count_items(pool, g, {1, 1, 1}, true);
  CHECK(yoke::reduce_to_host(pool, g, std::plus{})[0] == 3);
  count_items(pool, g, {1, 0, 0}, true);
  CHECK_ERROR(invalid_argument, "may hold a running total", sum());
  CHECK(yoke::reduce_to_host(pool, g, std::plus{}, partition({1, 1, 1}))[0] == 4);
}

} // namespace test::stale_copies

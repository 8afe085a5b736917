// The pool orders every call after the background work that it conflicts with. On the rig, a
// missing order is a race that stops the program.
#include "../support/pools.hpp"

#include <functional>

namespace test::order {

namespace views = yoke::views;

struct copy_ints {
  const int* from;
  int* to;
  __host__ __device__ void operator()(std::size_t i) const { to[i] = from[i]; }
};

struct copy_left_neighbour {
  yoke::haloed<int> from;
  int* to;
  __host__ __device__ void operator()(std::size_t i) const {
    to[i] = from[static_cast<std::ptrdiff_t>(i) - 1];
  }
};

TEST_CASE("every call that reads a buffer follows the background work that writes it") {
  constexpr std::size_t n = 3000;
  yoke::device_pool<yoke::equal_split> pool(options(3));
  yoke::replicated<int> g(pool, n), h(pool, n);
  yoke::sharded_vector<int> x(pool, n), y(pool, n);
  const auto from_body = [&](const auto& source) {
    pool.run(y.partition(), [&](yoke::shard& s) {
      s.for_each(s.size(), copy_ints{source.on(s).data(), y.on(s).data()});
    });
    return y.to_host().back();
  };
  const std::vector<std::function<int()>> readers{
      [&] { return g.to_host(1).back(); },
      [&] { return views::slice(g, n - 1, 1).to_host(2)[0]; },
      [&] { return x.to_host().back(); },
      [&] { return yoke::reduce(pool, x) / static_cast<int>(n); },
      [&] { return yoke::reduce_to_host(pool, g, cuda::maximum<>{}).back(); },
      [&] { return yoke::copy(pool, g, h), h.to_host(2).back(); },
      [&] { return yoke::copy(pool, g, y), y.to_host().back(); },
      [&] { return yoke::all_gather(pool, x, h), h.to_host(0).back(); },
      [&] { return from_body(std::as_const(g)); },
      [&] { return from_body(std::as_const(x)); }};
  for (int value = 1; const auto& read : readers) {
    CAPTURE(value);
    yoke::fill(pool, g, value);
    const yoke::ticket open = pool.in_background([&] {
      yoke::all_reduce(pool, g, std::plus{});
      yoke::copy(pool, g, x);
    });
    CHECK(read() == 3 * value++);
  }
}

TEST_CASE("every call that writes a buffer follows the background work that reads it") {
  constexpr std::size_t n = 3000;
  yoke::device_pool<yoke::equal_split> pool(options(3));
  const std::vector<int> old = dice(3).values(n), zeros(n);
  yoke::replicated<int> g(pool, n), h(pool, n);
  yoke::sharded_vector<int> x(pool, n), of_g(pool, n), of_x(pool, yoke::partition({0, 0, n}));
  const std::vector<std::function<void()>> writers{
      [&] { x.assign(zeros), g.assign(zeros); },
      [&] { yoke::fill(pool, x, 0), yoke::fill(pool, g, 0); },
      [&] { yoke::copy(pool, h, x), yoke::copy(pool, h, g); },
      [&] { yoke::reduce_into(pool, zeros, views::slice(g, 0, 1)); },
      [&] { yoke::all_reduce(pool, g, std::plus{}, yoke::partition({0, 0, 0})); },
      [&] {
        x = yoke::sharded_vector<int>(pool, n, yoke::no_init);
        const yoke::sharded_vector<int> in_its_place(pool, n);
      },
      [&] {
        pool.each_device([&](yoke::shard& s) {
          s.for_each(n / 3, copy_ints{std::as_const(h).on(s).data(), x.local(s).data()});
        });
      }};
  for (const auto& write : writers) {
    x.assign(old);
    g.assign(old);
    const yoke::ticket open = pool.in_background([&] {
      yoke::copy(pool, x, of_x);
      yoke::copy(pool, g, of_g);
    });
    write();
    CHECK(of_x.to_host() == old);
    CHECK(of_g.to_host() == old);
  }
}

TEST_CASE("an upload does not take the memory that a vector has left in the background") {
  constexpr std::size_t n = 200'000;
  yoke::device_pool<yoke::equal_split> pool(options(2, 64 * mib));
  const std::vector<int> values = dice(4).values(n), batch(n / 2, 99);
  yoke::sharded_vector<int> x(pool, values);
  const auto upload = [&] {
    pool.run({2}, [&](yoke::shard& s) { static_cast<void>(s.upload(batch)); });
  };
  yoke::ticket moving =
      pool.in_background([&] { yoke::redistribute(pool, x, yoke::partition({0, n})); });
  upload();
  pool.join(moving);
  upload();
  CHECK(x.to_host() == values);
}

TEST_CASE("a join inside other background work is not lost") {
  constexpr std::size_t n = 3000;
  yoke::device_pool<yoke::equal_split> pool(options(2));
  yoke::replicated<int> g(pool, std::vector(n, 1)), other(pool, n), seen(pool, n);
  std::vector<const int*> copies(2); // The pool cannot see what is done through these.
  pool.each_device([&](yoke::shard& s) { copies[s.device()] = std::as_const(g).on(s).data(); });
  yoke::ticket first = pool.in_background([&] { yoke::all_reduce(pool, g, std::plus{}); });
  const yoke::ticket second = pool.in_background([&] {
    pool.join(first);
    yoke::all_reduce(pool, other, std::plus{});
  });
  pool.each_device(
      [&](yoke::shard& s) { s.for_each(n, copy_ints{copies[s.device()], seen.on(s).data()}); });
  CHECK(seen.to_host(1) == std::vector(n, 2));
}

TEST_CASE("halos that are made in the background are ordered, and so is their memory") {
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const yoke::sharded_vector<int> x(pool, std::vector{1, 2, 3, 4});
  yoke::sharded_vector<int> y(pool, 4);
  std::optional<yoke::halos<int>> around;
  const auto make = [&] { around.emplace(pool, x, 1, yoke::edges::periodic); };
  yoke::ticket open = pool.in_background(make);
  pool.run(x.partition(), [&](yoke::shard& s) {
    s.for_each(s.size(), copy_left_neighbour{around->on(s), y.on(s).data()});
  });
  CHECK(y.to_host() == std::vector{4, 1, 2, 3});

  open = pool.in_background(make);
  around.reset();
  pool.run(x.partition(), [&](yoke::shard& s) {
    for (int block = 0; block < 3; ++block) { // One of them is where the halos were.
      int* const scratch = s.scratch<int>(2).data();
      s.for_each(2, copy_ints{x.on(s).data(), scratch});
      s.for_each(2, copy_ints{scratch, y.on(s).data()});
    }
  });
  CHECK(y.to_host() == x.to_host());
}

} // namespace test::order

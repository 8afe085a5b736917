// Stencils on matrices and with further inputs, and halos for a user's own kernel.
#include "../support/pools.hpp"

namespace test::stencils {

std::size_t wrapped(std::size_t at, int offset, std::size_t n, yoke::edges ends) {
  const auto i = static_cast<long>(at) + offset, size = static_cast<long>(n);
  return static_cast<std::size_t>(ends == yoke::edges::clamped ? std::clamp(i, 0L, size - 1)
                                                               : (i % size + size) % size);
}

/// Weighs every cell within 2 differently.
template <class At>
__host__ __device__ int weighed(const At& at) {
  int sum = 0;
  for (int i = 0; i < 25; ++i)
    sum += (i + 1) * at(i / 5 - 2, i % 5 - 2);
  return sum;
}

struct with_side {
  __host__ __device__ int operator()(yoke::neighbours_2d<int> t, int side) const {
    return weighed(t) + side + static_cast<int>(100 * t.row() + t.column());
  }
  __host__ __device__ int operator()(yoke::neighbours<int> t, int side) const {
    return t[1] - t[-1] + side;
  }
};

struct around {
  yoke::haloed<int> cells;
  std::ptrdiff_t row, column;
  __host__ __device__ int operator()(int down, int right) const {
    return cells(row + down, column + right);
  }
};

void own_kernel(yoke::shard& s, yoke::haloed<int> cells, yoke::matrix_span<int> out) {
  s.for_each(out.size(), [=] __host__ __device__(std::size_t i) {
    const std::size_t row = i / out.extent(1), column = i % out.extent(1);
    out(row, column) = weighed(
        around{cells, static_cast<std::ptrdiff_t>(row), static_cast<std::ptrdiff_t>(column)});
  });
}

struct host_cells {
  const std::vector<int>& cells;
  std::size_t width, i;
  yoke::edges ends;

  [[nodiscard]] int weighed() const {
    int sum = 0;
    for (int k = 0; k < 25; ++k)
      sum += (k + 1) * cells[wrapped(i / width, k / 5 - 2, cells.size() / width, ends) * width +
                             wrapped(i % width, k % 5 - 2, width, ends)];
    return sum;
  }
};

TEST_CASE("a matrix has edges on all four sides, in a stencil and in a kernel of the user's") {
  dice random(8);
  yoke::device_pool pool(options(3));
  for (const counts& cut : {counts{0, 0, 0}, {0, 1, 0}, {1, 0, 2}, {9, 1, 7}})
    for (const std::size_t width : counts{1, 11})
      for (const yoke::edges ends : {yoke::edges::clamped, yoke::edges::periodic}) {
        const std::vector<int> cells = random.values(sum_of(cut) * width),
                               side = random.values(cells.size());
        std::vector<int> plain(cells.size()), expected(cells.size());
        for (std::size_t i = 0; i < cells.size(); ++i) {
          plain[i] = host_cells{cells, width, i, ends}.weighed();
          expected[i] = plain[i] + side[i] + static_cast<int>(100 * (i / width) + i % width);
        }
        const yoke::sharded_matrix in(pool, cells, width, yoke::partition(cut));
        yoke::sharded_matrix out(pool, side, width);
        yoke::stencil(pool, in, out, 2, ends, with_side{}, out);
        CHECK(out.to_host() == expected);

        const yoke::halos borders(pool, in, 2, ends);
        pool.run(in.partition(), [&](yoke::shard& s) { own_kernel(s, borders.on(s), out.on(s)); });
        CHECK(out.to_host() == plain);
      }
}

void next_element(yoke::shard& s, yoke::haloed<int> x, cuda::std::span<int> out) {
  s.for_each(x.size(), [=] __host__ __device__(std::size_t i) {
    out[i] = x[static_cast<std::ptrdiff_t>(i) + 1];
  });
}

TEST_CASE("a vector's stencil takes further inputs, and shapes must agree") {
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const yoke::sharded_vector x(pool, std::vector{1, 4, 9, 16}),
      b(pool, std::vector{100, 200, 300, 400});
  yoke::sharded_vector<int> y(pool, 4);
  yoke::stencil(pool, x, y, 1, yoke::edges::clamped, with_side{}, b);
  CHECK(y.to_host() == std::vector{103, 208, 312, 407});
  const yoke::halos borders(pool, x, 1, yoke::edges::periodic);
  pool.each_device([&](yoke::shard& s) { next_element(s, borders.on(s), y.local(s)); });
  CHECK(y.to_host() == std::vector{4, 9, 16, 1});

  yoke::sharded_matrix<int> m(pool, 4, 2), wider(pool, 4, 3);
  CHECK_ERROR(invalid_argument, "2 and 3 columns",
              yoke::stencil(pool, m, wider, 2, yoke::edges::clamped, with_side{}, m));
  CHECK_ERROR(invalid_argument, "in place",
              yoke::stencil(pool, m, m, 2, yoke::edges::clamped, with_side{}, m));
}

struct skewed_sum {
  __host__ __device__ int operator()(const yoke::neighbours_3d<int>& v) const {
    return v(-2, 1, 0) + 3 * v(1, -1, 1) + 7 * v(0, 0, -1) + static_cast<int>(v.index<1>());
  }
};

TEST_CASE("each axis of a grid has its own edges, wherever the shards are cut") {
  dice random(23);
  yoke::device_pool pool(options(3));
  constexpr int depth = 7, height = 4, width = 5;
  const std::vector<int> cells = random.values(depth * height * width);
  const std::vector<counts> cuts{{140, 0, 0}, {60, 20, 60}, {3, 0, 137}, {61, 1, 78}};
  for (unsigned periodic = 0; periodic < 8; ++periodic) {
    const auto ends = [&](unsigned axis) {
      return (periodic >> axis & 1) != 0 ? yoke::edges::periodic : yoke::edges::clamped;
    };
    const auto along = [&](unsigned axis, int at, int length) {
      return ends(axis) == yoke::edges::periodic ? (at + length) % length
                                                 : std::clamp(at, 0, length - 1);
    };
    std::vector<int> expected;
    for (int i = 0; i < depth * height * width; ++i) {
      const auto at = [&](int z, int y, int x) {
        const int plane = along(0, i / width / height + z, depth),
                  row = along(1, i / width % height + y, height);
        const int position = (plane * height + row) * width + along(2, i % width + x, width);
        return cells[static_cast<std::size_t>(position)];
      };
      expected.push_back(at(-2, 1, 0) + 3 * at(1, -1, 1) + 7 * at(0, 0, -1) + i / width % height);
    }
    for (const counts& cut : cuts) {
      const yoke::sharded_vector x(pool, cells, yoke::partition(cut));
      const auto around =
          yoke::views::neighbourhoods(x, yoke::axis{depth, ends(0), 2}, yoke::axis{height, ends(1)},
                                      yoke::axis{width, ends(2)});
      yoke::sharded_vector<int> y(pool, yoke::partition(random.below(2) == 0 ? cut : cuts[3]));
      yoke::transform(pool, around, y, skewed_sum{});
      CHECK(y.to_host() == expected);
      yoke::transform(pool, yoke::views::slice(around, 50, 30), yoke::views::slice(y, 0, 30),
                      skewed_sum{});
      CHECK(std::ranges::equal(yoke::views::slice(y, 0, 30).to_host(),
                               std::span(expected).subspan(50, 30)));
    }
  }
}

struct relax {
  __host__ __device__ int operator()(yoke::neighbours_2d<int> u, int& next) const {
    next += u(-1, 0) + u(0, 1);
    return next - u(0, 0);
  }
};

TEST_CASE("one pass takes a step and measures it") {
  namespace views = yoke::views;
  yoke::device_pool pool(options(2));
  yoke::sharded_matrix u(pool, std::vector{1, 2, 3, 4, 5, 6}, 2, yoke::partition({2, 1}));
  yoke::sharded_matrix<int> next(pool, u.partition(), 2);
  const auto around = views::neighbourhoods(u, 1, yoke::edges::periodic);
  const auto step = views::zip(around, next.elements());
  CHECK(yoke::for_each_reduce(pool, step, relax{}, 100) == 121);
  CHECK(next.to_host() == std::vector{7, 7, 5, 5, 9, 9});

  u = yoke::sharded_matrix(pool, std::vector{1, 2, 3, 4, 5, 6}, 3); // The view follows its shape.
  yoke::replicated<int> change(pool, 1);
  yoke::for_each_reduce(pool, step, relax{}, change);
  CHECK(change.to_host() == std::vector{63});
  CHECK(next.to_host() == std::vector{13, 15, 12, 11, 17, 16});

  CHECK_ERROR(invalid_argument, "in place",
              yoke::for_each_reduce(pool, views::zip(around, u.elements()), relax{}, 0));
  const auto misshapen = views::neighbourhoods(u, yoke::axis{2}, yoke::axis{2});
  CHECK_ERROR(invalid_argument, "have 4 elements, but its vector has 6",
              yoke::for_each_reduce(pool, views::zip(misshapen, next.elements()), relax{}, 0));
}

} // namespace test::stencils

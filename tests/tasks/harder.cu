// Ten of the harder tasks that Thrust's examples are known for, each against a plain loop.
#include "../support/pools.hpp"

#include <map>
#include <tuple>

namespace test::harder {

namespace views = yoke::views;
using yoke::indices, yoke::sharded_vector;

struct row_of {
  std::size_t width;
  __host__ __device__ std::size_t operator()(std::size_t i) const { return i / width; }
};

/// Three devices, whose borders fall inside rows, runs and words.
struct uneven {
  static constexpr std::size_t n = 3003, width = 77;
  yoke::device_pool<> pool{options(3)};
  dice random{7};

  template <class T>
  sharded_vector<T> resident(const std::vector<T>& v) {
    return {pool, v, yoke::partition({1900, 10, n - 1910})};
  }
};

TEST_CASE_FIXTURE(uneven, "sum_rows") {
  const std::vector<int> m = random.values(n);
  std::vector<int> expected(n / width);
  for (std::size_t i = 0; i < n; ++i)
    expected[i / width] += m[i];
  const auto rows = views::transform(indices(n), row_of{width});
  CHECK(yoke::reduce_by_key(pool, rows, resident(m)).second.to_host() == expected);
}

TEST_CASE_FIXTURE(uneven, "scan_matrix_by_rows") {
  std::vector<int> m = random.values(n);
  sharded_vector x = resident(m);
  yoke::inclusive_scan_by_key(pool, views::transform(indices(n), row_of{width}), x, x);
  for (std::size_t i = 0; i < n; ++i)
    m[i] += i % width > 0 ? m[i - 1] : 0;
  CHECK(x.to_host() == m);
}

TEST_CASE_FIXTURE(uneven, "run_length_encoding") {
  const std::vector<int> v = random.values(n, 0, 1);
  const auto [symbols, lengths] = yoke::reduce_by_key(pool, resident(v), views::repeat(1));
  const std::vector<int> symbol = symbols.to_host(), length = lengths.to_host();
  std::vector<int> decoded;
  for (std::size_t run = 0; run < symbol.size(); ++run)
    decoded.insert(decoded.end(), static_cast<std::size_t>(length[run]), symbol[run]);
  CHECK(decoded == v);
  CHECK(std::ranges::adjacent_find(symbol) == symbol.end());
}

TEST_CASE_FIXTURE(uneven, "mode") {
  const std::vector<int> v = random.values(n);
  sharded_vector x = resident(v);
  yoke::sort(pool, x);
  const auto [values, times] = yoke::reduce_by_key(pool, x, views::repeat(1));
  const std::vector<int> mode = views::slice(values, yoke::max_element(pool, times), 1).to_host();
  std::map<int, int> seen;
  for (const int value : v)
    ++seen[value];
  CHECK(mode.at(0) == std::ranges::max_element(seen, {}, [](auto p) { return p.second; })->first);
}

TEST_CASE_FIXTURE(uneven, "word_count") {
  std::vector text(n, ' ');
  for (std::size_t i = 1; i < n; ++i)
    text[i] = "abc "[random.below(4)];
  std::istringstream words(std::string(text.begin(), text.end()));
  const auto expected = std::distance(std::istream_iterator<std::string>(words), {});
  const sharded_vector x = resident(text);
  const auto pairs = views::zip(views::slice(x, 0, n - 1), views::slice(x, 1, n - 1));
  const auto starts = [] __host__ __device__(char a, char b) { return a == ' ' && b != ' '; };
  CHECK(yoke::count_if(pool, pairs, starts) == static_cast<std::size_t>(expected));
}

TEST_CASE_FIXTURE(uneven, "lexicographical_sort") {
  std::vector<int> a = random.values(n, 0, 3), b = random.values(n, 0, 3), c = random.values(n);
  sharded_vector x = resident(a), y = resident(b), z = resident(c);
  yoke::sort(pool, views::zip(x, y, z));
  std::vector<std::tuple<int, int, int>> rows;
  for (std::size_t i = 0; i < n; ++i)
    rows.emplace_back(a[i], b[i], c[i]);
  std::ranges::sort(rows);
  for (std::size_t i = 0; i < n; ++i)
    std::tie(a[i], b[i], c[i]) = rows[i];
  CHECK(x.to_host() == a);
  CHECK(y.to_host() == b);
  CHECK(z.to_host() == c);
}

TEST_CASE_FIXTURE(uneven, "simple_moving_average") {
  constexpr std::size_t window = 40, count = n - window;
  const std::vector<int> v = random.values(n);
  sharded_vector sums = resident(v);
  sharded_vector<float> means(pool, count, yoke::no_init);
  yoke::exclusive_scan(pool, sums, sums);
  yoke::transform(pool, views::slice(sums, window, count), views::slice(sums, 0, count), means,
                  [] __host__ __device__(int to, int from) {
                    return static_cast<float>(to - from) / float{window};
                  });
  std::vector<float> expected;
  for (auto at = v.begin(); expected.size() < count; ++at)
    expected.push_back(static_cast<float>(std::accumulate(at, at + window, 0)) / float{window});
  CHECK(means.to_host() == expected);
}

struct bounds {
  int low, high;
};

TEST_CASE_FIXTURE(uneven, "padded_grid_reduction") {
  std::vector<int> grid = random.values(n);
  grid[5] = -60, grid[width + 69] = 61, grid[70] = -99, grid[n - 1] = 99;
  const bounds found = yoke::transform_reduce(
      pool, views::zip(indices(n), resident(grid)),
      [] __host__ __device__(std::size_t i, int v) {
        return i % width < 70 ? bounds{v, v} : bounds{INT_MAX, INT_MIN};
      },
      bounds{INT_MAX, INT_MIN},
      [] __host__ __device__(bounds a, bounds b) {
        return bounds{a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
      });
  CHECK(found.low == -60);
  CHECK(found.high == 61);
}

TEST_CASE_FIXTURE(uneven, "remove_points2d") {
  const std::vector<int> a = random.values(n), b = random.values(n);
  const auto is_inside = [] __host__ __device__(int x, int y) { return x * x + y * y <= 900; };
  const auto [x, y] = yoke::copy_if(pool, views::zip(resident(a), resident(b)), is_inside);
  std::vector<int> kept_a, kept_b;
  for (std::size_t i = 0; i < n; ++i)
    if (is_inside(a[i], b[i])) kept_a.push_back(a[i]), kept_b.push_back(b[i]);
  CHECK(x.to_host() == kept_a);
  CHECK(y.to_host() == kept_b);
}

/// One step of jump flooding: each cell takes the nearest site that cells `jump` away know of.
struct flood {
  int width, height, jump;

  [[nodiscard]] __host__ __device__ int distance(int cell, int site) const {
    const int across = cell % width - site % width, down = cell / width - site / width;
    return site < 0 ? INT_MAX : across * across + down * down;
  }
  __host__ __device__ int operator()(yoke::neighbours<int> sites) const {
    const auto cell = static_cast<int>(sites.index());
    int best = sites[0];
    for (int down = -jump; down <= jump; down += jump)
      for (int across = -jump; across <= jump; across += jump) {
        const int x = cell % width + across, y = cell / width + down;
        if (x < 0 || x >= width || y < 0 || y >= height) continue;
        const int site = sites[down * width + across];
        if (distance(cell, site) < distance(cell, best)) best = site;
      }
    return best;
  }
};

TEST_CASE_FIXTURE(uneven, "discrete_voronoi") {
  const std::vector sites{80, 1500, 2950};
  std::vector grid(n, -1);
  for (const int site : sites)
    grid[static_cast<std::size_t>(site)] = site;
  sharded_vector x = resident(grid), y = resident(grid);
  flood step{width, n / width, 64};
  for (; step.jump > 0; step.jump /= 2) {
    const auto reach = static_cast<std::size_t>(step.jump) * (width + 1);
    yoke::stencil(pool, x, y, reach, yoke::edges::clamped, step);
    std::swap(x, y);
    const std::vector before = grid;
    for (std::size_t i = 0; i < n; ++i)
      grid[i] = step({&before[i], i});
  }
  CHECK(x.to_host() == grid);
  CHECK(std::vector{grid.front(), grid[1501], grid.back()} == std::vector{80, 1500, 1500});
}

} // namespace test::harder

// Ranges and algorithms of a user's own, which name nothing in yoke::detail.
#include "../support/pools.hpp"

#include <thrust/iterator/transform_iterator.h>

namespace test::chunk_loop {

/// The differences of neighbours in any range.
template <class Range>
struct differences {
  const Range& range;

  struct subtract {
    __host__ __device__ int operator()(cuda::std::tuple<int, int> pair) const {
      return cuda::std::get<1>(pair) - cuda::std::get<0>(pair);
    }
  };

  [[nodiscard]] std::size_t size() const { return range.size() - 1; }

  [[nodiscard]] auto bind(auto binder) const {
    return [left = binder.reading().bind(range),
            right = binder.reading().shifted(1).bind(range)](const yoke::chunk& c) {
      return thrust::make_transform_iterator(thrust::make_zip_iterator(left(c), right(c)),
                                             subtract{});
    };
  }
};

TEST_CASE("a range of the user's own works resident and streamed") {
  yoke::device_pool pool(options(3, 64 * kib));
  const std::vector<int> v = dice(1).values(30'000), few(v.begin(), v.begin() + 900);
  const yoke::sharded_vector x(pool, few, yoke::partition({1, 600, 299}));
  static_assert(yoke::input_range<differences<std::vector<int>>>);
  static_assert(!yoke::output_range<differences<std::vector<int>>>);
  CHECK(yoke::reduce(pool, differences<std::vector<int>>{v}) == v.back() - v.front());
  CHECK(yoke::reduce(pool, differences<yoke::sharded_vector<int>>{x}) == few.back() - few.front());
}

/// One thread adds a chunk to its device's running total, and writes that at each item.
struct running_sum {
  const int* in;
  int *out, *total, *result;
  std::size_t n;
  bool is_first;
  __host__ __device__ void operator()(std::size_t /*only*/) const {
    if (is_first) *total = 0;
    for (std::size_t i = 0; i < n; ++i)
      out[i] = *total += in[i];
    *result = *total;
  }
};

TEST_CASE("a fixed split shows each device its chunks in order, with one carry") {
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const std::vector ones(10, 1);
  std::vector<int> sums(10);
  yoke::chunk_loop loop(pool, {"running sum"});
  const auto in = loop.reads(ones);
  const auto out = loop.writes(sums);
  REQUIRE(loop.fixed_partition().counts() == counts{5, 5});
  const auto totals = loop.collect<int>(
      [&](yoke::chunk& c, int* result) {
        c.for_each(1, running_sum{in(c), out(c), c.carry<int>(), result, c.size(), c.pass() == 0});
      },
      {.max_items = 3});
  CHECK(sums == std::vector{1, 2, 3, 4, 5, 1, 2, 3, 4, 5});
  counts begins_and_totals;
  for (const auto& [begin, total] : totals)
    begins_and_totals.insert(begins_and_totals.end(), {begin, static_cast<std::size_t>(total)});
  CHECK(begins_and_totals == counts{0, 3, 3, 5, 5, 3, 8, 5});
}

TEST_CASE("a loop that is misused says how") {
  yoke::device_pool pool(options(1));
  const std::vector v(4, 1);
  const auto nothing = [](yoke::chunk&) {};
  yoke::chunk_loop loop(pool, {"mine"});
  CHECK_ERROR(invalid_argument, "mine has no range with a size", loop.run(nothing));
  static_cast<void>(loop.reads(v));
  CHECK_ERROR(invalid_argument, "mine was given ranges of 4 and 5", loop.reads(yoke::indices(5)));
  CHECK_ERROR(invalid_argument, "max_items is 0", loop.run(nothing, {.max_items = 0}));
  CHECK_ERROR(
      invalid_argument, "more than on its first call",
      loop.run([](yoke::chunk& c) { std::ignore = c.carry<int>(c.pass() + 1); }, {.max_items = 2}));
  CHECK_ERROR(invalid_argument, "had started", loop.reads(v));
}

} // namespace test::chunk_loop

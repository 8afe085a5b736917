// Work on rows: how near its split comes to the ideal, and its kernel to CUB's.
#include "harness.hpp"

#include <cub/device/device_segmented_reduce.cuh>

#include <cmath>

namespace bench {

struct nonzero {
  int column;
  float value;
};

struct row_products {
  cuda::std::span<const nonzero> row;
  cuda::std::span<const float> x;

  [[nodiscard]] __host__ __device__ std::size_t size() const { return row.size(); }
  __host__ __device__ float operator[](std::size_t i) const {
    return row[i].value * x[static_cast<std::size_t>(row[i].column)];
  }
};

struct multiply_row {
  __host__ __device__ row_products operator()(cuda::std::span<const nonzero> row,
                                              cuda::std::span<const float> x) const {
    return {row, x};
  }
};

/// The offsets of 2^21 rows, whose lengths rise by a power law from 22 to 2800. The mean is 64.
std::vector<int> power_law_offsets() {
  std::vector<int> offsets{0};
  for (int rank = 1 << 21; rank > 0; --rank)
    offsets.push_back(offsets.back() + static_cast<int>(587e3 * std::pow(rank + 2048, -0.7)));
  return offsets;
}

/// The time of one call in a short run of them, once it is warm.
double call_time(stopwatch& time, yoke::pool_base& pool, const std::function<void()>& call) {
  time(pool, call);
  return time(pool, [&] { call(), call(), call(); }) / 3;
}

/// `measure(pool, rebalances)` makes the data, and returns the time of a call.
template <class Measure>
double ideal_time(Measure measure) {
  double rate = 0;
  for (const yoke::device_info& d : yoke::list_devices()) {
    yoke::device_pool alone({.devices = std::to_string(d.ordinal)});
    rate += 1 / measure(alone, 0);
  }
  return 1 / rate;
}

template <class Rows>
double rebalanced_time(stopwatch& time, yoke::pool_base& pool, int rebalances, Rows& rows,
                       yoke::sharded_vector<float>& y, const std::function<void()>& call) {
  for (int i = 0; i < rebalances; ++i) {
    call(), call();
    yoke::rebalance(pool, rows, y);
  }
  return call_time(time, pool, call);
}

SCENARIO(rows, sparse_product) {
  using yoke::views::transform, yoke::views::whole, yoke::views::zip;
  const std::vector<int> offsets = power_law_offsets();
  const std::size_t n = offsets.size() - 1;
  std::vector<nonzero> entries(static_cast<std::size_t>(offsets.back()));
  for (std::size_t i = 0; i < entries.size(); ++i)
    entries[i] = {static_cast<int>(i * 2654435761U % n), 1};
  const auto measure = [&](yoke::pool_base& pool, int rebalances, auto... split) {
    yoke::ragged_vector<nonzero> a(pool, entries, offsets, split...);
    yoke::sharded_vector<float> y(pool, n);
    const yoke::replicated<float> x(pool, n);
    return rebalanced_time(time, pool, rebalances, a, y, [&] {
      yoke::reduce_rows(pool, transform(zip(a, whole(x)), multiply_row{}), y);
    });
  };
  const double ideal = ideal_time(measure);
  yoke::device_pool<yoke::equal_split> equal;
  figures["equal_rows"] = ideal / measure(equal, 0, equal.plan({n}));
  figures["equal_nonzeros"] = ideal / measure(equal, 0);
  yoke::device_pool pool;
  figures["first_split"] = ideal / measure(pool, 0);
  figures["rebalanced"] = ideal / measure(pool, 3);
}

SCENARIO(rows, reduce_rows) {
  const std::vector<int> offsets = power_law_offsets();
  const std::size_t n = offsets.size() - 1;
  const std::vector<float> values(static_cast<std::size_t>(offsets.back()), 1);
  const auto measure = [&](yoke::pool_base& pool, int rebalances, auto... split) {
    yoke::ragged_vector<float> a(pool, values, offsets, split...);
    yoke::sharded_vector<float> y(pool, n);
    return rebalanced_time(time, pool, rebalances, a, y, [&] { yoke::reduce_rows(pool, a, y); });
  };
  const double ideal = ideal_time(measure);
  yoke::device_pool<yoke::equal_split> equal;
  figures["equal_rows"] = ideal / measure(equal, 0, equal.plan({n}));
  figures["equal_nonzeros"] = ideal / measure(equal, 0);
  yoke::device_pool pool;
  figures["first_split"] = ideal / measure(pool, 0);
  figures["rebalanced"] = ideal / measure(pool, 3);

  yoke::device_pool alone({.devices = "0"});
  const yoke::ragged_vector<float> a(alone, values, offsets);
  yoke::sharded_vector<float> y(alone, n);
  const auto by_cub = [&](yoke::shard& s) {
    const yoke::ragged_span<const float> own = a.on(s);
    std::size_t bytes = 256;
    check(cub::DeviceSegmentedReduce::Sum(s.scratch<char>(bytes).data(), bytes, own.values.data(),
                                          y.on(s).data(), static_cast<int>(own.size()),
                                          own.offsets.data(), own.offsets.data() + 1, s.stream()));
  };
  figures["one_card_over_cub"] = call_time(time, alone, [&] { yoke::reduce_rows(alone, a, y); }) /
                                 call_time(time, alone, [&] { alone.run(a.partition(), by_cub); });
}

} // namespace bench

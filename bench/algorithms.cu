// The algorithms, each beside CUB on every card alone.
#include "harness.hpp"

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

namespace bench {

struct axpb {
  __host__ __device__ float operator()(float v) const { return 2 * v + 1; }
};

struct is_low {
  __host__ __device__ bool operator()(float v) const { return v < 0.5F; }
};

struct smooth {
  __host__ __device__ float operator()(yoke::neighbours<float> x) const {
    return x[-1] + x[0] + x[1];
  }
};

struct smooth_at {
  const float* in;
  float* out;
  __device__ void operator()(std::size_t i) const {
    out[i] = smooth{}(yoke::neighbours<float>(in + i + 1, i));
  }
};

void scramble(card& c, std::size_t n) {
  check(cub::DeviceTransform::Transform(thrust::counting_iterator<std::size_t>(0), c.in, n,
                                        scrambled{}, c.stream));
}

void transform_by_hand(card& c, std::size_t n) {
  check(cub::DeviceTransform::Transform(c.in, c.out, static_cast<int>(n), axpb{}, c.stream));
}

/// A pool and two vectors of one length.
struct resident_data {
  yoke::device_pool<> pool;
  yoke::sharded_vector<float> x, y;

  explicit resident_data(std::size_t n, const char* devices = "")
      : pool({.devices = devices}), x(pool, n), y(pool, n) {
    static_cast<void>(pool.links());
    refill();
  }

  void refill() {
    std::vector<float> values(x.size()); // An upload is not timed, so it does not sway rebalance.
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = scrambled{}(i);
    x.assign(values);
    pool.wait();
  }

  /// The time of the third call, with a rebalance after each before it.
  double warm(stopwatch& time, const std::function<void()>& call, bool rebalances = true) {
    for (int i = 0; i < 2; ++i) {
      time(pool, call);
      if (rebalances) yoke::rebalance(pool, x, y);
      pool.wait();
    }
    time(pool, call); // A new split needs scratch of new sizes.
    return time(pool, call);
  }
};

std::size_t by_traffic(double bytes_per_item) {
  return large([=](const yoke::device_info& d) { return d.memory_bandwidth / bytes_per_item; });
}

double of_ideal(stopwatch& time, double bytes_per_item, const kernel& solo,
                const std::function<void(resident_data&)>& call) {
  const std::size_t n = by_traffic(bytes_per_item);
  const double ideal = by_hand(time, n + 2, scramble).ideal(solo, n);
  resident_data d(n);
  return ideal / d.warm(time, [&] { call(d); });
}

SCENARIO(algorithm, transform) {
  figures["of_ideal"] = of_ideal(time, 8, transform_by_hand, [](resident_data& d) {
    yoke::transform(d.pool, d.x, d.y, axpb{});
  });
}

SCENARIO(algorithm, max_element) {
  const auto solo = [](card& c, std::size_t n) {
    check(cub::DeviceReduce::ArgMax(c.temp, c.temp_bytes, c.in, c.out,
                                    reinterpret_cast<std::int64_t*>(c.result),
                                    static_cast<std::int64_t>(n), c.stream));
  };
  figures["of_ideal"] = of_ideal(time, 4, solo, [](resident_data& d) {
    benchmark::DoNotOptimize(yoke::max_element(d.pool, d.x));
  });
}

SCENARIO(algorithm, histogram) {
  const auto solo = [](card& c, std::size_t n) {
    check(cub::DeviceHistogram::HistogramEven(c.temp, c.temp_bytes, c.in,
                                              reinterpret_cast<unsigned*>(c.result), 65, 0.0F, 1.0F,
                                              static_cast<int>(n), c.stream));
  };
  figures["of_ideal"] = of_ideal(time, 4, solo, [](resident_data& d) {
    benchmark::DoNotOptimize(yoke::histogram_even(d.pool, d.x, 64, 0.0F, 1.0F));
  });
}

struct is_negative {
  __host__ __device__ bool operator()(float v) const { return v < 0; }
};

/// A search for what is not there and for the first element, over a sum of the same vector.
SCENARIO(algorithm, find_if) {
  resident_data d(by_traffic(4));
  const double sum = d.warm(time, [&] { benchmark::DoNotOptimize(yoke::reduce(d.pool, d.x)); });
  const auto search = [&](auto pred) {
    return d.warm(time, [&] { benchmark::DoNotOptimize(yoke::find_if(d.pool, d.x, pred)); }, false);
  };
  figures["no_hit_over_reduce"] = search(is_negative{}) / sum;
  figures["early_hit_over_reduce"] = search(is_low{}) / sum;
}

SCENARIO(algorithm, copy_if) {
  const auto solo = [](card& c, std::size_t n) {
    check(cub::DeviceSelect::If(c.temp, c.temp_bytes, c.in, c.out, reinterpret_cast<int*>(c.result),
                                static_cast<std::int64_t>(n), is_low{}, c.stream));
  };
  figures["of_ideal"] = of_ideal(time, 6, solo, [](resident_data& d) {
    benchmark::DoNotOptimize(yoke::copy_if(d.pool, d.x, is_low{}).size());
  });
}

SCENARIO(algorithm, stencil) {
  const auto solo = [](card& c, std::size_t n) {
    check(cub::DeviceFor::Bulk(n, smooth_at{c.in, c.out}, c.stream));
  };
  figures["of_ideal"] = of_ideal(time, 16, solo, [](resident_data& d) {
    yoke::stencil(d.pool, d.x, d.y, 1, yoke::edges::periodic, smooth{});
  });
}

SCENARIO(algorithm, scan) {
  const auto twice_and_once = [](card& c, std::size_t n) {
    sum_by_hand(c, n);
    transform_by_hand(c, n);
  };
  figures["of_bound"] = of_ideal(time, 12, twice_and_once,
                                 [](resident_data& d) { yoke::inclusive_scan(d.pool, d.x, d.y); });

  const auto scan_time = [&](std::size_t items) {
    resident_data d(items);
    return d.warm(time, [&] { yoke::inclusive_scan(d.pool, d.x, d.y); }, false);
  };
  figures["ten_times_the_size"] = scan_time(by_traffic(12)) / scan_time(by_traffic(12) / 10);

  const std::size_t n = by_traffic(24);
  by_hand hand(time, n);
  std::vector<double> first(hand.cards.size());
  first[0] = 1;
  const auto scan = [](card& c, std::size_t items) {
    check(cub::DeviceScan::InclusiveSum(c.temp, c.temp_bytes, c.in, c.out, static_cast<int>(items),
                                        c.stream));
  };
  hand.run(scan, n, first);
  resident_data d(n, "0");
  figures["one_device_over_cub"] =
      d.warm(time, [&] { yoke::inclusive_scan(d.pool, d.x, d.y); }) / hand.run(scan, n, first);
}

SCENARIO(algorithm, reproducible_sum) {
  resident_data d(by_traffic(4));
  const double plain = d.warm(time, [&] { benchmark::DoNotOptimize(yoke::reduce(d.pool, d.x)); });
  figures["float_over_reduce"] =
      d.warm(time, [&] { benchmark::DoNotOptimize(yoke::reproducible_sum(d.pool, d.x)); }) / plain;
  std::vector<std::size_t> halves = d.x.partition().counts();
  for (std::size_t& count : halves)
    count /= 2;
  yoke::sharded_vector<double> wide(d.pool, yoke::partition(halves));
  yoke::tabulate(d.pool, wide, scrambled{});
  figures["double_over_reduce"] =
      d.warm(
          time, [&] { benchmark::DoNotOptimize(yoke::reproducible_sum(d.pool, wide)); }, false) /
      d.warm(time, [&] { benchmark::DoNotOptimize(yoke::reduce(d.pool, wide)); }, false);
}

double time_sort(stopwatch& time, resident_data& d) {
  d.refill();
  time(d.pool, [&] { yoke::sort(d.pool, d.x); });
  d.refill();
  return time(d.pool, [&] { yoke::sort(d.pool, d.x); });
}

/// The rig must run every block of a sort, so it has fewer keys there.
std::size_t keys_to_sort() { return on_rig() ? 1 << 23 : 1 << 28; }

double sort_over_bound(stopwatch& time, std::size_t n) {

  by_hand hand(time, n, scramble);
  const double local = hand.ideal(
      [](card& c, std::size_t items) {
        check(cub::DeviceRadixSort::SortKeys(c.temp, c.temp_bytes, c.in, c.out, items, 0, 32,
                                             c.stream));
      },
      n);
  float* pinned = nullptr;
  check(cudaHostAlloc(&pinned, n * sizeof(float), cudaHostAllocPortable));
  const std::vector<double> links = hand.solo_rates(
      [&](card& c, std::size_t items) {
        check(cudaMemcpyAsync(c.out, pinned, items * sizeof(float), cudaMemcpyHostToDevice,
                              c.stream));
      },
      n / 4);
  check(cudaFreeHost(pinned));
  hand.cards.clear();

  resident_data d(n);
  for (int call = 0; call < 2; ++call) {
    time(d.pool, [&] { yoke::sort(d.pool, d.x); });
    yoke::rebalance(d.pool, d.x);
    d.refill();
  }
  double exchange = 0; // Of random keys, a shard keeps the fraction that it is of the whole.
  for (std::size_t i = 0; i < links.size(); ++i) {
    const auto count = static_cast<double>(d.x.partition().counts()[i]);
    exchange = std::max(exchange, count * (1 - count / static_cast<double>(n)) / links[i]);
  }
  return time_sort(time, d) / (local + exchange);
}

SCENARIO(sorting, sort) { figures["over_bound"] = sort_over_bound(time, keys_to_sort()); }

SCENARIO(sorting, four_times_the_keys) {
  figures["over_bound"] = sort_over_bound(time, 4 * keys_to_sort());
}

/// The time and the memory of a job, over those of a tenth of it.
SCENARIO(sorting, ten_times) {
  for (const bool is_large : {false, true}) {
    const auto note = [&](const char* name, double value) {
      figures[name] = is_large ? value / figures[name] : value;
    };
    resident_data keys(keys_to_sort() / (is_large ? 1 : 10));
    const auto allocated = [] {
      std::size_t free = 0, total = 0;
      check(cudaSetDevice(0));
      check(cudaMemGetInfo(&free, &total));
      return static_cast<double>(total - free);
    };
    keys.pool.trim();
    const double before = allocated();
    note("sort_time", time_sort(time, keys));
    note("sort_memory", allocated() - before);
  }
}

} // namespace bench

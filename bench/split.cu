// How near yoke comes to the ideal split, beside the rules that other tools use.
#include "harness.hpp"

#include <thread>

namespace bench {

using shape = arithmetic::cost;

float sum_arithmetic(yoke::pool_base& pool, const yoke::workload& work, shape cost = shape::even) {
  return yoke::transform_reduce(pool, yoke::indices(work), arithmetic{cost, work.items}, 0.0F,
                                std::plus{});
}

/// Times the three rules and a search, as fractions of ideal. Returns the ideal time.
double compare_rules(benchmark::UserCounters& figures, by_hand& hand, const kernel& work,
                     std::size_t n) {
  const std::vector<double> rates = hand.solo_rates(work, n);
  const double ideal = by_hand::ideal(rates, n);
  std::vector<double> memory;
  for (const yoke::device_info& d : yoke::list_devices())
    memory.push_back(static_cast<double>(d.total_memory));
  figures["equal"] = ideal / hand.run(work, n, std::vector(rates.size(), 1.0));
  figures["by_memory"] = ideal / hand.run(work, n, memory);
  const std::size_t probe = large([](auto& d) { return d.memory_bandwidth / 4; }, 2.5e-3);
  figures["by_bandwidth"] = ideal / hand.run(work, n, hand.solo_rates(sum_by_hand, probe));

  std::vector<double> weights = rates; // Climbs from the solo rates, one card's share at a time.
  double best = hand.run(work, n, weights);
  for (std::size_t step = 0; step < 4; ++step) {
    std::vector<double> other = weights;
    other[step / 2 % other.size()] *= step % 2 == 0 ? 1.02 : 0.98;
    if (const double seconds = hand.run(work, n, other); seconds < best)
      std::tie(best, weights) = std::tie(seconds, other);
  }
  figures["searched"] = ideal / best;
  return ideal;
}

void three_calls(
    benchmark::UserCounters& figures, stopwatch& time, double ideal,
    const std::function<void()>& call, const std::function<void()>& between = [] {}) {
  figures["first_call"] = ideal / time(call);
  between();
  time(call);
  between();
  figures["third_call"] = ideal / time(call);
}

/// Loads a call's kernels through another pool, as any program pays for that once, yoke or not.
void load_kernels(const std::function<void(yoke::pool_base&)>& call) {
  yoke::device_pool<yoke::equal_split> pool;
  call(pool);
}

SCENARIO(split, fp32) {
  const std::size_t n = large(arithmetic_rate);
  by_hand hand(time, large([](auto& d) { return d.memory_bandwidth / 4; }, 2.5e-3));
  const double ideal = compare_rules(figures, hand, arithmetic_by_hand(shape::even), n);
  for (const std::size_t items : {std::size_t{100}, n})
    load_kernels([&](yoke::pool_base& pool) { sum_arithmetic(pool, {items}); });
  yoke::device_pool pool;
  three_calls(figures, time, ideal, [&] { sum_arithmetic(pool, {n}); });
}

SCENARIO(split, resident) {
  const std::size_t n = large([](auto& d) { return d.memory_bandwidth / 4; });
  by_hand hand(time, n);
  const double ideal = compare_rules(figures, hand, sum_by_hand, n);
  hand.cards.clear();
  load_kernels([&](yoke::pool_base& pool) {
    benchmark::DoNotOptimize(yoke::reduce(pool, yoke::sharded_vector<float>(pool, n)));
  });
  yoke::device_pool pool;
  yoke::sharded_vector<float> x(pool, n);
  static_cast<void>(pool.links());
  pool.wait();
  double moving = 0;
  three_calls(
      figures, time, ideal, [&] { benchmark::DoNotOptimize(yoke::reduce(pool, x)); },
      [&] { moving += time(pool, [&] { yoke::rebalance(pool, x); }); });
  figures["rebalancing_in_calls"] = moving / ideal;
}

/// From pinned memory, in chunks, with each sum beside the next copy.
kernel streamed_by_hand(const float* pinned) {
  return [pinned](card& c, std::size_t n) {
    const std::size_t chunk = n / 16 + 1;
    for (std::size_t at = 0; at < n; at += chunk) {
      const std::size_t count = std::min(chunk, n - at);
      check(cudaMemcpyAsync(c.in + at, pinned + at, count * sizeof(float), cudaMemcpyHostToDevice,
                            c.copies));
      check(cudaEventRecord(c.event, c.copies));
      check(cudaStreamWaitEvent(c.stream, c.event));
      check(cub::DeviceReduce::Sum(c.temp, c.temp_bytes, c.in + at, c.result,
                                   static_cast<int>(count), c.stream));
    }
  };
}

std::shared_ptr<float> pinned_zeros(std::size_t n) {
  float* data = nullptr;
  check(cudaHostAlloc(&data, n * sizeof(float), cudaHostAllocPortable));
  std::fill_n(data, n, 0.0F);
  return {data, cudaFreeHost};
}

SCENARIO(split, streamed) {
  const std::size_t n = large([](auto&) { return 16e9 / 4; }, 0.04);
  by_hand hand(time, std::max(n, large([](auto& d) { return d.memory_bandwidth / 4; }, 2.5e-3)));
  const auto pinned = pinned_zeros(n);
  const double ideal = compare_rules(figures, hand, streamed_by_hand(pinned.get()), n);
  const std::vector<float> values(n);
  for (const std::size_t items : {std::size_t{100}, n})
    load_kernels([&](yoke::pool_base& pool) {
      benchmark::DoNotOptimize(yoke::reduce(pool, std::span(values).first(items)));
    });
  yoke::device_pool pool;
  three_calls(figures, time, ideal, [&] { benchmark::DoNotOptimize(yoke::reduce(pool, values)); });
}

/// GB/s of a sum of a host range, and of copies from pinned memory on all links at once.
SCENARIO(stream, rates) {
  constexpr std::size_t n = std::size_t{1} << 27;
  const auto rate = [](double seconds) { return 1e-9 * n * sizeof(float) / seconds; };
  yoke::device_pool pool;
  const yoke::pinned_vector<float> pinned(n, pool);
  const std::vector<float> pageable(n);
  const auto summed = [&](const auto& values) {
    const auto sum = [&] { benchmark::DoNotOptimize(yoke::reduce(pool, values)); };
    for (int call = 0; call < 4; ++call)
      sum();
    return rate(time(sum));
  };
  figures["pageable"] = summed(pageable);
  figures["pinned"] = summed(pinned);

  // Each card takes another piece whenever it has fewer than two in flight.
  constexpr std::size_t piece = n / 512;
  by_hand hand(time, piece);
  const double seconds = time([&] {
    for (std::size_t at = 0; at < n; std::this_thread::yield())
      hand.each([&](card& c) {
        for (cudaStream_t stream : {c.stream, c.copies})
          if (at < n && cudaStreamQuery(stream) == cudaSuccess) {
            check(cudaMemcpyAsync(stream == c.stream ? c.in : c.out, &pinned[at],
                                  piece * sizeof(float), cudaMemcpyDefault, stream));
            at += piece;
          }
      });
  });
  // Each card is about halfway through its two pieces.
  figures["links"] = rate(seconds) * (1 - static_cast<double>(hand.cards.size() * piece) / n);
  hand.each([](card&) { check(cudaDeviceSynchronize()); });
}

SCENARIO(adapt, uneven) {
  const std::size_t n = large(arithmetic_rate, 0.1);
  by_hand hand(time, 1);
  for (const auto& [name, cost] : {std::pair{"rising", shape::rising},
                                   {"falling", shape::falling},
                                   {"hot_region", shape::hot}}) {
    const double ideal = hand.ideal(arithmetic_by_hand(cost), n);
    const yoke::workload work{.items = n, .dynamic = true};
    load_kernels([&, cost = cost](yoke::pool_base& pool) { sum_arithmetic(pool, work, cost); });
    yoke::device_pool pool;
    for (const char* call : {"_first_call", "_second_call"})
      figures[name + std::string(call)] =
          ideal / time([&, cost = cost] { sum_arithmetic(pool, work, cost); });
  }
}

SCENARIO(adapt, half_speed) {
  if (!on_rig()) return;
  const std::size_t n = large(arithmetic_rate);
  by_hand hand(time, 1);
  yoke::device_pool pool;
  for (const auto& [name, change] :
       {std::pair{"", "0:speed=1"}, {"slowed", "0:speed=0.5"}, {"restored", "0:speed=1"}}) {
    vrig_set(change);
    double fifth = 0;
    for (int call = 0; call < 5; ++call)
      fifth = time([&] { sum_arithmetic(pool, {n}); });
    if (*name != '\0') figures[name] = hand.ideal(arithmetic_by_hand(shape::even), n) / fifth;
  }
}

/// The worst ratio, over sizes from 1 item up, to a pool of the best device alone.
SCENARIO(sizes, any_size) {
  const std::vector<yoke::device_info> devices = yoke::list_devices();
  yoke::device_pool pool;
  yoke::device_pool alone({.devices = std::to_string(
                               std::ranges::max(devices, {}, &yoke::device_info::flops).ordinal)});
  double worst = 0;
  for (std::size_t n = 1; n < large(arithmetic_rate, 0.01); n *= 4) {
    for (int call = 0; call < 6; ++call)
      sum_arithmetic(pool, {n});
    std::vector<double> ratios; // In pairs, so that the host's noise falls on both alike.
    for (int pair = 0; pair < (on_rig() ? 3 : 31); ++pair)
      ratios.push_back(time([&] { sum_arithmetic(pool, {n}); }) /
                       time([&] { sum_arithmetic(alone, {n}); }));
    std::ranges::sort(ratios);
    if (ratios[ratios.size() / 2] > worst) figures["at_items"] = static_cast<double>(n);
    worst = std::max(worst, ratios[ratios.size() / 2]);
  }
  figures["worst_ratio"] = worst;
}

/// The first card is left room for a twentieth of the job.
SCENARIO(adapt, multi_pass) {
  const std::size_t n = large(arithmetic_rate);
  const double ideal = by_hand(time, 1).ideal(arithmetic_by_hand(shape::even), n);
  yoke::device_pool pool;
  const std::size_t room = pool.devices()[0].available_memory;
  std::vector<std::size_t> ballast(pool.size());
  ballast[0] = room / 16 * 15;
  const yoke::sharded_vector<char> taken(pool, yoke::partition(ballast));
  pool.wait();
  const yoke::workload work{.items = n, .bytes_per_item = room / 16 * 20 / n, .multi_pass = true};
  for (int call = 0; call < 3; ++call)
    figures["third_call"] = ideal / time([&] { sum_arithmetic(pool, work); });
}

SCENARIO(adapt, ten_budgets) {
  const std::size_t devices = yoke::list_devices().size();
  const std::size_t budget = on_rig() ? 32 << 20 : 256 << 20,
                    n = 10 * devices * budget / sizeof(float);
  const std::size_t probe = n / 8;
  const auto pinned = pinned_zeros(probe);
  const auto copy = [&](card& c, std::size_t items) {
    check(cudaMemcpyAsync(c.in, pinned.get(), items * sizeof(float), cudaMemcpyHostToDevice,
                          c.stream));
  };
  const double ideal = by_hand::ideal(by_hand(time, probe).solo_rates(copy, probe), n);
  yoke::device_pool pool({.memory_limit = budget});
  const std::vector<float> values(n);
  for (int call = 0; call < 2; ++call)
    figures["of_link_rate"] =
        ideal / time([&] { benchmark::DoNotOptimize(yoke::reduce(pool, values)); });
}

} // namespace bench

// Unequal devices with no model: two threads, of which the second does every item three times.
#include "real_time.hpp"

#include <yoke/yoke.hpp>

#include <benchmark/benchmark.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

namespace bench::unequal {

[[gnu::noinline]] void work_on(std::size_t first, std::size_t last, bool is_slow) {
  for (int repeat = is_slow ? 3 : 1; repeat > 0; --repeat)
    for (std::size_t i = first; i < last; ++i) {
      auto x = static_cast<float>(i);
      for (int k = 0; k < 64; ++k)
        x = x * 0.999F + 0.25F;
      benchmark::DoNotOptimize(x);
    }
}

/// OpenMP's unit is 16 items, which here take about half a microsecond.
void with_openmp(omp_sched_t schedule, std::size_t items) {
  omp_set_schedule(schedule,
                   schedule == omp_sched_dynamic ? static_cast<int>(items / 16 / 128 + 1) : 0);
#pragma omp parallel for schedule(runtime) num_threads(2)
  for (std::size_t i = 0; i < items; i += 16)
    work_on(i, i + 16, omp_get_thread_num() == 1);
}

/// The argument is the ideal time of a job in microseconds. Each trial is 30 ms of such jobs.
void unequal_cpus(benchmark::State& state) {
  const double seconds = 1e-6 * static_cast<double>(state.range(0));
  const double each = median_seconds(5, {[] { work_on(0, 1 << 18, false); }})[0] / (1 << 18);
  const std::size_t items = static_cast<std::size_t>(seconds / each * 4 / 3) / 16 * 16;
  const auto repeated = [&](const call& job) {
    return [job, jobs = static_cast<int>(0.03 / seconds) + 1] {
      for (int i = 0; i < jobs; ++i)
        job();
    };
  };
  yoke::device_pool pool({.devices = "cpu:1,cpu:1"});
  tbb::task_arena arena(2);
  const auto part = [](tbb::blocked_range<std::size_t> r) {
    work_on(r.begin(), r.end(), tbb::this_task_arena::current_thread_index() == 1);
  };
  const auto body = [](yoke::shard& s) { work_on(s.begin(), s.end(), s.device() == 1); };
  const std::vector<std::pair<const char*, call>> ways{
      {"yoke", [&] { pool.run({items}, body); }},
      {"yoke_dynamic",
       [&] { pool.run({.items = items, .dynamic = true, .name = "pieces"}, body); }},
      {"omp_static", [&] { with_openmp(omp_sched_static, items); }},
      {"omp_dynamic", [&] { with_openmp(omp_sched_dynamic, items); }},
      {"omp_guided", [&] { with_openmp(omp_sched_guided, items); }},
      {"tbb", [&] {
         arena.execute([&] { tbb::parallel_for(tbb::blocked_range<std::size_t>(0, items), part); });
       }}};
  std::vector<call> calls{repeated([&] { work_on(0, items, false); })};
  for (const auto& [name, job] : ways)
    calls.emplace_back(repeated(job));
  for ([[maybe_unused]] auto iteration : state) {
    const std::vector<double> taken = median_seconds(11, calls);
    for (std::size_t i = 0; i < ways.size(); ++i)
      state.counters[ways[i].first] = 0.75 * taken[0] / taken[i + 1];
  }
}

BENCHMARK(unequal_cpus)->ArgName("microseconds")->Arg(50)->Arg(500)->Arg(5000)->Iterations(1);

} // namespace bench::unequal

// Usage: process MODE
// MODE is exit-in-body, exit-in-functor, fork, fork-and-return, plug-in, report, crowded,
// stencil-past-width or halos-past-width.
// Programs that end, fork or load libraries while they have a pool. It is built with -fno-rtti.
#include <yoke/yoke.hpp>

#include <sys/wait.h>

#include <atomic>
#include <iostream>

void call_from_plug_in(yoke::pool_base& pool);

namespace {

std::atomic<bool> is_crowded = false;
std::atomic<int> slow_yields = 0;

yoke::device_pool<>& pool() {
  static yoke::device_pool<> one({.devices = "cpu:2,cpu:1"});
  return one;
}

void say_error(const std::function<void()>& call) {
  try {
    call();
  } catch (const yoke::invalid_argument& problem) {
    std::cout << problem.what() << std::endl; // NOLINT(performance-avoid-endl): it may fork.
  }
}

} // namespace

/// Replaces the C library's. In a crowd, a yield lasts for a busy neighbour's time slice.
extern "C" int sched_yield() noexcept {
  if (!is_crowded) return 0;
  ++slow_yields;
  return usleep(3000);
}

int main(int /*argc*/, char** argv) {
  const std::string mode = argv[1];
  if (mode == "report") {
    yoke::device_pool<yoke::any_policy> own;
    std::cout << own.report() << "holds its policy: "
              << (own.policy().target<yoke::throughput_weighted>() != nullptr)
              << (own.policy().target<yoke::equal_split>() != nullptr) << "\nnamed as with RTTI: "
              << (yoke::work_key::of<int>("").types == yoke::detail::stable_hash("Pi")) << '\n';
    return 0;
  }
  static yoke::sharded_vector<int> x(pool(), yoke::partition({10'000, 0}));
  yoke::sequence(pool(), x);
  if (mode == "crowded") {
    is_crowded = true;
    for (int call = 0; call < 1000; ++call)
      pool().each_device([](yoke::shard&) {});
    std::cout << slow_yields << " yields in 1000 calls\n";
  }
  // NOLINTBEGIN(concurrency-mt-unsafe)
  if (mode == "exit-in-body")
    pool().each_device([](yoke::shard& s) {
      if (s.device() == 1) std::exit(3);
    });
  if (mode == "exit-in-functor")
    yoke::for_each(pool(), x, [](int v) {
      if (v == 9999) std::exit(3);
    });
  // NOLINTEND(concurrency-mt-unsafe)
  if (mode == "stencil-past-width") {
    yoke::sharded_vector<int> y(pool(), x.partition());
    yoke::stencil(pool(), x, y, 1, yoke::edges::clamped,
                  [](yoke::neighbours<int> v) { return v[2]; });
  }
  if (mode == "halos-past-width") {
    const yoke::halos around(pool(), x, 1, yoke::edges::clamped);
    pool().run(x.partition(), [&](yoke::shard& s) { std::cout << around.on(s)[-2]; });
  }
  if (mode == "plug-in")
    say_error([] { pool().each_device([](yoke::shard&) { call_from_plug_in(pool()); }); });
  if (!mode.starts_with("fork")) return 0;
  if (fork() == 0) {
    if (mode == "fork-and-return") return 7;
    say_error([] { static_cast<void>(x.to_host()); });
    yoke::device_pool fresh({.devices = "cpu:2"});
    return yoke::reduce(fresh, std::vector(7000, 1)) / 1000;
  }
  int status = 0;
  wait(&status);
  std::cout << "child " << WEXITSTATUS(status) << ", parent " << yoke::reduce(pool(), x) << '\n';
}

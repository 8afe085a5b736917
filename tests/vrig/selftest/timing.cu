// `timing CASE` checks the times of a simulated rig of two RTX 3090s.
#include "check.hpp"

#include <atomic>
#include <chrono>
#include <cmath>
#include <thread>

template <class F> double microseconds(F f) {
  const auto start = std::chrono::steady_clock::now();
  f();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

bool is_near(double value, double expected) { return std::abs(value / expected - 1) < 0.03; }

__global__ void spin(int rounds, float* out) {
  auto x = static_cast<float>(threadIdx.x);
  for (int i = 0; i < rounds; ++i)
    x = x * 0.5F + 1;
  if (x < 0) *out = x;
}

double kernel_time(cudaStream_t stream, int blocks, int rounds) {
  return microseconds([&] {
    spin<<<blocks, 512, 0, stream>>>(rounds, nullptr);
    OK(cudaStreamSynchronize(stream));
  });
}

void calls() {
  const cudaStream_t stream = stream_on(0);
  const auto launch = [&] { spin<<<1, 1, 0, stream>>>(0, nullptr); };
  CHECK(is_near(microseconds(launch), 3));
  CHECK(is_near(microseconds([&] { OK(cudaStreamSynchronize(stream)); }), 6.5));
  const auto ten_launches = [&] {
    for (int i = 0; i < 10; ++i)
      launch();
  };
  const auto on_two_threads = [&] { const std::jthread a(ten_launches), b(ten_launches); };
  CHECK(is_near(microseconds(on_two_threads), 30));

  std::atomic<int> flag{0};
  std::thread sleeper([&] { flag.wait(0); });
  std::this_thread::sleep_for(std::chrono::hours(1));
  flag = 1;
  CHECK(is_near(microseconds([&] { flag.notify_one(), sleeper.join(); }), 30));
}

void grids() {
  const cudaStream_t stream = stream_on(0);
  const double one = kernel_time(stream, 1, 100'000);
  CHECK(is_near(kernel_time(stream, 82, 100'000), one)); // It has 82 SMs.
  CHECK(is_near(kernel_time(stream, 8200, 1000), one));
}

void priorities() {
  const cudaStream_t first = stream_on(0), second = stream_on(0);
  cudaStream_t urgent = nullptr;
  OK(cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, -1));
  const double whole = kernel_time(first, 82'000, 1000);
  spin<<<82'000, 512, 0, first>>>(1000, nullptr);
  const double overtaking = kernel_time(urgent, 1, 1000);
  CHECK(overtaking < whole / 100);
  CHECK(is_near(overtaking + kernel_time(second, 1, 1000), whole));
}

void uplink() {
  constexpr std::size_t bytes = 50'000'000;
  void* host = nullptr;
  OK(cudaMallocHost(&host, bytes));
  char* const targets[] = {on_device<char>(0, bytes), on_device<char>(1, bytes)};
  const cudaStream_t streams[] = {stream_on(0), stream_on(1)};
  const auto upload_to = [&](int cards) {
    return microseconds([&] {
      for (int i = 0; i < cards; ++i)
        OK(cudaMemcpyAsync(targets[i], host, bytes, cudaMemcpyDefault, streams[i]));
      for (int i = 0; i < cards; ++i)
        OK(cudaStreamSynchronize(streams[i]));
    });
  };
  CHECK(is_near(upload_to(1), 2000));
  CHECK(is_near(upload_to(2), 4000));
}

int main(int argc, char** argv) {
  return run_case(
      argc, argv,
      {{"calls", calls}, {"grids", grids}, {"priorities", priorities}, {"uplink", uplink}});
}

// Measures what the virtual rig assumes of a machine. It prints the figures, and then "rig: " and a
// description of the machine for the rig. It uses plain CUDA, and none of yoke.
//
// The exit status is 77 if the machine has too little free memory, and 1 after any other error.
#include "survey/description.hpp"
#include "survey/timing.hpp"

#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>

namespace survey {

constexpr std::size_t link_bytes = std::size_t{64} << 20;
constexpr std::size_t memory_bytes = std::size_t{256} << 20; // It is more than most caches hold.
constexpr unsigned block_threads = 256, multiply_adds = 1024;

/// Ends the process at once, since a card may have work that never finishes.
[[noreturn]] void stop(int status) {
  std::fflush(stdout);
  std::_Exit(status);
}

void check(cudaError_t code) {
  if (code == cudaSuccess) return;
  std::printf("a CUDA call failed: %s\n", cudaGetErrorString(code));
  stop(code == cudaErrorMemoryAllocation ? 77 : 1);
}

__global__ void do_nothing() {}

__global__ void copy_by_loads(const uint4* from, uint4* to) {
  const std::size_t i = std::size_t{blockIdx.x} * block_threads + threadIdx.x;
  to[i] = from[i];
}

__global__ void multiply_and_add(float factor, float* result) {
  auto a = static_cast<float>(threadIdx.x), b = a + 1, c = a + 2, d = a + 3;
#pragma unroll
  for (unsigned i = 0; i < multiply_adds; i += 4) {
    a = a * factor + factor;
    b = b * factor + factor;
    c = c * factor + factor;
    d = d * factor + factor;
  }
  if (a + b + c + d < 0) *result = a;
}

/// A GPU's streams and buffers, which last until the process ends.
struct card {
  int ordinal;
  cudaStream_t stream = nullptr, second = nullptr;
  void *in = nullptr, *out = nullptr, *host_in = nullptr, *host_out = nullptr, *sample = nullptr;

  explicit card(int device) : ordinal(device) {
    select();
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    check(cudaMalloc(&in, memory_bytes));
    check(cudaMalloc(&out, memory_bytes));
    check(cudaMalloc(&sample, sizeof(int)));
    check(cudaHostAlloc(&host_in, link_bytes, cudaHostAllocPortable));
    check(cudaHostAlloc(&host_out, link_bytes, cudaHostAllocPortable));
  }

  void select() const { check(cudaSetDevice(ordinal)); }

  void wait() const {
    check(cudaGetLastError());
    check(cudaStreamSynchronize(stream));
    check(cudaStreamSynchronize(second));
  }

  // The card must be current for these.
  void launch() const { do_nothing<<<1, 1, 0, stream>>>(); }
  void copy_from(const void* source, std::size_t bytes) const {
    check(cudaMemcpyAsync(in, source, bytes, cudaMemcpyDefault, stream));
  }
  void upload(std::size_t bytes) const { copy_from(host_in, bytes); }
  void download(std::size_t bytes) const {
    check(cudaMemcpyAsync(host_out, out, bytes, cudaMemcpyDefault, second));
  }
  void read_from(const void* source, std::size_t bytes) const {
    const auto blocks = static_cast<unsigned>(bytes / sizeof(uint4) / block_threads);
    copy_by_loads<<<std::max(blocks, 1U), block_threads, 0, stream>>>(
        static_cast<const uint4*>(source), static_cast<uint4*>(in));
  }
};

/// Returns `amount`, in billions, over the seconds that `issue(amount)` takes on the cards beyond
/// those of `issue(amount / 4096)`.
double rate(const std::vector<card>& cards, std::size_t amount,
            const std::function<void(std::size_t)>& issue) {
  const auto seconds = [&](std::size_t n) {
    return least_of([&] {
      cards[0].select();
      return seconds_of([&] {
        issue(n);
        for (const card& c : cards)
          c.wait();
      });
    });
  };
  const double whole = seconds(amount);
  return 1e-9 * static_cast<double>(amount) / std::max(whole - seconds(amount / 4096), whole / 2);
}

/// Returns the microseconds of a small copy to a card. The copies queue behind a long upload, so
/// that the time to issue them does not count.
double copy_latency(const card& to, const card& from) {
  constexpr int copies = 32;
  to.select();
  cudaEvent_t start = nullptr, end = nullptr;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&end));
  const double least = least_of(
      [&] {
        to.upload(link_bytes);
        check(cudaEventRecord(start, to.stream));
        for (int i = 0; i < copies; ++i)
          to.copy_from(from.out, 16);
        check(cudaEventRecord(end, to.stream));
        to.wait();
        float milliseconds = 0;
        check(cudaEventElapsedTime(&milliseconds, start, end));
        return 1e3 * milliseconds / copies;
      },
      2);
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(end));
  return least;
}

card_figures measure_card(const card& c) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, c.ordinal));
    return value;
  };
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, c.ordinal));
  card_figures f;
  f.name = properties.name;
  f.memory = properties.totalGlobalMem;
  f.generation = properties.major;
  f.has_watchdog = attribute(cudaDevAttrKernelExecTimeout) != 0;
  f.is_integrated = attribute(cudaDevAttrIntegrated) != 0;
  f.has_concurrent_managed = attribute(cudaDevAttrConcurrentManagedAccess) != 0;

  constexpr std::size_t block_flops = 2 * multiply_adds * block_threads;
  const auto compute = [&](std::size_t flops) {
    multiply_and_add<<<static_cast<unsigned>(flops / block_flops), block_threads, 0, c.stream>>>(
        0.5F, static_cast<float*>(c.in));
  };
  // This takes long enough to wake a card from its idle clocks.
  f.tflops = rate({c}, block_flops << 22, compute) / 1e3;
  f.bandwidth = 2 * rate({c}, memory_bytes, [&](std::size_t n) { c.copy_from(c.out, n); });
  f.upload = rate({c}, link_bytes, [&](std::size_t n) { c.upload(n); });
  f.download = rate({c}, link_bytes, [&](std::size_t n) { c.download(n); });
  f.both_ways = 2 * rate({c}, link_bytes, [&](std::size_t n) {
                  c.upload(n);
                  c.download(n);
                });
  f.kernel_read = rate({c}, link_bytes, [&](std::size_t n) { c.read_from(c.host_in, n); });
  return f;
}

/// Returns the cards' total rate, when each has bytes in proportion to its own rate.
double rate_together(const std::vector<card>& cards, const machine_figures& m, bool downloads) {
  const auto own = [&](const card& c) {
    return m.cards[static_cast<std::size_t>(c.ordinal)].upload;
  };
  double fastest = 0, sum = 0;
  for (const card& c : cards) {
    fastest = std::max(fastest, own(c));
    sum += own(c);
  }
  const auto issue = [&](std::size_t n) {
    for (const card& c : cards) {
      const auto bytes = static_cast<std::size_t>(own(c) / fastest * static_cast<double>(n));
      c.select();
      c.upload(bytes);
      if (downloads) c.download(bytes);
    }
  };
  return (downloads ? 2 : 1) * sum / fastest * rate(cards, link_bytes, issue);
}

/// Doubles the threads that copy pinned memory until that gains no more.
void measure_host_memory(machine_figures& m) {
  constexpr std::size_t most_threads = 64;
  char* block = nullptr;
  check(cudaMallocHost(&block, 2 * memory_bytes));
  const auto seconds = [&](std::size_t threads, std::size_t each) {
    return seconds_on_threads(threads, [&](std::size_t i) {
      std::memcpy(block + memory_bytes + i * each, block + i * each, each);
    });
  };
  // A rig without `host_memory` copies a mebibyte in no time.
  const bool takes_time = seconds(1, std::size_t{1} << 20) > 1e-6;
  for (std::size_t threads = 1; takes_time && threads <= most_threads; threads *= 2) {
    const double reached = 2e-9 * static_cast<double>(memory_bytes) /
                           least_of([&] { return seconds(threads, memory_bytes / threads); });
    if (reached < 1.02 * m.host_copies && threads > 4) break;
    if (reached <= m.host_copies) continue;
    m.host_copies = reached;
    m.host_threads = threads;
  }
  check(cudaFreeHost(block));
}

void measure_calls(const std::vector<card>& cards, machine_figures& m) {
  constexpr int calls = 100; // They fit in a stream's queue.
  const auto microseconds = [&](std::size_t threads, const std::function<void(const card&)>& call) {
    return least_of([&] {
      const double seconds = seconds_on_threads(threads, [&](std::size_t i) {
        cards[i].select();
        for (int k = 0; k < calls; ++k)
          call(cards[i]);
        check(cudaGetLastError());
      });
      for (std::size_t i = 0; i < threads; ++i)
        cards[i].wait();
      return 1e6 * seconds / calls;
    });
  };
  cudaEvent_t event = nullptr;
  cards[0].select();
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  m.launch_call = microseconds(1, &card::launch);
  m.copy_call = microseconds(1, [](const card& c) { c.download(16); });
  m.event_call = microseconds(1, [&](const card& c) { check(cudaEventRecord(event, c.stream)); });
  m.launch_and_wait = microseconds(1, [](const card& c) {
    c.launch();
    check(cudaStreamSynchronize(c.stream));
  });
  check(cudaEventDestroy(event));
  if (cards.size() > 1) m.two_threads_slowdown = microseconds(2, &card::launch) / m.launch_call;
}

/// Enables one card's access to another, and tests that a copy then arrives.
peer_access connect(const card& to, const card& from) {
  constexpr double most_seconds = 5;
  int can = 0;
  check(cudaDeviceCanAccessPeer(&can, to.ordinal, from.ordinal));
  if (can == 0) return peer_access::none;
  const int sent = 1 + 256 * to.ordinal + from.ordinal;
  from.select();
  check(cudaMemcpyAsync(from.sample, &sent, sizeof sent, cudaMemcpyDefault, from.stream));
  from.wait();
  to.select();
  if (cudaDeviceEnablePeerAccess(from.ordinal, 0) != cudaSuccess) {
    static_cast<void>(cudaGetLastError()); // Some machines allow only eight peers.
    return peer_access::none;
  }
  check(cudaMemcpyAsync(to.sample, from.sample, sizeof sent, cudaMemcpyDefault, to.stream));
  const steady::time_point start = steady::now();
  while (cudaStreamQuery(to.stream) == cudaErrorNotReady) {
    if (seconds_since(start) > most_seconds) return peer_access::hang;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  int arrived = 0;
  check(cudaMemcpyAsync(&arrived, to.sample, sizeof sent, cudaMemcpyDefault, to.stream));
  to.wait();
  return arrived == sent ? peer_access::all : peer_access::corrupt;
}

/// Stops at the first link that is broken.
void measure_peers(const std::vector<card>& cards, machine_figures& m) {
  for (std::size_t a = 0; a < cards.size(); ++a)
    for (std::size_t b = 0; b < cards.size(); ++b) {
      const card &to = cards[a], &from = cards[b];
      const peer_access access = a == b ? peer_access::none : connect(to, from);
      if (access == peer_access::none) continue;
      m.peers = access;
      if (access != peer_access::all) return;
      m.cards[a].from[b] = {
          rate({to}, link_bytes, [&](std::size_t n) { to.copy_from(from.out, n); }),
          rate({to}, link_bytes, [&](std::size_t n) { to.read_from(from.out, n); }),
          copy_latency(to, from)};
    }
}

machine_figures measure() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  std::vector<card> cards;
  machine_figures m;
  for (int ordinal = 0; ordinal < count; ++ordinal)
    m.cards.push_back(measure_card(cards.emplace_back(ordinal)));
  for (std::size_t a = 0; a < cards.size(); ++a) {
    m.cards[a].from.resize(cards.size());
    m.cards[a].beside.resize(cards.size());
    for (std::size_t b = 0; b < a; ++b)
      m.cards[a].beside[b] = m.cards[b].beside[a] = rate_together({cards[a], cards[b]}, m, false);
  }
  m.all_links = rate_together(cards, m, true);
  measure_host_memory(m);
  measure_calls(cards, m);
  if (count == 1) return m;
  m.staged_copy =
      rate({cards[1]}, link_bytes, [&](std::size_t n) { cards[1].copy_from(cards[0].out, n); });
  m.staged_latency = copy_latency(cards[1], cards[0]);
  measure_peers(cards, m);
  return m;
}

} // namespace survey

int main() {
  const survey::machine_figures machine = survey::measure();
  survey::print(machine);
  std::printf("rig: %s\n", survey::description(machine).c_str());
  survey::stop(0);
}

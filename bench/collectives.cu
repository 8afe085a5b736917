// all_reduce beside each of its ways, plain copies by hand, and NCCL.
#include "harness.hpp"
#include "ring.hpp"

#include <iterator>
#include <sstream>

namespace bench {

using yoke::detail::way_names;

/// The sizes from 1 KiB to 256 MiB, or the bytes in BENCH_SIZES.
std::vector<std::size_t> sizes() {
  const char* const given = std::getenv("BENCH_SIZES");
  std::istringstream words(given != nullptr ? given : "1024 65536 1048576 16777216 268435456");
  return {std::istream_iterator<std::size_t>(words), {}};
}

/// The mean of calls that are issued back to back, as nccl-tests takes it. Large calls hardly
/// overlap, so fewer of them do.
double back_to_back(stopwatch& time, std::size_t bytes, const std::function<void()>& call,
                    const std::function<void()>& wait) {
  const int calls = bytes <= 1 << 20 ? 20 : bytes <= 16 << 20 ? 4 : 1;
  return time([&] {
           for (int i = 0; i < calls; ++i)
             call();
           wait();
         }) /
         calls;
}

/// all_reduce of one buffer, in a pool of its own.
struct all_reducer {
  stopwatch& time;
  std::size_t bytes;
  yoke::device_pool<> pool{};
  yoke::replicated<float> g{pool, bytes / sizeof(float), yoke::no_init};
  double seconds = 0, calls = 0; ///< Of all rounds so far.

  all_reducer(stopwatch& clock, std::size_t size) : time(clock), bytes(size) {
    // This tests the links and loads the kernel, which is done once whatever the size.
    yoke::replicated<float> other(pool, 128);
    yoke::all_reduce(pool, other, std::plus{});
    pool.wait();
  }

  void call() {
    yoke::all_reduce(pool, g, std::plus{});
    ++calls;
  }

  double round() {
    const double before = calls;
    const double mean = back_to_back(time, bytes, [&] { call(); }, [&] { pool.wait(); });
    seconds += mean * (calls - before);
    return mean;
  }

  /// Returns the lesser time of two rounds, after that many calls that are each waited for.
  double after(int single_calls) {
    for (int i = 0; i < single_calls; ++i)
      time(pool, [&] { call(); });
    return std::min(round(), round());
  }
};

__global__ void add_rows(float* sum, const float* rows, std::size_t others, std::size_t n) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float total = sum[i];
  for (std::size_t row = 0; row < others; ++row)
    total += rows[row * n + i];
  sum[i] = total;
}

/// Each card copies its slice from the others and adds it up, and then copies theirs. The driver
/// stages the copies where there is no peer access.
double plain_copies(stopwatch& time, std::size_t bytes) {
  by_hand hand(time, bytes / sizeof(float));
  const std::size_t n = hand.cards.size(), slice = bytes / sizeof(float) / n / 32 * 32;
  hand.each([&](card& c) {
    for (const card& other : hand.cards)
      if (&other != &c && cudaDeviceEnablePeerAccess(other.ordinal, 0) != cudaSuccess)
        static_cast<void>(cudaGetLastError());
  });
  const auto from_each_other = [&](auto work) {
    hand.each([](card& c) { check(cudaEventRecord(c.event, c.stream)); });
    hand.each([&](card& c) {
      for (std::size_t k = 1; k < n; ++k) {
        const card& other = hand.cards[(c.ordinal + k) % n];
        check(cudaStreamWaitEvent(c.stream, other.event));
        work(c, other, k);
      }
    });
  };
  const auto pull = [&](card& c, float* to, const card& other, std::size_t owner) {
    check(cudaMemcpyPeerAsync(to, c.ordinal, other.in + owner * slice, other.ordinal,
                              slice * sizeof(float), c.stream));
  };
  const auto call = [&] {
    from_each_other([&](card& c, const card& other, std::size_t k) {
      pull(c, c.out + (k - 1) * slice, other, c.ordinal);
      if (k + 1 == n)
        add_rows<<<static_cast<unsigned>(slice / 256 + 1), 256, 0, c.stream>>>(
            c.in + c.ordinal * slice, c.out, n - 1, slice);
    });
    from_each_other([&](card& c, const card& other, std::size_t /*k*/) {
      pull(c, c.in + other.ordinal * slice, other, other.ordinal);
    });
  };
  call();
  hand.wait();
  return back_to_back(time, bytes, call, [&] { hand.wait(); });
}

/// Microseconds at each size: of the pool's choice, of each way when it is forced, and of plain
/// copies by hand. `trying` is the fraction that trials add to 200 calls. Past 1 MiB it counts only
/// the first 24 or 12 of them, in which every way has its first trial.
SCENARIO(collective, ways) {
  for (const std::size_t bytes : sizes()) {
    const std::string size = "_" + size_text(bytes);
    double warm = 0;
    {
      all_reducer chosen(time, bytes);
      const double first_calls = bytes <= 1 << 20 ? 200 : bytes <= 16 << 20 ? 24 : 12;
      while (chosen.calls < first_calls)
        chosen.round();
      const double spent = chosen.seconds;
      figures["chosen" + size] = 1e6 * (warm = chosen.after(0));
      figures["trying" + size] = (spent / warm - first_calls) / 200;
    }
    for (std::size_t way = 0; way < way_names.size(); ++way) {
      all_reducer one(time, bytes);
      yoke::detail::runtime_of(one.pool).prefer(static_cast<yoke::detail::reduction_way>(way));
      one.call(); // It may allocate staging memory, and then is not timed.
      if (one.pool.report().reductions.at(0).seconds == 0) one.call();
      const yoke::reduction_report first = one.pool.report().reductions.at(0);
      if (first.way != way_names[way]) continue;
      // Other rounds cannot make up for so much, so such a way is not timed further.
      const bool is_far_off = first.seconds > (bytes <= 1 << 20 ? 3 : 1.5) * warm;
      figures[first.way + size] =
          1e6 * (is_far_off ? first.seconds : one.after(bytes <= 16 << 20 ? 6 : 2));
    }
    if (bytes >= 1 << 20) figures["by hand" + size] = 1e6 * plain_copies(time, bytes);
  }
}

/// Microseconds at the sizes that nccl-tests are published for.
SCENARIO(collective, beside_nccl) {
  for (std::size_t bytes = 1 << 10; bytes <= 64 << 20; bytes *= 4) {
    figures["yoke_" + size_text(bytes)] = 1e6 * all_reducer(time, bytes).after(24);
    by_hand hand(time, bytes / sizeof(float));
    ring nccl(hand);
    for (int warm = 0; warm < 2; ++warm)
      figures["nccl_" + size_text(bytes)] =
          1e6 *
          back_to_back(
              time, bytes, [&] { nccl.all_reduce(bytes / sizeof(float)); }, [&] { hand.wait(); });
  }
}

} // namespace bench

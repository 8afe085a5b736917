// A sort merges while it exchanges only where links take time, so these rigs have slow ones.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

#include <atomic>
#include <climits>
#include <sstream>

namespace test::sort_waves {

struct by_tens_falling {
  __host__ __device__ bool operator()(int a, int b) const { return a / 10 > b / 10; }
};

/// Returns the number of merges that the devices ran during `sort`.
template <class Sort>
std::size_t merges_in(yoke::pool_base& pool, Sort sort) {
  pool.start_trace();
  sort();
  std::ostringstream trace;
  pool.write_trace(trace);
  const std::string text = trace.str();
  std::size_t count = 0;
  for (std::size_t at = 0; (at = text.find("sort: merge", at)) != std::string::npos; ++at)
    ++count;
  return count;
}

/// Sorts the keys with their positions as values, and returns the number of merges.
template <class K, class Less>
std::size_t check_stable_sort(yoke::pool_base& pool, const counts& cut, std::vector<K> v,
                              Less less) {
  std::vector<int> order(v.size());
  std::iota(order.begin(), order.end(), 0);
  yoke::sharded_vector<K> keys(pool, yoke::partition(cut));
  yoke::sharded_vector<int> values(pool, keys.partition());
  keys.assign(v);
  values.assign(order);
  const std::size_t merges =
      merges_in(pool, [&] { yoke::stable_sort_by_key(pool, keys, values, less); });
  std::ranges::stable_sort(order, less, [&](int i) { return v[static_cast<std::size_t>(i)]; });
  std::ranges::stable_sort(v, less);
  CHECK(keys.to_host() == v);
  CHECK(values.to_host() == order);
  return merges;
}

TEST_CASE("a sort in waves is stable") {
  for (const std::string peers : {"", " p2p=none"}) {
    if (!on_rig("4xt4:link=0.05 simulated" + peers)) continue;
    dice random(14);
    for (const counts& cut : std::vector<counts>{
             {9000, 4000}, {7000, 0, 5000}, {3, 9000, 2000}, {9000, 7001, 1, 8000}}) {
      CAPTURE(yoke::partition(cut));
      yoke::device_pool pool(options(cut.size()));
      std::vector<int> v(sum_of(cut));
      std::ranges::generate(v, [&] { return static_cast<int>(random.below(300)); });
      CHECK(check_stable_sort(pool, cut, v, std::less{}) > cut.size());
      CHECK(check_stable_sort(pool, cut, v, by_tens_falling{}) > cut.size());
      // One radix pass leaves the elements in the spare, so the waves arrive in the vectors.
      const std::vector<std::uint8_t> bytes(v.begin(), v.end());
      CHECK(check_stable_sort(pool, cut, bytes, std::less{}) > cut.size());
      std::iota(v.rbegin(), v.rend(), 0); // Every element changes places.
      CHECK(check_stable_sort(pool, cut, v, std::less{}) > cut.size());
      std::iota(v.begin(), v.end(), 0); // None does.
      check_stable_sort(pool, cut, v, std::less{});
    }
  }
}

/// Refuses every allocation after so many.
struct tiring_resource {
  std::atomic<int> left{INT_MAX};

  void* allocate(cudaStream_t stream, std::size_t bytes, std::size_t /*alignment*/) {
    void* block = nullptr;
    return left-- > 0 && cudaMallocAsync(&block, bytes, stream) == cudaSuccess ? block : nullptr;
  }
  static void deallocate(cudaStream_t stream, void* block, std::size_t, std::size_t) {
    cudaFreeAsync(block, stream);
  }
};

TEST_CASE("a sort that is refused memory at any step keeps its pairs together") {
  if (!on_rig("3xt4") && !on_rig("3xt4:link=0.05 simulated")) return;
  const std::vector<int> v = dice(4).values(15'000, 0, 1'000'000);
  std::vector<int> ids(v.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::array<tiring_resource, 3> resources;
  yoke::pool_options given = options(3);
  given.memory_resource = [&](const yoke::device_info& gpu) -> yoke::memory_resource {
    return &resources.at(static_cast<std::size_t>(gpu.ordinal));
  };
  int step = 0;
  for (bool was_refused = true; was_refused; ++step) {
    CAPTURE(step);
    yoke::device_pool<yoke::equal_split> pool(given);
    std::vector<int> keys = v;
    yoke::sharded_vector values(pool, ids);
    resources[1].left = step;
    was_refused = has(
        message_of<yoke::capacity_error>([&] { yoke::sort_by_key(pool, keys, values); }), "yoke:");
    resources[1].left = INT_MAX;
    std::vector<int> found = values.to_host();
    CHECK(std::ranges::equal(keys, found, {}, {}, [&](int i) { return v[std::size_t(i)]; }));
    std::ranges::sort(found);
    CHECK(found == ids);
  }
  CHECK(step > 3);
}

TEST_CASE("a sort with no room for a wave exchanges everything first") {
  if (!on_rig("2xt4:link=0.05 simulated")) return;
  std::vector<int> v = dice(3).values(100'000), sorted = v;
  std::ranges::sort(sorted);
  const auto merges_within = [&](std::size_t limit) {
    yoke::device_pool<yoke::equal_split> pool(options(2, limit));
    yoke::sharded_vector x(pool, v);
    const std::size_t merges = merges_in(pool, [&] { yoke::sort(pool, x); });
    CHECK(x.to_host() == sorted);
    return merges;
  };
  CHECK(merges_within(4 * mib) > 2);
  CHECK(merges_within(560'000) == 2);
}

} // namespace test::sort_waves

// Shards whose sizes in bytes or in items do not fit in 32 bits.
//
// Inputs are written and results are checked on the device, by kernels that use neither yoke's
// algorithms nor CUB. Every element has a closed form.
#include "support.hpp"

namespace test::hardware {

template <class Formula>
__global__ void write_formula(cuda::std::span<int> data, std::size_t first, Formula formula) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < data.size();
       i += stride)
    data[i] = static_cast<int>(formula(first + i));
}

template <class Formula>
__global__ void flag_mismatch(cuda::std::span<const int> data, std::size_t first, Formula formula,
                              std::size_t* wrong) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < data.size();
       i += stride)
    if (data[i] != static_cast<int>(formula(first + i))) *wrong = first + i;
}

unsigned blocks_for(std::size_t n) {
  return static_cast<unsigned>(std::min<std::size_t>(n / 256 + 1, 8192));
}

void throw_if_launch_failed() {
  if (const cudaError_t code = cudaGetLastError(); code != cudaSuccess)
    throw std::runtime_error(cudaGetErrorString(code));
}

/// Sets element i to `formula(i)`. In a replicated buffer, every copy starts at i = 0.
template <class Data, class Formula>
void write(yoke::pool_base& pool, Data& x, const yoke::partition& cut, Formula formula) {
  constexpr bool is_replicated = std::is_same_v<Data, yoke::replicated<int>>;
  pool.run(cut, [&](yoke::shard& s) {
    write_formula<<<blocks_for(s.size()), 256, 0, s.stream()>>>(
        x.on(s), is_replicated ? 0 : s.begin(), formula);
    throw_if_launch_failed();
  });
}

constexpr std::size_t nowhere = SIZE_MAX;

/// Returns the index of some element that is not `formula(i)`, or `nowhere`.
template <class Data, class Formula>
std::size_t mismatch(yoke::pool_base& pool, const Data& x, const yoke::partition& cut,
                     Formula formula) {
  constexpr bool is_replicated = std::is_same_v<Data, yoke::replicated<int>>;
  yoke::replicated<std::size_t> wrong(pool, counts{nowhere});
  pool.run(cut, [&](yoke::shard& s) {
    flag_mismatch<<<blocks_for(s.size()), 256, 0, s.stream()>>>(
        x.on(s), is_replicated ? 0 : s.begin(), formula, wrong.on(s).data());
    throw_if_launch_failed();
  });
  std::size_t first = nowhere;
  for (std::size_t d = 0; d < pool.size(); ++d)
    first = std::min(first, wrong.to_host(d)[0]);
  return first;
}

/// `scale` at every third index and 0 elsewhere. No power of two is a multiple of that period, so
/// an index that wraps finds another value.
struct every_third {
  std::size_t scale = 1;
  __host__ __device__ std::size_t operator()(std::size_t i) const { return i % 3 == 0 ? scale : 0; }
};

/// (start + i) / divisor, or (start - i) / divisor if it falls.
struct ramp {
  std::size_t start, divisor;
  bool falls = false;
  __host__ __device__ std::size_t operator()(std::size_t i) const {
    return (falls ? start - i : start + i) / divisor;
  }
};

/// Odd numbers that differ from their neighbours, from the `skipped`th on. The first is `head`.
struct odd_numbers {
  std::size_t head = 1, skipped = 0;
  __host__ __device__ std::size_t operator()(std::size_t i) const {
    return i + skipped == 0 ? head : 2 * ((i + skipped) % 1'000'003) + 1;
  }
};

/// What next_minus_previous makes of `n` odd_numbers with periodic edges.
struct odd_differences {
  std::size_t n;
  __host__ __device__ std::size_t operator()(std::size_t i) const {
    return odd_numbers{}((i + 1) % n) - odd_numbers{}((i + n - 1) % n);
  }
};

/// Ones, but for a 0 at `low` and a 2 at `high`.
struct two_spikes {
  std::size_t low, high;
  __host__ __device__ std::size_t operator()(std::size_t i) const {
    return i == low ? 0 : i == high ? 2 : 1;
  }
};

/// A user's comparator, which takes CUB's merge sort where std::less takes its radix sort.
struct is_smaller {
  __host__ __device__ bool operator()(int a, int b) const { return a < b; }
};

void check_maps_and_scans(yoke::pool_base& pool, const yoke::partition& cut) {
  const std::size_t n = cut.total();
  yoke::sharded_vector<int> x(pool, cut), y(pool, cut);
  write(pool, x, cut, every_third{});
  yoke::transform(pool, x, y, twice{});
  CHECK_MESSAGE(mismatch(pool, y, cut, every_third{2}) == nowhere, "transform");
  CHECK(yoke::reduce(pool, x) == static_cast<int>((n + 2) / 3));
  yoke::inclusive_scan(pool, x, y);
  CHECK_MESSAGE(mismatch(pool, y, cut, ramp{3, 3}) == nowhere, "inclusive_scan");
  yoke::exclusive_scan(pool, x, y, 5);
  CHECK_MESSAGE(mismatch(pool, y, cut, ramp{2 + 5 * 3, 3}) == nowhere, "exclusive_scan");

  write(pool, x, cut, odd_numbers{});
  yoke::stencil(pool, x, y, 1, yoke::edges::periodic, next_minus_previous{});
  CHECK_MESSAGE(mismatch(pool, y, cut, odd_differences{n}) == nowhere, "stencil");

  const two_spikes spikes{cut.counts()[0] - 2, cut.counts()[0] - 1};
  write(pool, x, cut, spikes);
  CHECK(yoke::min_element(pool, x) == spikes.low);
  CHECK(yoke::max_element(pool, x) == spikes.high);
  CHECK(yoke::histogram_even(pool, x, 3, 0, 3) == std::vector<std::uint64_t>{1, n - 2, 1});
}

/// Both calls drop only the first element, so that their outputs are as large as their inputs.
void check_compactions(yoke::pool_base& pool, const yoke::partition& cut) {
  yoke::sharded_vector<int> x(pool, cut);
  for (const bool is_unique : {false, true}) {
    CAPTURE(is_unique);
    write(pool, x, cut, odd_numbers{is_unique ? 3U : 0U});
    const auto kept = is_unique ? yoke::unique(pool, x) : yoke::copy_if(pool, x, is_odd{});
    CHECK(kept.size() == cut.total() - 1);
    CHECK(mismatch(pool, kept, kept.partition(), odd_numbers{.skipped = 1}) == nowhere);
  }
}

void check_sorts(yoke::pool_base& pool, const yoke::partition& cut) {
  yoke::sharded_vector<int> x(pool, cut);
  for (const bool has_comparator : {false, true}) {
    CAPTURE(has_comparator);
    write(pool, x, cut, ramp{cut.total() - 1, 3, true});
    has_comparator ? yoke::sort(pool, x, is_smaller{}) : yoke::sort(pool, x);
    CHECK(mismatch(pool, x, cut, ramp{0, 3}) == nowhere);
  }
}

void check_redistribute(yoke::pool_base& pool, const yoke::partition& cut) {
  const yoke::partition reversed(counts(cut.counts().rbegin(), cut.counts().rend()));
  yoke::sharded_vector<int> x(pool, cut);
  write(pool, x, cut, odd_numbers{});
  yoke::redistribute(pool, x, reversed);
  CHECK_MESSAGE(mismatch(pool, x, reversed, odd_numbers{}) == nowhere, "redistribute");
}

void check_all_reduce(yoke::pool_base& pool, std::size_t n) {
  const yoke::partition copies(counts(pool.size(), n));
  yoke::replicated<int> g(pool, n);
  write(pool, g, copies, every_third{});
  yoke::all_reduce(pool, g, std::plus{});
  CHECK_MESSAGE(mismatch(pool, g, copies, every_third{pool.size()}) == nowhere, "all_reduce");
}

/// Puts `large` ints on the first device, and a few on any other, so that the paths between
/// devices run too. With --small, the first device has `small` ints.
void check_large_shard(const char* devices, std::size_t large, std::size_t small) {
  const std::size_t n = sized(large, small), needed = n * sizeof(int) / 4 * 9;
  yoke::device_pool pool({.devices = devices});
  if (const std::size_t available = pool.devices()[0].available_memory; available < needed)
    return skip("it needs " + printed(needed / mib) + " MiB on a device, which has " +
                printed(available / mib));
  counts sizes(pool.size(), 1001);
  sizes[0] = n;
  const yoke::partition cut(sizes);
  check_maps_and_scans(pool, cut);
  check_compactions(pool, cut);
  check_sorts(pool, cut);
  if (pool.size() == 1) return;
  check_redistribute(pool, cut);
  check_all_reduce(pool, n);
}

constexpr std::size_t two_30 = std::size_t{1} << 30, two_31 = std::size_t{1} << 31;

TEST_CASE("a shard over 4 GiB on 0") { check_large_shard("0", two_30 + 70'001, 2049); }
TEST_CASE("a shard over 4 GiB on 0,0") { check_large_shard("0,0", two_30 + 70'001, 2049); }
TEST_CASE("a shard just under 2^31 items on 0") { check_large_shard("0", two_31 - 5, 4091); }
TEST_CASE("a shard just under 2^31 items on 0,0") { check_large_shard("0,0", two_31 - 5, 4091); }
TEST_CASE("a shard just over 2^31 items on 0") { check_large_shard("0", two_31 + 5, 4101); }
TEST_CASE("a shard just over 2^31 items on 0,0") { check_large_shard("0,0", two_31 + 5, 4101); }

// A race between the kernels of CUB's merge sort shows only now and then, and only when the keys
// are in no order.
TEST_CASE("a sort with a user's comparator is right every time") {
  yoke::device_pool pool({.devices = "0"});
  dice random(12);
  for (std::size_t round = sized(60, 1); round > 0; --round) {
    std::vector<int> values = random.values(1 + random.below(sized(2 * mib, 5000)), 0, 1 << 30);
    yoke::sharded_vector<int> x(pool, values);
    yoke::sort(pool, x, is_smaller{});
    std::ranges::sort(values);
    CHECK(std::ranges::equal(x.to_host(), values));
  }
}

} // namespace test::hardware

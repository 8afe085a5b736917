// Short calls and a conjugate-gradient iteration, each written twice: as a loop over cudaSetDevice
// that stages through pinned memory, and with yoke. A test counts their calls, and a benchmark
// times them.
#pragma once

#include <yoke/yoke.hpp>

#include <cub/device/device_for.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_transform.cuh>

#include <array>
#include <functional>
#include <stdexcept>
#include <vector>

namespace twins {

inline void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

struct halve {
  __host__ __device__ float operator()(float v) const { return v / 2; }
};

static __global__ void increment(float* values, std::size_t n) {
  if (const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < n) ++values[i];
}

inline void launch_increment(float* values, std::size_t n, cudaStream_t stream) {
  increment<<<static_cast<unsigned>(n / 256 + 1), 256, 0, stream>>>(values, n);
}

/// A row of the matrix, which has 3 on its diagonal and -1 beside it.
__host__ __device__ inline float product(float left, float centre, float right, std::size_t i,
                                         std::size_t n) {
  return 3 * centre - (i > 0 ? left : 0) - (i + 1 < n ? right : 0);
}

/// Every vector starts as ones, but for x, which starts as zeros.
class by_hand {
public:
  /// If it is set, it calls `work(index)` for every card, on a thread that has that card current.
  std::function<void(const std::function<void(std::size_t)>& work)> on_threads;

  explicit by_hand(const yoke::partition& split)
      : cards_(split.counts().size()), n_(split.total()) {
    check(cudaMallocHost(&pinned_, 2 * slots * cards_.size() * sizeof(float)));
    for (std::size_t d = 0; d < cards_.size(); ++d) {
      card& c = cards_[d] = {.index = d, .first = split.offset(d), .n = split.counts()[d]};
      check(cudaSetDevice(static_cast<int>(d)));
      check(cudaStreamCreateWithFlags(&c.stream, cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&c.posted, cudaEventDisableTiming));
      const std::size_t stride = c.n / 64 * 64 + 128; // It leaves room for ghost cells.
      check(cudaMalloc(&c.block, 5 * stride * sizeof(float) + temp_bytes));
      c.scalars = c.block, c.x = c.block + 64, c.r = c.x + stride, c.p = c.r + stride,
      c.q = c.p + stride;
      c.temp = c.q + stride;
      const std::vector<float> ones(c.n, 1), scalars{static_cast<float>(n_), 0, 0, 1};
      check(cudaMemset(c.x, 0, c.n * sizeof(float)));
      for (float* v : {c.r, c.p, c.q})
        check(cudaMemcpy(v, ones.data(), c.n * sizeof(float), cudaMemcpyDefault));
      check(cudaMemcpy(c.scalars, scalars.data(), 4 * sizeof(float), cudaMemcpyDefault));
      check(cudaDeviceSynchronize());
    }
  }
  by_hand(const by_hand&) = delete;
  by_hand& operator=(const by_hand&) = delete;
  ~by_hand() {
    for (const card& c : cards_)
      cudaStreamSynchronize(c.stream);
    for (const card& c : cards_) {
      cudaFree(c.block);
      cudaEventDestroy(c.posted);
      cudaStreamDestroy(c.stream);
    }
    cudaFreeHost(pinned_);
    cudaSetDevice(0);
  }

  void wait() {
    for (const card& c : cards_)
      check(cudaStreamSynchronize(c.stream));
    check(cudaSetDevice(0));
  }

  void transform() {
    each([](card& c) { check(cub::DeviceTransform::Transform(c.p, c.q, c.n, halve{}, c.stream)); });
  }

  void run() {
    each([](card& c) { launch_increment(c.q, c.n, c.stream); });
  }

  float reduce() {
    float* const sums = next_slots();
    each([&](card& c) {
      std::size_t bytes = temp_bytes;
      check(cub::DeviceReduce::Sum(c.temp, bytes, c.x, c.scalars + 4, c.n, c.stream));
      copy(c, sums + c.index, c.scalars + 4);
    });
    float sum = 0;
    for (const card& c : cards_) {
      check(cudaStreamSynchronize(c.stream));
      sum += sums[c.index];
    }
    return sum;
  }

  void stencil() {
    float* const ends = next_slots();
    if (cards_.size() > 1)
      each([&](card& c) {
        if (c.index > 0) copy(c, ends + 2 * c.index, c.p);
        if (c.index + 1 < cards_.size()) copy(c, ends + 2 * c.index + 1, c.p + c.n - 1);
        check(cudaEventRecord(c.posted, c.stream));
      });
    each([&](card& c) {
      if (c.index > 0) fetch(c, c.p - 1, cards_[c.index - 1], ends + 2 * c.index - 1);
      if (c.index + 1 < cards_.size())
        fetch(c, c.p + c.n, cards_[c.index + 1], ends + 2 * c.index + 2);
      check(cub::DeviceFor::Bulk(c.n, multiply{c.p, c.q, c.first, n_}, c.stream));
    });
  }

  void all_reduce() {
    sum_over_cards(3, [&](card& c, float* to) {
      if (to != c.scalars + 3) copy(c, to, c.scalars + 3);
    });
  }

  void iterate() {
    stencil();
    dot(2, &card::p, &card::q);
    each([&](card& c) {
      check(cub::DeviceFor::Bulk(c.n, descend{c.x, c.r, c.p, c.q, c.scalars + old_, c.scalars + 2},
                                 c.stream));
    });
    dot(1 - old_, &card::r, &card::r);
    each([&](card& c) {
      check(cub::DeviceFor::Bulk(c.n, turn{c.p, c.r, c.scalars + 1 - old_, c.scalars + old_},
                                 c.stream));
    });
    old_ = 1 - old_;
  }

  struct multiply {
    const float* p;
    float* q;
    std::size_t first, n;
    __device__ void operator()(std::size_t i) const {
      q[i] = product(*(p + i - 1), p[i], p[i + 1], first + i, n);
    }
  };
  struct term {
    const float *a, *b;
    __device__ float operator()(std::size_t i) const { return a[i] * b[i]; }
  };
  struct descend {
    float *x, *r;
    const float *p, *q, *rr, *pq;
    __device__ void operator()(std::size_t i) const {
      const float alpha = *rr / *pq;
      x[i] += alpha * p[i];
      r[i] -= alpha * q[i];
    }
  };
  struct turn {
    float* p;
    const float *r, *next, *rr;
    __device__ void operator()(std::size_t i) const { p[i] = r[i] + *next / *rr * p[i]; }
  };

private:
  static constexpr std::size_t temp_bytes = 1 << 16, slots = 2;

  struct card {
    std::size_t index, first, n;
    cudaStream_t stream{};
    cudaEvent_t posted{};
    float *block{}, *scalars{}, *x{}, *r{}, *p{}, *q{}, *temp{};
  };

  std::vector<card> cards_;
  std::size_t n_, exchanges_ = 0, old_ = 0;
  float* pinned_ = nullptr;

  /// Calls `f` for cards [first, last).
  template <class F>
  void each(F f, std::size_t first = 0, std::size_t last = SIZE_MAX) {
    if (on_threads)
      return on_threads([&](std::size_t d) {
        if (d >= first && d < last) f(cards_[d]);
      });
    for (std::size_t d = first; d < std::min(last, cards_.size()); ++d) {
      check(cudaSetDevice(static_cast<int>(d)));
      f(cards_[d]);
    }
  }

  float* next_slots() { return pinned_ + exchanges_++ % 2 * slots * cards_.size(); }

  static void copy(const card& c, float* to, const float* from) {
    check(cudaMemcpyAsync(to, from, sizeof(float), cudaMemcpyDefault, c.stream));
  }

  static void fetch(const card& c, float* to, const card& sender, const float* from) {
    check(cudaStreamWaitEvent(c.stream, sender.posted));
    copy(c, to, from);
  }

  /// `write(card, to)` issues a card's term. Two cards each add the terms. Of more, the first does.
  template <class Write>
  void sum_over_cards(std::size_t scalar, Write write);

  void dot(std::size_t scalar, float* card::* a, float* card::* b) {
    sum_over_cards(scalar, [&](card& c, float* to) {
      std::size_t bytes = temp_bytes;
      check(cub::DeviceReduce::TransformReduce(
          c.temp, bytes, thrust::counting_iterator<std::size_t>(0), to, static_cast<int>(c.n),
          cuda::std::plus<>{}, term{c.*a, c.*b}, 0.0F, c.stream));
    });
  }
};

static __global__ void add_terms(const float* terms, std::size_t n, float* sum, float* for_others) {
  float total = 0;
  for (std::size_t i = 0; i < n; ++i)
    total += terms[i];
  *sum = total;
  if (for_others != nullptr) *for_others = total;
}

template <class Write>
void by_hand::sum_over_cards(std::size_t scalar, Write write) {
  const std::size_t n = cards_.size();
  if (n == 1 && scalar == 3) return;
  float* const terms = next_slots();
  each([&](card& c) {
    write(c, n == 1 ? c.scalars + scalar : terms + c.index);
    if (n > 1) check(cudaEventRecord(c.posted, c.stream));
  });
  if (n == 1) return;
  const auto add = [&](card& c) {
    for (const card& other : cards_)
      if (&other != &c) check(cudaStreamWaitEvent(c.stream, other.posted));
    add_terms<<<1, 1, 0, c.stream>>>(terms, n, c.scalars + scalar, n > 2 ? terms + n : nullptr);
    if (n > 2) check(cudaEventRecord(c.posted, c.stream));
  };
  each(add, 0, n > 2 ? 1 : 2);
  if (n > 2) each([&](card& c) { fetch(c, c.scalars + scalar, cards_[0], terms + n); }, 1);
}

class with_yoke {
public:
  using scalar = cuda::std::span<const float>;

  with_yoke(yoke::pool_base& pool, const yoke::partition& split)
      : pool_(pool), x_(pool, split), r_(pool, std::vector(split.total(), 1.0F), split),
        p_(pool, std::vector(split.total(), 1.0F), split),
        q_(pool, std::vector(split.total(), 1.0F), split),
        rr_(pool, std::array{static_cast<float>(split.total())}), next_(pool, 1), pq_(pool, 1),
        one_(pool, 1) {}

  void wait() { pool_.wait(); }
  void transform() { yoke::transform(pool_, p_, q_, halve{}); }
  void run() {
    pool_.run(q_.partition(),
              [&](yoke::shard& s) { launch_increment(q_.on(s).data(), s.size(), s.stream()); });
  }
  float reduce() { return yoke::reduce(pool_, x_); }
  void stencil() { yoke::stencil(pool_, p_, q_, 1, yoke::edges::clamped, multiply{p_.size()}); }
  void all_reduce() { yoke::all_reduce(pool_, one_, std::plus{}); }
  [[nodiscard]] const yoke::partition& partition() const { return x_.partition(); }
  bool rebalance() { return yoke::rebalance(pool_, x_, r_, p_, q_); }

  void iterate() {
    using namespace yoke::views;
    stencil();
    yoke::reduce_into(pool_, yoke::views::transform(zip(p_, q_), cuda::std::multiplies<float>{}),
                      pq_);
    yoke::for_each(pool_, zip(x_, r_, p_, q_, whole(rr_), whole(pq_)), descend{});
    yoke::reduce_into(pool_, yoke::views::transform(r_, square{}), next_);
    yoke::for_each(pool_, zip(p_, r_, whole(next_), whole(rr_)), turn{});
    std::swap(rr_, next_);
  }

  struct multiply {
    std::size_t n;
    __host__ __device__ float operator()(yoke::neighbours<float> p) const {
      return product(p[-1], p[0], p[1], p.index(), n);
    }
  };
  struct square {
    __host__ __device__ float operator()(float v) const { return v * v; }
  };
  struct descend {
    __host__ __device__ void operator()(float& x, float& r, float p, float q, scalar rr,
                                        scalar pq) const {
      const float alpha = rr[0] / pq[0];
      x += alpha * p;
      r -= alpha * q;
    }
  };
  struct turn {
    __host__ __device__ void operator()(float& p, float r, scalar next, scalar rr) const {
      p = r + next[0] / rr[0] * p;
    }
  };

private:
  yoke::pool_base& pool_;
  yoke::sharded_vector<float> x_, r_, p_, q_;
  yoke::replicated<float> rr_, next_, pq_, one_;
};

/// Calls `f(name, call)` for each pair, where `call(twin)` makes that call once.
template <class F>
void for_each_call(F f) {
  f("transform", [](auto& twin) { twin.transform(); });
  f("run", [](auto& twin) { twin.run(); });
  f("reduce", [](auto& twin) { twin.reduce(); });
  f("stencil", [](auto& twin) { twin.stencil(); });
  f("all_reduce", [](auto& twin) { twin.all_reduce(); });
  f("cg", [](auto& twin) { twin.iterate(); });
}

} // namespace twins

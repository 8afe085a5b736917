// Runs yoke's operations beside the same operations on the host.
#pragma once

#include "pools.hpp"

#include <functional>

namespace test {

struct next_minus_previous {
  __host__ __device__ int operator()(yoke::neighbours<int> x) const { return x[1] - x[-1]; }
};

/// A vector and a buffer on the devices, beside what they should hold. Each operation that gives a
/// result checks it, so a call that returns at all must be right.
class model {
public:
  static constexpr int operations = 14;

  /// The longest vector whose sums cannot overflow.
  static constexpr std::size_t most_items = 18'000;

  /// `items` must be a multiple of 6.
  model(yoke::pool_base& pool, std::uint64_t seed, std::size_t items = 600)
      : pool_(pool), random_(seed), v_(random_.values(items)), w_(random_.values(v_.size())),
        x_(pool, v_), g_(pool, w_) {}

  void apply(int operation) {
    CAPTURE(operation);
    const auto n = static_cast<int>(pool_.size());
    const auto times_devices = [n](int v) { return v * n; };
    switch (operation) {
    case 0:
      yoke::transform(pool_, x_, x_, twice{});
      std::ranges::transform(v_, v_.begin(), twice{});
      break;
    case 1: yoke::redistribute(pool_, x_, random_partition()); break;
    case 2:
      yoke::inclusive_scan(pool_, x_, x_);
      std::inclusive_scan(v_.begin(), v_.end(), v_.begin());
      break;
    case 3:
      yoke::sort(pool_, x_);
      std::ranges::sort(v_);
      break;
    case 4:
      yoke::all_reduce(pool_, g_, std::plus{});
      std::ranges::transform(w_, w_.begin(), times_devices);
      break;
    case 5:
      yoke::broadcast(pool_, g_, random_.below(pool_.size()));
      yoke::reduce_scatter(pool_, g_, x_, std::plus{});
      std::ranges::transform(w_, v_.begin(), times_devices);
      break;
    case 6:
      yoke::all_gather(pool_, x_, g_);
      w_ = v_;
      break;
    case 7: check_stencil(); break;
    case 8: check_compactions(); break;
    case 9: check_reductions(); break;
    case 10:
      CHECK(std::ranges::equal(yoke::reduce_to_host(pool_, g_, std::plus{}), w_, {}, {},
                               times_devices));
      break;
    case 11: yoke::rebalance(pool_, x_); break;
    case 12: CHECK(g_.to_host(random_.below(pool_.size())) == w_); break;
    default: CHECK(x_.to_host() == v_);
    }
    keep_small();
  }

private:
  yoke::pool_base& pool_;
  dice random_;
  std::vector<int> v_, w_;
  yoke::sharded_vector<int> x_;
  yoke::replicated<int> g_;

  yoke::partition random_partition() {
    counts cut(pool_.size());
    for (int part = 0; part < 6; ++part)
      cut[random_.below(cut.size())] += v_.size() / 6;
    return yoke::partition(cut);
  }

  /// So that nothing overflows.
  void keep_small() {
    const auto is_large = [](int v) { return std::abs(v) > 100'000; };
    if (std::ranges::any_of(v_, is_large)) {
      CHECK(x_.to_host() == v_);
      x_.assign(v_ = random_.values(v_.size()));
    }
    if (std::ranges::any_of(w_, is_large)) g_.assign(w_ = random_.values(v_.size()));
  }

  void check_stencil() {
    yoke::sharded_vector<int> y(pool_, x_.partition());
    yoke::stencil(pool_, x_, y, 1, yoke::edges::periodic, next_minus_previous{});
    std::vector<int> expected;
    for (std::size_t i = 0; i < v_.size(); ++i)
      expected.push_back(v_[(i + 1) % v_.size()] - v_[(i + v_.size() - 1) % v_.size()]);
    CHECK(y.to_host() == expected);
  }

  void check_compactions() {
    std::vector<int> odd, distinct;
    std::ranges::copy_if(v_, std::back_inserter(odd), is_odd{});
    std::ranges::unique_copy(v_, std::back_inserter(distinct));
    CHECK(yoke::copy_if(pool_, x_, is_odd{}).to_host() == odd);
    CHECK(yoke::unique(pool_, x_).to_host() == distinct);
    CHECK(sum_of(yoke::reduce_by_key(pool_, x_, x_).second.to_host()) == sum_of(v_));
  }

  void check_reductions() {
    CHECK(yoke::reduce(pool_, x_) == sum_of(v_));
    CHECK(yoke::reduce(pool_, w_) == sum_of(w_));
    CHECK(v_[yoke::max_element(pool_, x_)] == std::ranges::max(v_));
    CHECK(sum_of(yoke::histogram_even(pool_, x_, 4, -1'000'000, 1'000'000)) == v_.size());
    CHECK(yoke::reproducible_sum(pool_, std::vector<double>(v_.begin(), v_.end())) == sum_of(v_));
  }
};

/// Applies every operation of the model at least once.
inline void whole_job(yoke::pool_base& pool, std::size_t items = 600) {
  model m(pool, 1, items);
  for (const int operation : {0, 9, 2, 13, 3, 4, 7, 8, 5, 1, 6, 10, 11, 12, 13})
    m.apply(operation);
}

} // namespace test

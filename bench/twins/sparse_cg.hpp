// Conjugate gradient by hand. The host lists the remote elements that each card's rows name, and
// numbers their columns from the end of that card's own part of p. The scalars stay on the cards.
// The product is yoke's own kernel for rows, since the rig has no cuSPARSE.
#pragma once

#include "../../examples/inputs.hpp"
#include "cards.hpp"

#include <cub/device/device_for.cuh>

namespace bench::sparse {

struct products {
  const float *values, *p;
  const int* columns;
  std::size_t length;
  [[nodiscard]] __host__ __device__ std::size_t size() const { return length; }
  __host__ __device__ float operator[](std::size_t j) const { return values[j] * p[columns[j]]; }
};

struct row_at {
  const float *values, *p;
  const int *columns, *offsets;
  __host__ __device__ products operator()(std::size_t row) const {
    const int first = offsets[row];
    return {values + first, p, columns + first, static_cast<std::size_t>(offsets[row + 1] - first)};
  }
};

struct pack {
  const float* p;
  const int* wanted;
  float* outbox;
  __device__ void operator()(std::size_t i) const { outbox[i] = p[wanted[i]]; }
};

struct term {
  const float *a, *b;
  __device__ float operator()(std::size_t i) const { return a[i] * b[i]; }
};

struct descend {
  float *x, *r;
  const float *p, *q, *rr, *pq;
  __device__ float operator()(std::size_t i) const {
    const float alpha = *rr / *pq, left = r[i] - alpha * q[i];
    x[i] += alpha * p[i];
    r[i] = left;
    return left * left;
  }
};

struct turn {
  float* p;
  const float *r, *next, *rr;
  __device__ void operator()(std::size_t i) const { p[i] = r[i] + *next / *rr * p[i]; }
};

static __global__ void add_terms(const float* terms, std::size_t n, float* sum, float* for_others) {
  float total = 0;
  for (std::size_t i = 0; i < n; ++i)
    total += terms[i];
  *sum = total;
  if (for_others != nullptr) *for_others = total;
}

class by_hand : public cards {
public:
  std::size_t remote_elements = 0;

  by_hand(const sparse_matrix& a, const yoke::partition& rows) : shards_(count) {
    std::vector<std::vector<int>> wanted(count);
    each([&](std::size_t d) { shards_[d].n = rows.counts()[d], place_rows(a, rows, d, wanted); });
    each([&](std::size_t d) {
      shard& s = shards_[d];
      s.sent = wanted[d].size();
      s.wanted = allocate<int>(s.sent, wanted[d]);
      s.outbox = allocate<float>(s.sent);
      s.scalars = allocate<float>(3, std::vector(3, static_cast<float>(rows.total())));
      s.temp = allocate<char>(temp_bytes);
    });
  }

  void step() {
    each([&](std::size_t d) {
      const shard& s = shards_[d];
      if (s.sent > 0)
        check(cub::DeviceFor::Bulk(s.sent, pack{s.p, s.wanted, s.outbox}, streams[d]));
      for (const run& to : s.runs)
        copy(d, to.ghosts, s.outbox + to.first, to.n);
      record(d);
    });
    each_stream([&](std::size_t d) {
      for (std::size_t owner = 0; owner < count; ++owner)
        if (std::ranges::count(shards_[owner].runs, d, &run::reader) > 0) await(d, owner);
    });
    sum_over_cards(2, [&](std::size_t d, const shard& s) {
      const auto lanes = static_cast<unsigned>(
          std::bit_floor(std::clamp<std::size_t>(s.entries / s.n / 4, 1, 32)));
      const unsigned block_rows = s.entries / s.n > 1024 ? 1 : 256 / lanes;
      const auto all =
          thrust::make_transform_iterator(thrust::counting_iterator<std::size_t>(0), s.rows);
      yoke::detail::
          reduce_rows_kernel<<<static_cast<unsigned>(s.n / block_rows + 1), 256, 0, streams[d]>>>(
              s.n, all, lanes, block_rows, s.q, 0.0F, cuda::std::plus<>{});
      return term{s.p, s.q};
    });
    sum_over_cards(1 - old_, [&](std::size_t, const shard& s) {
      return descend{s.x, s.r, s.p, s.q, s.scalars + old_, s.scalars + 2};
    });
    each([&](std::size_t d) {
      const shard& s = shards_[d];
      check(cub::DeviceFor::Bulk(s.n, turn{s.p, s.r, s.scalars + 1 - old_, s.scalars + old_},
                                 streams[d]));
    });
    old_ = 1 - old_;
  }

  [[nodiscard]] float squared_residual() const {
    float rr = 0;
    wait();
    check(cudaMemcpy(&rr, shards_[0].scalars + old_, sizeof rr, cudaMemcpyDefault));
    return rr;
  }

private:
  static constexpr std::size_t temp_bytes = 1 << 16;

  /// A part of an outbox, and where it goes.
  struct run {
    std::size_t reader, first, n;
    float* ghosts;
  };

  struct shard {
    std::size_t n, entries, sent;
    row_at rows;
    float *x, *r, *p, *q, *scalars, *outbox;
    int* wanted;
    char* temp;
    std::vector<run> runs;
  };

  std::vector<shard> shards_;
  std::size_t old_ = 0, sums_ = 0;
  float* terms_ = allocate_pinned<float>(2 * (count + 1));

  void place_rows(const sparse_matrix& a, const yoke::partition& rows, std::size_t d,
                  std::vector<std::vector<int>>& wanted) {
    shard& s = shards_[d];
    const auto begin = static_cast<int>(rows.offset(d)), end = static_cast<int>(rows.offset(d + 1));
    std::vector<int> offsets(a.offsets.begin() + begin, a.offsets.begin() + end + 1), columns,
        ghosts;
    std::vector<float> values;
    for (const entry& e :
         std::span(a.entries.begin() + offsets.front(), a.entries.begin() + offsets.back())) {
      columns.push_back(e.column);
      values.push_back(e.value);
      if (e.column < begin || e.column >= end) ghosts.push_back(e.column);
    }
    std::ranges::sort(ghosts);
    ghosts.erase(std::ranges::unique(ghosts).begin(), ghosts.end());
    const auto ghost = [&](int column) {
      return std::ranges::lower_bound(ghosts, column) - ghosts.begin();
    };
    for (int& column : columns)
      column = column >= begin && column < end ? column - begin
                                               : end - begin + static_cast<int>(ghost(column));
    for (int& offset : offsets)
      offset -= a.offsets[rows.offset(d)];
    const std::vector<float> ones(s.n, 1);
    s.entries = values.size();
    s.x = allocate<float>(s.n, std::vector<float>(s.n));
    s.r = allocate<float>(s.n, ones);
    s.p = allocate<float>(s.n + ghosts.size(), ones);
    s.q = allocate<float>(s.n);
    s.rows = {allocate<float>(s.entries, values), s.p, allocate<int>(s.entries, columns),
              allocate<int>(offsets.size(), offsets)};
    remote_elements += ghosts.size();
    for (std::size_t owner = 0; owner < count; ++owner) {
      const auto first = static_cast<int>(rows.offset(owner));
      const auto from = ghost(first), to = ghost(static_cast<int>(rows.offset(owner + 1)));
      if (from == to) continue;
      shards_[owner].runs.push_back(
          {d, wanted[owner].size(), static_cast<std::size_t>(to - from), s.p + s.n + from});
      for (const int column : std::span(ghosts.begin() + from, ghosts.begin() + to))
        wanted[owner].push_back(column - first);
    }
  }

  /// `terms_of(d, shard)` gives a card's terms. Two cards each add their sums. Of more, the first
  /// does.
  template <class Terms>
  void sum_over_cards(std::size_t scalar, Terms terms_of) {
    float* const sums = terms_ + sums_++ % 2 * (count + 1);
    each([&](std::size_t d) {
      const shard& s = shards_[d];
      std::size_t bytes = temp_bytes;
      check(cub::DeviceReduce::TransformReduce(
          s.temp, bytes, thrust::counting_iterator<std::size_t>(0), sums + d, static_cast<int>(s.n),
          cuda::std::plus<>{}, terms_of(d, s), 0.0F, streams[d]));
      record(d);
    });
    each([&](std::size_t d) {
      if (d > 0 && count > 2) return;
      for (std::size_t other = 0; other < count; ++other)
        await(d, other);
      add_terms<<<1, 1, 0, streams[d]>>>(sums, count, shards_[d].scalars + scalar,
                                         count > 2 ? sums + count : nullptr);
      if (count > 2) record(d);
    });
    each_stream([&](std::size_t d) {
      if (d == 0 || count <= 2) return;
      await(d, 0);
      copy(d, shards_[d].scalars + scalar, sums + count, 1);
    });
  }
};

} // namespace bench::sparse

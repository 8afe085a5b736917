// A transpose and a Jacobi step by hand, on square matrices of floats that are split by rows.
#pragma once

#include "cards.hpp"

#include <cub/block/block_reduce.cuh>

namespace bench::grids {

/// out(c, r) = in(r, c), through tiles in shared memory.
static __global__ void transpose_kernel(const float* in, std::size_t in_pitch, std::size_t rows,
                                        std::size_t columns, float* out, std::size_t out_pitch) {
  __shared__ float tile[32][33]; // NOLINT(modernize-avoid-c-arrays)
  const std::size_t row = std::size_t{blockIdx.y} * 32, column = std::size_t{blockIdx.x} * 32;
  for (unsigned y = threadIdx.y; y < 32; y += 8)
    if (row + y < rows && column + threadIdx.x < columns)
      tile[y][threadIdx.x] = in[(row + y) * in_pitch + column + threadIdx.x];
  __syncthreads();
  for (unsigned y = threadIdx.y; y < 32; y += 8)
    if (column + y < columns && row + threadIdx.x < rows)
      out[(column + y) * out_pitch + row + threadIdx.x] = tile[threadIdx.x][y];
}

/// Each card transposes a block, and copies it straight to its place while it does the next.
class transpose_by_hand : public cards {
public:
  explicit transpose_by_hand(const yoke::partition& rows) : rows_(rows), side_(rows.total()) {
    each([&](std::size_t d) {
      for (std::vector<float*>* all : {&in_, &out_, &outbox_})
        all->push_back(allocate<float>(rows_.counts()[d] * side_));
    });
  }

  void step() {
    each([&](std::size_t d) {
      const std::size_t n = rows_.counts()[d];
      for (std::size_t k = 1; k <= count; ++k) {
        const std::size_t to = (d + k) % count, columns = rows_.counts()[to];
        float *const block = outbox_[d] + rows_.offset(to) * n, *const place =
                                                                    out_[to] + rows_.offset(d);
        const dim3 tiles(static_cast<unsigned>(columns + 31) / 32,
                         static_cast<unsigned>(n + 31) / 32);
        transpose_kernel<<<tiles, dim3(32, 8), 0, streams[d]>>>(in_[d] + rows_.offset(to), side_, n,
                                                                columns, to == d ? place : block,
                                                                to == d ? side_ : n);
        if (to == d) continue;
        record(d);
        check(cudaStreamWaitEvent(copy_streams[d], events[d]));
        check(cudaMemcpy2DAsync(place, side_ * sizeof(float), block, n * sizeof(float),
                                n * sizeof(float), columns, cudaMemcpyDefault, copy_streams[d]));
      }
      check(cudaEventRecord(events[d], copy_streams[d]));
    });
    each_stream([&](std::size_t d) {
      for (cudaEvent_t sent : events)
        check(cudaStreamWaitEvent(streams[d], sent));
    });
  }

private:
  yoke::partition rows_;
  std::size_t side_;
  std::vector<float*> in_, out_, outbox_;
};

/// `now` has a row of halo on each side. The edges are periodic.
static __global__ void jacobi_kernel(const float* now, float* next, std::size_t side,
                                     float* residual) {
  const std::size_t column = std::size_t{blockIdx.x} * 256 + threadIdx.x,
                    row = (blockIdx.y + 1) * side;
  const float* const at = now + row;
  const float mean =
      (at[column - side] + at[column + side] + at[column > 0 ? column - 1 : side - 1] +
       at[column + 1 < side ? column + 1 : 0]) /
      4;
  const float change = (next[row + column] = mean) - at[column];
  using block_reduce = cub::BlockReduce<float, 256>;
  __shared__ block_reduce::TempStorage temp;
  const float sum = block_reduce(temp).Sum(change * change);
  if (threadIdx.x == 0) atomicAdd(residual, sum);
}

/// One fused kernel on each card. The halos travel while the host reads the residual.
class jacobi_by_hand : public cards {
public:
  explicit jacobi_by_hand(const yoke::partition& rows) : rows_(rows), side_(rows.total()) {
    each([&](std::size_t d) {
      for (std::vector<float*>* all : {&now_, &next_})
        all->push_back(allocate<float>((rows_.counts()[d] + 2) * side_));
      residuals_.push_back(allocate<float>(1));
    });
  }

  float step() {
    each([&](std::size_t d) {
      check(cudaMemsetAsync(residuals_[d], 0, sizeof(float), streams[d]));
      const dim3 blocks(static_cast<unsigned>(side_ / 256),
                        static_cast<unsigned>(rows_.counts()[d]));
      jacobi_kernel<<<blocks, 256, 0, streams[d]>>>(now_[d], next_[d], side_, residuals_[d]);
      record(d);
      copy(d, sums_ + d, residuals_[d], 1);
    });
    each([&](std::size_t d) {
      const std::size_t up = (d + count - 1) % count, down = (d + 1) % count,
                        bytes = side_ * sizeof(float);
      check(cudaStreamWaitEvent(copy_streams[d], events[d]));
      check(cudaMemcpyAsync(next_[up] + (rows_.counts()[up] + 1) * side_, next_[d] + side_, bytes,
                            cudaMemcpyDefault, copy_streams[d]));
      check(cudaMemcpyAsync(next_[down], next_[d] + rows_.counts()[d] * side_, bytes,
                            cudaMemcpyDefault, copy_streams[d]));
      check(cudaEventRecord(events[d], copy_streams[d]));
    });
    each_stream([&](std::size_t d) {
      check(cudaStreamSynchronize(streams[d]));
      for (const std::size_t sender : {(d + count - 1) % count, d, (d + 1) % count})
        check(cudaStreamWaitEvent(streams[d], events[sender]));
    });
    now_.swap(next_);
    return std::reduce(sums_, sums_ + count);
  }

private:
  yoke::partition rows_;
  std::size_t side_;
  std::vector<float*> now_, next_, residuals_;
  float* sums_ = allocate_pinned<float>(count);
};

} // namespace bench::grids

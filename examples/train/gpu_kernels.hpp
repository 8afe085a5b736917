// The classifier's forward and backward passes on a GPU.
#pragma once

#include "piece.hpp"

#include <cub/block/block_reduce.cuh>

inline constexpr int block_threads = 256,
                     warp_threads = 32; // A label is a byte, so classes <= 256.

/// A block takes one item. Its threads read consecutive weights, each always of one class.
static __global__ void __launch_bounds__(block_threads)
    forward_kernel(piece p, const float* __restrict__ weights, score kind, double* total) {
  using best_class = cub::KeyValuePair<int, float>;
  __shared__ cub::BlockReduce<best_class, block_threads>::TempStorage for_best;
  __shared__ cub::BlockReduce<float, block_threads>::TempStorage for_sum;
  __shared__ float partial[block_threads], top, sum; // NOLINT(*-avoid-c-arrays)
  __shared__ int predicted;
  const auto item = static_cast<int>(blockIdx.x), t = static_cast<int>(threadIdx.x);
  const int slices = block_threads / p.classes, c = t % p.classes;

  float logit = 0;
  if (t < slices * p.classes)
    for (int k = t / p.classes; k <= p.features; k += slices)
      logit += weights[k * p.classes + c] * p.input(item, k);
  partial[t] = logit;
  __syncthreads();
  if (t < p.classes)
    for (int slice = 1; slice < slices; ++slice)
      logit += partial[slice * p.classes + t];

  const best_class best = cub::BlockReduce<best_class, block_threads>(for_best).Reduce(
      {t, logit}, cub::ArgMax{}, p.classes);
  if (t == 0) top = best.value, predicted = best.key;
  __syncthreads();
  const float odds = t < p.classes ? expf(logit - top) : 0;
  const float all_odds = cub::BlockReduce<float, block_threads>(for_sum).Sum(odds);
  if (t == 0) sum = all_odds;
  __syncthreads();

  const bool is_label = t == p.labels[item];
  if (t < p.classes) p.error(item, t) = odds / sum - (is_label ? 1.0F : 0.0F);
  if (is_label)
    atomicAdd(total, kind == score::loss ? logf(sum) + top - logit : predicted == t ? 1.0F : 0.0F);
}

/// A block takes one class and 32 features, so a warp reads consecutive pixels. Its warps divide
/// the items.
static __global__ void __launch_bounds__(block_threads)
    gradient_kernel(piece p, float scale, bool accumulates, float* __restrict__ gradient) {
  constexpr int warps = block_threads / warp_threads;
  __shared__ float partial[warps][warp_threads]; // NOLINT(*-avoid-c-arrays)
  const auto k = static_cast<int>(blockIdx.x * warp_threads + threadIdx.x),
             c = static_cast<int>(blockIdx.y);

  float sum = 0;
  if (k <= p.features)
    for (auto item = static_cast<int>(threadIdx.y); item < p.items; item += warps)
      sum += p.error(item, c) * p.input(item, k);
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || k > p.features) return;
  for (int warp = 1; warp < warps; ++warp)
    sum += partial[warp][threadIdx.x];
  float& entry = gradient[k * p.classes + c];
  entry = (accumulates ? entry : 0) + scale * sum;
}

/// Sets the piece's errors, and adds its items' scores to `total`.
inline void forward(yoke::shard& s, const piece& p, const float* weights, score kind,
                    double* total) {
  forward_kernel<<<static_cast<unsigned>(p.items), block_threads, 0, s.stream()>>>(p, weights, kind,
                                                                                   total);
}

/// A device's first piece of a batch overwrites its gradient, and the others add to it.
inline void add_gradient(yoke::shard& s, const piece& p, float scale, float* gradient) {
  const dim3 grid(static_cast<unsigned>(p.features / warp_threads + 1),
                  static_cast<unsigned>(p.classes));
  const dim3 block(warp_threads, block_threads / warp_threads);
  gradient_kernel<<<grid, block, 0, s.stream()>>>(p, scale, s.pass() > 0, gradient);
}

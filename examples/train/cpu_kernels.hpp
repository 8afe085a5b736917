// The functions of gpu_kernels.hpp, for a program that is built without CUDA.
#pragma once

#include "piece.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

inline void forward(yoke::shard& s, const piece& p, const float* weights, score kind,
                    double* total) {
  s.for_each(s.size(), [=](std::size_t i) {
    const auto item = static_cast<int>(i);
    float* const z = &p.error(item, 0);
    for (int c = 0; c < p.classes; ++c) {
      float logit = 0;
      for (int k = 0; k <= p.features; ++k)
        logit += weights[k * p.classes + c] * p.input(item, k);
      z[c] = logit;
    }
    const float* const best = std::max_element(z, z + p.classes);
    const float top = *best, right = z[p.labels[i]];
    float sum = 0;
    for (int c = 0; c < p.classes; ++c)
      sum += z[c] = std::exp(z[c] - top);
    for (int c = 0; c < p.classes; ++c)
      z[c] = z[c] / sum - (c == p.labels[i] ? 1.0F : 0.0F);
    std::atomic_ref(*total) += kind == score::loss       ? std::log(sum) + top - right
                               : best == z + p.labels[i] ? 1.0F
                                                         : 0.0F;
  });
}

inline void add_gradient(yoke::shard& s, const piece& p, float scale, float* gradient) {
  const int entries = (p.features + 1) * p.classes;
  s.for_each(static_cast<std::size_t>(entries), [=, accumulates = s.pass() > 0](std::size_t entry) {
    const int k = static_cast<int>(entry) / p.classes, c = static_cast<int>(entry) % p.classes;
    float sum = 0;
    for (int item = 0; item < p.items; ++item)
      sum += p.error(item, c) * p.input(item, k);
    gradient[entry] = (accumulates ? gradient[entry] : 0) + scale * sum;
  });
}

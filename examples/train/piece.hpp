// What the classifier's kernels work on.
#pragma once

#include <yoke/yoke.hpp>

#include <cstdint>

/// One device's part of a batch. Weights and gradients have a row of `classes` for each feature,
/// and then one for the bias.
struct piece {
  int items, features, classes;
  const std::uint8_t *pixels, *labels;
  float* errors; ///< By item and class: the predicted probability, less the true one.

  /// The input after the last feature is 1, for the bias.
  [[nodiscard]] __host__ __device__ float input(int item, int k) const {
    if (k == features) return 1;
    return static_cast<float>(pixels[std::ptrdiff_t{item} * features + k]) * (1.0F / 255) - 0.3F;
  }

  [[nodiscard]] __host__ __device__ float& error(int item, int c) const {
    return errors[std::ptrdiff_t{item} * classes + c];
  }
};

enum class score : std::uint8_t { loss, hit };

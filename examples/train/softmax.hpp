// A softmax classifier, trained in parallel by a Team: a pool, or a cluster of pools.
#pragma once

#include "dataset.hpp"

#include <yoke/yoke.hpp>

#include <cmath>
#include <span>

class softmax {
public:
  softmax(yoke::pool_base& pool, std::size_t features, std::size_t classes)
      : features_(features), classes_(classes), weights_(pool, (features + 1) * classes),
        velocity_(pool, weights_.size()), gradient_(pool, weights_.size()), score_(pool, 1),
        loss_(pool, 1) {}

  /// A batch that is too large for a device is taken in micro-batches.
  [[nodiscard]] yoke::workload batch_of(std::size_t items, const char* name) const {
    return {.items = items,
            .bytes_per_item = features_ + 1 + (classes_ + 1) * sizeof(float),
            .multi_pass = true,
            .name = name};
  }

  /// One step of gradient descent with momentum, on items [first, first + count).
  template <class Team>
  void step(Team& team, const dataset& data, std::size_t first, std::size_t count, float rate) {
    const yoke::partition used = team.run(batch_of(count, "training step"), [&](yoke::shard& s) {
      const piece p = forward(s, data, first);
      add_gradient(
          s, p, 1.0F / static_cast<float>(count)); // A mean of the devices' means would be wrong.
      add_score(s, p);
    });
    all_reduce(team, gradient_, std::plus{}, used);
    all_reduce(team, score_, std::plus{}, used);
    team.each_device([&](yoke::shard& s) { update(s, rate); });
  }

  template <class Team>
  double accuracy(Team& team, const dataset& data) {
    const yoke::partition used = team.run(batch_of(data.size(), "test"), [&](yoke::shard& s) {
      add_score(s, forward(s, data, 0, true));
    });
    all_reduce(team, score_, std::plus{}, used);
    return score_.to_host()[0] / static_cast<double>(data.size());
  }

  /// Summed over the items since the last call.
  double take_loss() {
    const double sum = loss_.to_host()[0];
    loss_.assign(std::array{0.0});
    return sum;
  }

  [[nodiscard]] std::vector<float> weights(std::size_t device) const {
    return weights_.to_host(device);
  }

  // nvcc allows device lambdas only in public members.

  struct piece {
    cuda::std::span<std::uint8_t> pixels;
    cuda::std::span<float> errors, scores; ///< By item and class; by item.
  };

  __host__ __device__ static float input(std::uint8_t pixel) {
    return static_cast<float>(pixel) * (1.0F / 255) - 0.3F;
  }

  /// An item's score is its loss, or 1 if `counts_hits` and it is classified right.
  piece forward(yoke::shard& s, const dataset& data, std::size_t first, bool counts_hits = false) {
    const std::size_t n = s.size(), features = features_, classes = classes_,
                      begin = first + s.begin();
    const auto pixels = s.upload(std::span(data.pixels).subspan(begin * features, n * features));
    const auto labels = s.upload(std::span(data.labels).subspan(begin, n));
    const auto errors = s.scratch<float>(n * classes), scores = s.scratch<float>(n);
    const auto w = weights_.on(s);
    s.for_each(n * classes, [=] __host__ __device__(std::size_t t) {
      const std::size_t i = t / classes, c = t % classes;
      float logit = w[features * classes + c];
      for (std::size_t k = 0; k < features; ++k)
        logit += w[k * classes + c] * input(pixels[i * features + k]);
      errors[t] = logit;
    });
    s.for_each(n, [=] __host__ __device__(std::size_t i) {
      float* const z = &errors[i * classes];
      std::size_t best = 0;
      for (std::size_t c = 1; c < classes; ++c)
        best = z[c] > z[best] ? c : best;
      const float top = z[best], right = z[labels[i]];
      float sum = 0;
      for (std::size_t c = 0; c < classes; ++c)
        sum += z[c] = expf(z[c] - top);
      for (std::size_t c = 0; c < classes; ++c)
        z[c] = z[c] / sum - (c == labels[i] ? 1.0F : 0.0F);
      scores[i] = counts_hits ? static_cast<float>(best == labels[i]) : logf(sum) + top - right;
    });
    return {pixels, errors, scores};
  }

  void add_gradient(yoke::shard& s, const piece& p, float scale) {
    const std::size_t n = s.size(), features = features_, classes = classes_;
    const bool is_first = s.pass() == 0;
    const auto g = gradient_.on(s);
    s.for_each(g.size(), [=] __host__ __device__(std::size_t t) {
      const std::size_t k = t / classes, c = t % classes;
      float sum = 0;
      for (std::size_t i = 0; i < n; ++i)
        sum +=
            p.errors[i * classes + c] * (k < features ? input(p.pixels[i * features + k]) : 1.0F);
      g[t] = (is_first ? 0 : g[t]) + scale * sum;
    });
  }

  void add_score(yoke::shard& s, const piece& p) {
    const bool is_first = s.pass() == 0;
    const auto total = score_.on(s);
    s.for_each(1, [=] __host__ __device__(std::size_t) {
      double sum = is_first ? 0 : total[0];
      for (const float score : p.scores)
        sum += score;
      total[0] = sum;
    });
  }

  void update(yoke::shard& s, float rate) {
    const auto w = weights_.on(s), v = velocity_.on(s), g = gradient_.on(s);
    const auto score = score_.on(s), loss = loss_.on(s);
    s.for_each(w.size(), [=] __host__ __device__(std::size_t t) {
      v[t] = fmaf(0.9F, v[t], g[t]); // Explicitly fused, so that CPUs and GPUs keep the same bits.
      w[t] = fmaf(-rate, v[t], w[t]);
      if (t == 0) loss[0] += score[0];
    });
  }

private:
  std::size_t features_, classes_;
  yoke::replicated<float> weights_, velocity_, gradient_;
  yoke::replicated<double> score_, loss_;
};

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
        ahead_(pool, weights_.size()), velocity_(pool, weights_.size()),
        gradient_(pool, weights_.size()), arriving_(pool, weights_.size()), loss_(pool, 1),
        hits_(pool, 1), pool_(pool) {}

  /// A batch that is too large for a device is taken in micro-batches.
  [[nodiscard]] yoke::workload batch_of(std::size_t items, const char* name) const {
    return {.items = items,
            .bytes_per_item = features_ + 1 + (classes_ + 1) * sizeof(float),
            .multi_pass = true,
            .name = name};
  }

  /// One step of gradient descent with momentum, on items [first, first + count).
  ///
  /// A model of one layer has nothing to compute while its gradient is summed, so that overlaps the
  /// next step, and is applied after it. To make up for the delay, each gradient is taken where the
  /// momentum is about to carry the weights.
  template <class Team>
  void step(Team& team, const dataset& data, std::size_t first, std::size_t count, float rate) {
    const yoke::partition used = team.run(batch_of(count, "training step"), [&](yoke::shard& s) {
      const piece p = forward(s, data, first, ahead_);
      // A mean of the devices' means would be wrong.
      add_gradient(s, p, 1.0F / static_cast<float>(count));
      add_scores(s, p, loss_);
    });
    finish_step();
    std::swap(gradient_, arriving_);
    summing_ = pool_.in_background([&] { all_reduce(team, arriving_, std::plus{}, used); });
    rate_ = rate;
  }

  /// Applies the gradient that is on its way, if there is one.
  void finish_step() {
    pool_.join(summing_);
    if (rate_ > 0) pool_.each_device([&](yoke::shard& s) { update(s, rate_); });
    rate_ = 0;
  }

  template <class Team>
  double accuracy(Team& team, const dataset& data) {
    finish_step();
    team.run(batch_of(data.size(), "test"),
             [&](yoke::shard& s) { add_scores(s, forward(s, data, 0, weights_, true), hits_); });
    return take(team, hits_) / static_cast<double>(data.size());
  }

  /// Summed over the items since the last call.
  template <class Team>
  double take_loss(Team& team) {
    return take(team, loss_);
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
  piece forward(yoke::shard& s, const dataset& data, std::size_t first,
                const yoke::replicated<float>& weights, bool counts_hits = false) {
    const std::size_t n = s.size(), features = features_, classes = classes_,
                      begin = first + s.begin();
    const auto pixels = s.upload(std::span(data.pixels).subspan(begin * features, n * features));
    const auto labels = s.upload(std::span(data.labels).subspan(begin, n));
    const auto errors = s.scratch<float>(n * classes), scores = s.scratch<float>(n);
    const auto w = weights.on(s);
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

  static void add_scores(yoke::shard& s, const piece& p, yoke::replicated<double>& totals) {
    const auto total = totals.on(s);
    s.for_each(1, [=] __host__ __device__(std::size_t) {
      for (const float score : p.scores)
        total[0] += score;
    });
  }

  void update(yoke::shard& s, float rate) {
    const auto w = weights_.on(s), ahead = ahead_.on(s), v = velocity_.on(s), g = arriving_.on(s);
    s.for_each(w.size(), [=] __host__ __device__(std::size_t t) {
      v[t] = fmaf(0.9F, v[t], g[t]); // Explicitly fused, so that CPUs and GPUs keep the same bits.
      w[t] = fmaf(-rate, v[t], w[t]);
      ahead[t] = fmaf(-rate * (0.9F + 0.81F), v[t], w[t]);
    });
  }

private:
  std::size_t features_, classes_;
  yoke::replicated<float> weights_, ahead_, velocity_, gradient_, arriving_;
  yoke::replicated<double> loss_, hits_; // Each device sums its own items.
  yoke::pool_base& pool_;
  yoke::ticket summing_;
  float rate_ = 0; // For the gradient that is arriving.

  /// Returns the sum of the devices' totals, and clears them.
  template <class Team>
  static double take(Team& team, yoke::replicated<double>& totals) {
    all_reduce(team, totals, std::plus{});
    const double sum = totals.to_host()[0];
    totals.assign(std::array{0.0});
    return sum;
  }
};

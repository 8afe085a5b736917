// k-means over a matrix that stays on the devices. Its rows start split by memory bandwidth, but
// the work is arithmetic, so `rebalance` moves them once it has been timed.
#include <yoke/yoke.hpp>

#include <algorithm>
#include <iostream>
#include <random>

constexpr std::size_t points = 20'000, dims = 8, clusters = 12, groups = 64;
constexpr std::size_t table = clusters * (dims + 1); // For each cluster, its sums and its size.

std::vector<float> make_points() {
  std::mt19937 random(1); // NOLINT(cert-msc51-cpp): the same points every time.
  std::normal_distribution<float> noise(0, 0.5F);
  std::vector<float> all(points * dims);
  for (std::size_t i = 0; i < all.size(); ++i)
    all[i] = static_cast<float>((i / dims % clusters) * (i % dims + 1) % 13) + noise(random);
  return all;
}

void assign(yoke::shard& s, cuda::std::span<const float> x, cuda::std::span<const float> centres,
            cuda::std::span<int> label) {
  s.for_each(s.size(), [=] __host__ __device__(std::size_t i) {
    float best = 1e30F;
    int nearest = 0;
    for (std::size_t c = 0; c < clusters; ++c) {
      float distance = 0;
      for (std::size_t k = 0; k < dims; ++k)
        distance +=
            (x[i * dims + k] - centres[c * dims + k]) * (x[i * dims + k] - centres[c * dims + k]);
      if (distance < best) nearest = static_cast<int>(c);
      best = distance < best ? distance : best;
    }
    label[i] = nearest;
  });
}

/// Adds up each cluster in groups of rows, and then adds up the groups.
void total(yoke::shard& s, cuda::std::span<const float> x, cuda::std::span<const int> label,
           cuda::std::span<float> sums) {
  const auto parts = s.scratch<float>(groups * table);
  s.for_each(groups * (dims + 1), [=] __host__ __device__(std::size_t t) {
    const std::size_t group = t / (dims + 1), k = t % (dims + 1);
    float* const own = &parts[group * table + k];
    for (std::size_t c = 0; c < clusters; ++c)
      own[c * (dims + 1)] = 0;
    for (std::size_t i = group; i < label.size(); i += groups)
      own[static_cast<std::size_t>(label[i]) * (dims + 1)] += k < dims ? x[i * dims + k] : 1;
  });
  s.for_each(table, [=] __host__ __device__(std::size_t cell) {
    sums[cell] = 0;
    for (std::size_t group = 0; group < groups; ++group)
      sums[cell] += parts[group * table + cell];
  });
}

void move_centres(yoke::shard& s, cuda::std::span<const float> sums,
                  cuda::std::span<float> centres) {
  s.for_each(centres.size(), [=] __host__ __device__(std::size_t i) {
    const float* const cluster = &sums[i / dims * (dims + 1)];
    if (cluster[dims] > 0) centres[i] = cluster[i % dims] / cluster[dims];
  });
}

int main() {
  yoke::device_pool pool;
  const std::vector<float> data = make_points();
  yoke::sharded_vector<int> labels(pool, points);
  yoke::sharded_vector<float> x(pool, data, labels.partition() * dims);
  yoke::replicated<float> centres(pool, std::span(data).first(clusters * dims)), sums(pool, table);

  for (int step = 0; step < 8; ++step) {
    const yoke::partition used = pool.run(labels.partition(), "k-means step", [&](yoke::shard& s) {
      assign(s, x.on(s), centres.on(s), labels.on(s));
      total(s, x.on(s), labels.on(s), sums.on(s));
    });
    yoke::all_reduce(pool, sums, std::plus{}, used);
    pool.each_device([&](yoke::shard& s) { move_centres(s, sums.on(s), centres.on(s)); });
    if (yoke::rebalance(pool, labels, x))
      std::cout << "step " << step << ": moved to " << labels.partition() << '\n';
  }

  std::size_t right = 0, i = 0;
  for (const int label : labels.to_host())
    right += static_cast<std::size_t>(label) == i++ % clusters;
  std::cout << right << " of " << points << " points are in their own cluster\n" << pool.report();
}

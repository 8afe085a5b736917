// Classifies images by their exact nearest neighbours in a matrix that stays on the devices.
#include "flags.hpp"
#include "train/dataset.hpp"

#include <yoke/yoke.hpp>

#include <iostream>

constexpr const char* usage = R"(Classifies images by their nearest neighbours.
  --data DIR    MNIST-format IDX files, plain or gzipped (default: a small generated set)
  --k K         the neighbours that vote, at most 100 (default 1)
  --queries N   the test images to classify (default 1000)
)";
constexpr std::size_t groups = 256, batch = 100;

/// A squared distance, above a row's number. So the nearest sorts first, and then the lowest row.
using neighbour = std::uint64_t;

/// Each thread keeps one query's k nearest in one group of the rows. A row of `best` is a group's.
void search(yoke::shard& s, yoke::matrix_span<const std::uint8_t> images,
            std::span<const std::uint8_t> from_host, std::size_t k,
            yoke::matrix_span<neighbour> best) {
  const std::size_t width = images.extent(1), first = s.begin(), n = from_host.size() / width;
  const auto queries = s.upload(from_host);
  s.for_each(groups * n, [=] __host__ __device__(std::size_t t) {
    const std::uint8_t* const query = &queries[t % n * width];
    neighbour* const nearest = &best(t / n, t % n * k);
    for (std::size_t i = 0; i < k; ++i)
      nearest[i] = UINT64_MAX;
    for (std::size_t row = t / n; row < images.extent(0); row += groups) {
      std::uint32_t distance = 0;
      for (std::size_t p = 0; p < width; ++p)
        distance +=
            static_cast<std::uint32_t>((images(row, p) - query[p]) * (images(row, p) - query[p]));
      neighbour found = neighbour{distance} << 32 | (first + row);
      for (std::size_t i = 0; i < k; ++i)
        if (found < nearest[i]) found = cuda::std::exchange(nearest[i], found);
    }
  });
}

/// Returns the label that is commonest among the k nearest. A tie goes to the one that got there
/// first.
std::uint8_t vote(std::vector<neighbour> found, std::size_t k, const dataset& known) {
  std::ranges::partial_sort(found, found.begin() + static_cast<std::ptrdiff_t>(k));
  std::array<int, 256> votes{};
  std::uint8_t winner = 0;
  for (const neighbour n : std::span(found).first(k))
    if (const std::uint8_t label = known.labels[n & UINT32_MAX]; ++votes[label] > votes[winner])
      winner = label;
  return winner;
}

int main(int argc, char** argv) try {
  const flags given(argc, argv, {"--data", "--k", "--queries"}, {"--help"});
  if (given.has("--help")) return std::cout << usage, 0;
  const bool has_files = given.has("--data");
  const dataset known =
      has_files ? read_dataset(given.text("--data"), "train") : generate_dataset(2000, 1);
  const dataset test = has_files ? read_dataset(given.text("--data"), "t10k", known.features)
                                 : generate_dataset(1000, 2);
  const std::size_t k = given.count("--k", 1), most_k = std::min<std::size_t>(known.size(), 100),
                    width = known.features;
  const std::size_t queries = std::min(given.count("--queries", 1000), test.size());
  if (k > most_k)
    throw std::invalid_argument("--k is " + std::to_string(k) + ", but may be at most " +
                                std::to_string(most_k) + ".");
  if (width > 65'536) throw std::invalid_argument("the images have more than 65536 pixels.");

  yoke::device_pool pool;
  yoke::sharded_matrix<std::uint8_t> images(pool, known.pixels, width);
  yoke::sharded_matrix<neighbour> best(pool, yoke::partition(std::vector(pool.size(), groups)),
                                       batch * k);
  std::size_t right = 0;
  for (std::size_t first = 0; first < queries; first += batch) {
    const std::size_t n = std::min(batch, queries - first);
    yoke::fill(pool, best.elements(), UINT64_MAX); // A device may have no images.
    pool.run(images.partition(), "search", [&](yoke::shard& s) {
      search(s, images.on(s), std::span(test.pixels).subspan(first * width, n * width), k,
             best.local(s));
    });
    const std::vector<neighbour> all = best.to_host();
    for (std::size_t q = 0; q < n; ++q) {
      std::vector<neighbour> found;
      for (std::size_t at = q * k; at < all.size(); at += best.width())
        found.insert(found.end(), &all[at], &all[at] + k);
      right += vote(found, k, known) == test.labels[first + q];
    }
    yoke::rebalance(pool, images);
  }
  std::cout << right << " of " << queries << " right\n" << pool.report();
  return 0;
} catch (const std::exception& problem) {
  std::cerr << "knn: " << problem.what() << '\n';
  return 1;
}

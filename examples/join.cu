// A many-to-many join with a group-by. No table need fit on one device.
//
//   SELECT tag, SUM(amount) FROM sales JOIN labels USING (product)
//   GROUP BY tag ORDER BY 2 DESC LIMIT 3
#include "inputs.hpp"

#include <yoke/yoke.hpp>

#include <cstdint>
#include <iostream>

int main() {
  using yoke::sharded_vector, yoke::views::zip;
  const auto matches = [] __host__ __device__(std::size_t first, std::size_t last, int /*amount*/) {
    return last - first;
  };
  const auto match = []
      __host__ __device__(std::size_t first, std::size_t /*last*/, int amount, std::size_t k) {
        return cuda::std::tuple(first + k, amount);
      };

  constexpr int products = 500, tags = 40;
  yoke::device_pool pool;
  const sharded_vector sold(pool, make_column(6000, products, 1));
  const sharded_vector amounts(pool, make_column(sold.size(), 100, 2));
  sharded_vector labelled(pool, make_column(1500, products, 3));
  sharded_vector label_tags(pool, make_column(labelled.size(), tags, 4));

  // Find each sale's run of labels, and make one row for every pair.
  yoke::sort_by_key(pool, labelled, label_tags);
  sharded_vector<std::size_t> first(pool, sold.partition()), last(pool, sold.partition());
  yoke::lower_bound(pool, labelled, sold, first);
  yoke::upper_bound(pool, labelled, sold, last);
  const auto [labels, paid] = yoke::expand(pool, zip(first, last, amounts), matches, match);

  // Look up each row's tag, and add its amount to that tag's total.
  const yoke::index_map by_label(pool, labels, label_tags.partition());
  sharded_vector<std::int64_t> totals(pool, tags);
  const yoke::index_map by_tag(pool, yoke::views::gather(by_label, label_tags), totals.partition());
  yoke::scatter(pool, paid, by_tag, totals, std::plus{});

  const auto [sums, best] = yoke::top_k(pool, totals, 3);
  std::cout << paid.size() << " rows; best tags:";
  for (std::size_t i = 0; i < best.size(); ++i)
    std::cout << ' ' << best[i] << " (" << sums[i] << ')';
  std::cout << '\n' << pool.report();
}

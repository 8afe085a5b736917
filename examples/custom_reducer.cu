// A reducer chooses the route for each pair of GPUs. This one trusts peer access only between
// twins.
#include <yoke/yoke.hpp>

#include <iostream>

struct twins_only {
  [[nodiscard]] yoke::route route_between(const yoke::device_info& a,
                                          const yoke::device_info& b) const {
    return a.name == b.name ? yoke::route::automatic : yoke::route::staged;
  }
};

int main() {
  yoke::device_pool<yoke::throughput_weighted, twins_only> pool;
  yoke::replicated<int> votes(pool, std::vector<int>(100'000, 1));
  yoke::all_reduce(pool, votes, std::plus{});
  std::cout << "votes: " << votes.to_host()[0] << " of " << pool.size() << '\n' << pool.report();
}

#include "parts.hpp"

#include <yoke/pool/shard.hpp>

#include <thrust/reduce.h>

#include <atomic>

int sum(yoke::pool_base& pool, const yoke::sharded_vector<int>& x) {
  std::atomic<int> total = 0;
  pool.run(x.partition(), [&](yoke::shard& s) {
    total += thrust::reduce(s.exec(), x.on(s).data(), x.on(s).data() + s.size());
  });
  return total;
}

// Every operation on the default pool. The bundle runs this file with several YOKE_DEVICES.
#include "support.hpp"

namespace test::hardware {

TEST_CASE("every operation matches the host") {
  yoke::device_pool pool;
  check_every_operation(pool);
}

TEST_CASE("random operations match the host") {
  yoke::device_pool pool;
  model m(pool, 7, sized(model::most_items, 600));
  dice steps(7);
  for (std::size_t left = sized(2000, 20); left > 0; --left)
    m.apply(static_cast<int>(steps.below(model::operations)));
}

} // namespace test::hardware

#include "sequence.hpp"

namespace test::differential {

TEST_CASE("random sequences on elements of 7 bytes") {
  run_sequences<record<7, 1>>(3, every_reducer());
}
TEST_CASE("random sequences on over-aligned elements") {
  run_sequences<record<32, 32>>(4, every_reducer());
}

} // namespace test::differential

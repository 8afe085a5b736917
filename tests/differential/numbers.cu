#include "sequence.hpp"

#if YOKE_HAS_GPU || __has_include(<cuda_fp16.h>)
#include <cuda_fp16.h>

TEST_CASE("random sequences on halves") {
  test::differential::run_sequences<__half>(1, test::differential::every_reducer());
}
#endif

TEST_CASE("random sequences on bools") {
  test::differential::run_sequences<bool>(2, test::differential::every_reducer());
}

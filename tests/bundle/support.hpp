// What the tests for real GPUs share.
#pragma once

#include "../support/model.hpp"

#include <iostream>

#define REQUIRE_CUDA(...) REQUIRE((__VA_ARGS__) == cudaSuccess)

namespace test::hardware {

/// Returns `large`, or `small` when the bundle runs with --small.
inline std::size_t sized(std::size_t large, std::size_t small) {
  return std::getenv("YOKE_TEST_SMALL") != nullptr ? small : large;
}

/// Tells the bundle's report that the current test case could not run on this machine, so that it
/// is not counted as passed. The test case must return straight afterwards.
inline void skip(const std::string& reason) {
  std::cout << "SKIPPED " << doctest::getContextOptions()->currentTest->m_name << ": " << reason
            << '\n';
}

inline std::size_t usable_gpus() {
  const yoke::device_pool pool({.devices = "all", .memory_limit = mib});
  return static_cast<std::size_t>(
      std::ranges::count(pool.devices(), yoke::device_kind::gpu, &yoke::device_info::kind));
}

/// Runs every operation of the model, on vectors as long as the model allows.
inline void check_every_operation(yoke::pool_base& pool) {
  whole_job(pool, sized(model::most_items, 600));
}

} // namespace test::hardware

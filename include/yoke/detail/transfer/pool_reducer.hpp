#pragma once

#include <yoke/device/backend.hpp>
#include <yoke/transfer/any_reducer.hpp>

#include <memory>

namespace yoke::detail {
inline namespace YOKE_ABI {

class transfer_engine;

/// A pool's reducer, with the test that it must pass when the pool starts.
struct pool_reducer {
  std::shared_ptr<any_reducer> routes;
  /// Null for a reducer that needs no test, so that a program with only those compiles none.
  void (*test)(transfer_engine&) = nullptr;
};

/// Tests the links that the reducer wants direct, and its own collectives if it has any.
void test_reducer(transfer_engine& engine);

} // namespace YOKE_ABI
} // namespace yoke::detail

// Counts a program's heap allocations, but for those of the rig. Include it in one file only.
#pragma once

#include "../vrig/vrig.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace test {
inline std::atomic<std::size_t> heap_allocations{0};
} // namespace test

#ifndef __CUDA_ARCH__
// NOLINTBEGIN(misc-definitions-in-headers): a replacement may not be inline.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (vrig_is_running == nullptr || !vrig_is_running()) ++test::heap_allocations;
  if (void* const block = std::malloc(bytes + (bytes == 0 ? 1 : 0))) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, std::size_t /*bytes*/) noexcept {
  std::free(block);
}
// NOLINTEND(misc-definitions-in-headers)
#endif

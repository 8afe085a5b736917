// Small results on their way to the host, and the combining of them.
#pragma once

#include <yoke/algorithm/detail/operators.hpp>
#include <yoke/algorithm/detail/sweep.hpp>

#include <algorithm>
#include <deque>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Copies to the host in the main stream. It has arrived once a call that waits has returned.
template <class T>
void fetch(device& d, T* to, const T* from, std::size_t n = 1) {
  d.link.download(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from),
                  n * sizeof(T), memory_kind::pageable, d.main);
}

template <class T>
void deposit(device& d, T* to, const T* from, std::size_t n = 1) {
  d.link.upload(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from),
                n * sizeof(T), memory_kind::pageable, d.main);
}

/// Calls `f(values, count)` on one thread of a device. Users' functors may be `__device__` only, so
/// even a few values cannot be combined on the host.
template <class T, class F>
struct serial_call {
  T* values;
  std::size_t count;
  F f;
  __host__ __device__ void operator()(std::size_t /*only*/) const { f(values, count); }
};

template <class T, class F>
void on_one_thread(runtime& pool, std::size_t device, std::vector<T>& values, F f) {
  if constexpr (has_cpu) { // Such a backend's functors run on the host too.
    f(values.data(), values.size());
  } else {
    pool.on_devices(
        "combine", only_on(device, pool.size()),
        [&](shard& s) {
          T* const there = s.scratch<T>(values.size()).data();
          deposit(access::device_of(s), there, values.data(), values.size());
          launch(access::device_of(s), 1, serial_call<T, F>{there, values.size(), f});
          fetch(access::device_of(s), values.data(), there, values.size());
        },
        true);
  }
}

/// The result for a chunk that starts at `first`.
template <class T>
struct partial {
  std::size_t first;
  T value;
};

template <class T>
class partials {
public:
  explicit partials(const runtime& pool) : by_device_(pool.size()) {}

  /// Where the chunk's result goes. The address stays valid.
  [[nodiscard]] T* add(const chunk& c) {
    return &by_device_[c.d.index].emplace_back(partial<T>{c.first, T{}}).value;
  }

  /// A device that has any.
  [[nodiscard]] std::size_t some_device() const {
    std::size_t d = 0;
    while (d + 1 < by_device_.size() && by_device_[d].empty())
      ++d;
    return d;
  }

  /// Appends them in order of position.
  void append_to(std::vector<partial<T>>& all) const {
    const std::ptrdiff_t before = std::ssize(all);
    for (const auto& some : by_device_)
      all.insert(all.end(), some.begin(), some.end());
    std::sort(all.begin() + before, all.end(), [](auto& a, auto& b) { return a.first < b.first; });
  }

private:
  std::vector<std::deque<partial<T>>> by_device_;
};

template <class Op>
struct running_total {
  Op op;
  template <class T>
  __host__ __device__ void operator()(partial<T>* parts, std::size_t count) const {
    for (std::size_t i = 1; i < count; ++i)
      parts[i].value = static_cast<T>(op(parts[i - 1].value, parts[i].value));
  }
};

/// Replaces each value by the combination of all up to it. `device` does it, if the host cannot.
template <class T, class Op>
void accumulate(runtime& pool, std::size_t device, std::vector<partial<T>>& parts, Op op) {
  if (parts.size() < 2) return;
  if constexpr (std::is_arithmetic_v<T> && operation_of<Op, T>() != operation::other) {
    running_total<portable_t<Op>>{}(parts.data(), parts.size());
  } else {
    on_one_thread(pool, device, parts,
                  running_total<callable<T, portable_t<Op>>>{returning<T>(op)});
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail

// Copies and launches that algorithms issue in a shard's stream.
#pragma once

#include <yoke/pool/shard.hpp>

#include <cstddef>
#include <span>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Copies to the host in the shard's stream. The values have arrived once the call has returned, or
/// after `finish_downloads`.
template <class T>
void download(shard& s, T* host, const T* on_device, std::size_t n = 1) {
  device& d = access::device_of(s);
  d.link.download(reinterpret_cast<std::byte*>(host), reinterpret_cast<const std::byte*>(on_device),
                  n * sizeof(T), memory_kind::pageable, d.main);
}

inline void finish_downloads(shard& s) { access::device_of(s).link.flush(); }

/// Copies from the host in the shard's stream. The source is free again on return.
template <class T>
void upload(shard& s, T* on_device, const T* host, std::size_t n = 1) {
  device& d = access::device_of(s);
  d.link.upload(reinterpret_cast<std::byte*>(on_device), reinterpret_cast<const std::byte*>(host),
                n * sizeof(T), memory_kind::pageable, d.main);
}

template <class T>
void copy_on_device(shard& s, T* to, const T* from, std::size_t n) {
  if (to != from) access::device_of(s).main.copy(to, from, n * sizeof(T));
}

template <class T>
void zero_on_device(shard& s, T* values, std::size_t n) {
  access::device_of(s).main.fill(values, std::byte{0}, n * sizeof(T));
}

/// Calls f(i) for i in [0, n). Unlike shard::for_each, it takes a `__host__ __device__` functor of
/// yoke's own as it is.
template <class F>
void launch(shard& s, std::size_t n, F f) {
  launch(access::device_of(s), n, f);
}

/// Writes `n` copies of the bytes of one element.
inline void repeat_on_device(shard& s, std::byte* to, std::span<const std::byte> element,
                             std::size_t n) {
  access::device_of(s).api.repeat(to, element, n, s.stream());
}

} // namespace YOKE_ABI
} // namespace yoke::detail

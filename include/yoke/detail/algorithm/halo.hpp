#pragma once

#include <yoke/container/redistribute.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/range/chunk_loop.hpp>

#include <algorithm>
#include <cstddef>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Fills the elements of a strip that lie outside [begin, end) from those inside.
template <class T>
struct extend_strip {
  T* strip;
  std::ptrdiff_t begin, end, period; ///< The period is 0 for clamped edges.
  __host__ __device__ void operator()(std::size_t at) const {
    const auto i = static_cast<std::ptrdiff_t>(at);
    if (i >= begin && i < end) return;
    if (period == 0) {
      strip[i] = strip[i < begin ? begin : end - 1];
    } else {
      strip[i] = strip[begin + ((i - begin) % period + period) % period];
    }
  }
};

/// For the elements near each shard's borders, contiguous copies of all that they can see.
class halos {
public:
  struct strip {
    std::size_t first, count;          ///< The elements that it serves.
    std::byte* data = nullptr;         ///< From `width` before them to `width` after.
    std::ptrdiff_t begin = 0, end = 0; ///< The part of that which `copies` brings.
  };

  std::vector<std::vector<strip>> strips; ///< By device.
  exchange copies;

  YOKE_ON_DEMAND
  halos(const shards& x, std::size_t width, bool is_periodic);

  /// Once `copies` has been sent, fills in the rest of a strip. Returns its first served element.
  template <class T>
  const T* complete(shard& on, const strip& s) const {
    T* const data = reinterpret_cast<T*>(s.data);
    const std::size_t length = s.count + 2 * width_;
    if (static_cast<std::size_t>(s.end - s.begin) < length)
      launch(on, length, extend_strip<T>{data, s.begin, s.end, period_});
    return data + width_;
  }

private:
  std::size_t width_;
  std::ptrdiff_t period_;
  storage room_;

  static std::vector<std::vector<strip>> strips_of(const partition& split, std::size_t width);

  [[nodiscard]] partition lengths() const;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE_ON_DEMAND
halos::halos(const shards& x, std::size_t width, bool is_periodic)
    : strips(strips_of(x.partition, width)), width_(width),
      period_(is_periodic ? static_cast<std::ptrdiff_t>(x.partition.total()) : 0),
      room_(x.owner, lengths(), x.element_bytes, "a stencil's halo") {
  const auto n = static_cast<std::ptrdiff_t>(x.partition.total());
  for (std::size_t d = 0; d < strips.size(); ++d) {
    std::size_t used = 0;
    for (strip& s : strips[d]) {
      const auto origin = static_cast<std::ptrdiff_t>(s.first - width),
                 length = static_cast<std::ptrdiff_t>(s.count + 2 * width);
      s.data = room_.at(d, std::exchange(used, used + s.count + 2 * width));
      s.begin = std::max(origin, -period_) - origin;
      s.end = std::min(origin + length, n + period_) - origin;
      // A periodic vector also appears once on each side of itself.
      for (std::ptrdiff_t start = -period_; start <= period_; start += n) {
        const std::ptrdiff_t from = std::max(origin, start),
                             to = std::min(origin + length, start + n);
        if (from < to)
          gather_range(copies, x, static_cast<std::size_t>(from - start),
                       static_cast<std::size_t>(to - from),
                       {d, s.data + static_cast<std::size_t>(from - origin) * x.element_bytes});
      }
    }
  }
}

YOKE_INLINE std::vector<std::vector<halos::strip>> halos::strips_of(const partition& split,
                                                                    std::size_t width) {
  if (width > item_limit >> 16)
    throw invalid_argument(text({"a stencil's width is ", width,
                                 ", past the limit of 2^47. Was a negative number converted?"}));
  std::vector<std::vector<strip>> all(split.counts().size());
  for (std::size_t d = 0; d < all.size() && width > 0; ++d) {
    const std::size_t count = split.counts()[d];
    if (count > 2 * width)
      all[d] = {{split.offset(d), width}, {split.offset(d + 1) - width, width}};
    if (count > 0 && count <= 2 * width) all[d] = {{split.offset(d), count}};
  }
  return all;
}

YOKE_INLINE partition halos::lengths() const {
  std::vector<std::size_t> counts(strips.size());
  for (std::size_t d = 0; d < strips.size(); ++d)
    for (const strip& s : strips[d])
      counts[d] += s.count + 2 * width_;
  return partition(std::move(counts));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

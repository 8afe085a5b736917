#pragma once

#include <yoke/detail/algorithm/halo.hpp>

#include <cassert>
#include <cstddef>
#include <cstdint>

namespace yoke {

/// What lies beyond the ends of a vector: its nearest element, or its other end.
enum class edges : std::uint8_t { clamped, periodic };

/// What a stencil sees of one element.
template <class T>
class neighbours {
public:
  __host__ __device__ neighbours(const T* centre, std::size_t index,
                                 std::size_t width = PTRDIFF_MAX)
      : centre_(centre), index_(index), width_(static_cast<std::ptrdiff_t>(width)) {}

  /// The element `offset` places on, from -width to width.
  __host__ __device__ const T& operator[](std::ptrdiff_t offset) const {
    assert(offset >= -width_ && offset <= width_ && "yoke: a stencil read past its width");
    return centre_[offset];
  }
  /// The position of the centre in the whole vector.
  [[nodiscard]] __host__ __device__ std::size_t index() const { return index_; }

private:
  const T* centre_;
  std::size_t index_;
  [[maybe_unused]] std::ptrdiff_t width_;
};

} // namespace yoke

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class U, class F>
struct stencil_at {
  const T* in;
  U* out;
  std::size_t first, width;
  F f;
  __host__ __device__ void operator()(std::size_t i) const {
    out[i] = f(neighbours<T>(in + i, first + i, width));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] = f(the neighbours of in[i]). `f` may read at most `width` elements to each side, which a
/// debug build asserts. For a grid stored by rows, that is a row's length for five points, and one
/// more for nine.
///
/// Both are vectors on the devices, or slices of them. The halos travel while the interior of each
/// shard is computed, and the call does not wait. Throws invalid_argument if the two overlap or do
/// not line up, and capacity_error if there is no room for the halos.
template <detail::sharded_range In, output_range Out,
          detail::functor<range_value_t<Out>, neighbours<range_value_t<In>>> F>
  requires detail::sharded_range<Out>
void stencil(pool_base& pool, const In& in, Out&& out, std::size_t width, edges ends, F f) {
  using namespace detail;
  using T = value_t<In>;
  using U = value_t<Out>;
  using step = stencil_at<T, U, callable<U, portable_t<F>>>;
  chunk_loop loop(pool, work_key::of<void(T, U, F)>("stencil"));
  const auto source = loop.reads(in);
  const auto target = loop.writes(out);
  const shards &from = shards_of(in), &to = shards_of(out);
  if (overlap_of(from, to) != overlap::none)
    throw invalid_argument(
        "a stencil cannot work in place. Write to a second vector, and swap the two.");
  require_lined_up("stencil", from.partition, to.partition);
  if (loop.fixed_partition().total() == 0) return;

  const halos borders(from, width, ends == edges::periodic);
  pass_options whole_shards;
  whole_shards.max_items = SIZE_MAX;
  const auto interior = [&](chunk& c) {
    if (c.size() > 2 * width)
      launch(c, c.size() - 2 * width,
             step{source(c) + width, target(c) + width, c.begin() + width, width, returning<U>(f)});
  };
  runtime_of(pool).send("stencil: halos", borders.copies,
                        [&] { loop.run(interior, whole_shards); });
  const auto near_borders = [&](shard& s) {
    for (const halos::strip& strip : borders.strips[s.device()]) {
      U* const first =
          reinterpret_cast<U*>(to.at(s.device(), strip.first - to.partition.offset(s.device())));
      launch(s, strip.count,
             step{borders.complete<T>(s, strip), first, strip.first, width, returning<U>(f)});
    }
  };
  runtime_of(pool).on_devices("stencil: borders", from.partition, near_borders, false);
}

YOKE_ACCEPTS(stencil,
             "(pool, vector, writable vector, width, edges, f), where both are a sharded_vector, a "
             "sharded_view or a slice of one, and f takes a yoke::neighbours.");

} // namespace YOKE_ABI
} // namespace yoke

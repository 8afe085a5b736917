#pragma once

#include <yoke/detail/algorithm/halo.hpp>

#include <cassert>
#include <cstddef>
#include <cstdint>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class U, class F>
struct stencil_at;

} // namespace YOKE_ABI
} // namespace yoke::detail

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
    return near_end_ != nullptr ? (*near_end_)[centre_ - near_end_->own + offset] : centre_[offset];
  }
  /// The position of the centre in the whole vector.
  [[nodiscard]] __host__ __device__ std::size_t index() const { return index_; }

private:
  template <class, class, class>
  friend struct detail::stencil_at;

  const detail::haloed_shard<T>* near_end_ = nullptr; // Null unless it may see past the shard.
  const T* centre_;
  std::size_t index_;
  [[maybe_unused]] std::ptrdiff_t width_;
};

} // namespace yoke

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Computes a shard's elements from `first` on, but skips `gap` of them once it has done `head`.
template <class T, class U, class F>
struct stencil_at {
  haloed_shard<T> in;
  U* out;
  std::size_t offset, width; ///< The former is that of the shard in the vector.
  std::size_t first, head, gap;
  F f;

  __host__ __device__ void operator()(std::size_t at) const {
    const std::size_t i = first + at + (at < head ? 0 : gap);
    neighbours<T> around(in.own + i, offset + i, width);
    if (i >= width && i + width < static_cast<std::size_t>(in.count)) {
      out[i] = f(around);
    } else {
      around.near_end_ = &in;
      out[i] = f(around);
    }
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
  builtin_loop loop(pool, work_key::of<void(T, U, F)>("stencil"));
  static_cast<void>(loop.reads(in));
  static_cast<void>(loop.writes(out));
  const shards &from = shards_of(in), &to = shards_of(out);
  if (overlap_of(from, to) != overlap::none)
    throw invalid_argument(
        "a stencil cannot work in place. Write to a second vector, and swap the two.");
  require_lined_up("stencil", from.partition, to.partition);
  if (loop.fixed_partition().total() == 0) return;

  const halos borders(from, width, ends == edges::periodic);
  // The elements at an end of a shard that has a halo must wait for it, and the others need not.
  const auto compute = [&](shard& s, bool at_ends) {
    const std::size_t d = s.device(), count = from.partition.counts()[d];
    const std::size_t head = borders.before(d) > 0 ? std::min(width, count) : 0;
    const std::size_t inner =
        count - head - (borders.after(d) > 0 ? std::min(width, count - head) : 0);
    launch(s, at_ends ? count - inner : inner,
           step{borders.on<T>(d), reinterpret_cast<U*>(to.at(d)), from.partition.offset(d), width,
                at_ends ? 0 : head, at_ends ? head : inner, inner, returning<U>(f)});
  };
  runtime& owner = runtime_of(pool);
  owner.send("stencil halos", borders.copies,
             [&] { loop.run([&](chunk& c) { compute(c, false); }, whole_shards()); });
  if (!borders.copies.flows.empty())
    owner.on_devices("stencil borders", from.partition, [&](shard& s) { compute(s, true); }, false);
}

YOKE_ACCEPTS(stencil,
             "(pool, vector, writable vector, width, edges, f), where both are a sharded_vector, a "
             "sharded_view or a slice of one, and f takes a yoke::neighbours.");

} // namespace YOKE_ABI
} // namespace yoke

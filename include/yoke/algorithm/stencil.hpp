#pragma once

#include <yoke/algorithm/halos.hpp>
#include <yoke/detail/algorithm/stencil.hpp>

#include <cassert>
#include <cstddef>
#include <cstdint>

namespace yoke::detail::inline YOKE_ABI {

template <class T, class U, class F, class... More>
struct stencil_at;
template <class T, class U, class F, class... More>
struct stencil_2d_at;

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke {

/// What a stencil sees of one element.
template <class T>
class neighbours {
public:
  __host__ __device__ neighbours(const T* centre, std::size_t index,
                                 std::size_t width = PTRDIFF_MAX)
      : centre_(centre), index_(index), width_(static_cast<std::ptrdiff_t>(width)) {}

  /// The element `offset` places on, from -width to width.
  __host__ __device__ const T& operator[](std::ptrdiff_t offset) const {
    offset = detail::within_reach(offset, -width_, width_);
    return near_end_ != nullptr ? (*near_end_)[centre_ - near_end_->own + offset] : centre_[offset];
  }
  /// The position of the centre in the whole vector.
  [[nodiscard]] __host__ __device__ std::size_t index() const { return index_; }

private:
  template <class, class, class, class...>
  friend struct detail::stencil_at;

  const detail::haloed_shard<T>* near_end_ = nullptr; // Null unless it may see past the shard.
  const T* centre_;
  std::size_t index_;
  std::ptrdiff_t width_;
};

/// What a stencil sees of one element of a matrix.
template <class T>
class neighbours_2d {
public:
  /// The element that many rows down and columns to the right, each from -radius to radius.
  __host__ __device__ const T& operator()(std::ptrdiff_t down, std::ptrdiff_t right) const {
    down = detail::within_reach(down, -radius_, radius_);
    right = detail::within_reach(right, -radius_, radius_);
    return is_inner_ ? shard_->rows.own[(row_ + down) * shard_->width + column_ + right]
                     : (*shard_)(row_ + down, column_ + right);
  }

  /// The position of the centre in the whole matrix.
  [[nodiscard]] __host__ __device__ std::size_t row() const {
    return first_row_ + static_cast<std::size_t>(row_);
  }
  [[nodiscard]] __host__ __device__ std::size_t column() const {
    return static_cast<std::size_t>(column_);
  }

private:
  template <class, class, class, class...>
  friend struct detail::stencil_2d_at;

  const detail::haloed_rows<T>* shard_;
  std::size_t first_row_;
  std::ptrdiff_t row_, column_;
  std::ptrdiff_t radius_;
  bool is_inner_; // Whether all that it may read lies within the shard.

  neighbours_2d() = default;
};

} // namespace yoke

namespace yoke::detail::inline YOKE_ABI {

template <class F, class Around, class... More>
__host__ __device__ auto call_with(const F& f, const Around& around,
                                   const ::cuda::std::tuple<const More*...>& more, std::size_t i) {
  return ::cuda::std::apply([&](const More*... inputs) { return f(around, inputs[i]...); }, more);
}

template <class T, class U, class F, class... More>
struct stencil_2d_at {
  haloed_rows<T> in;
  U* out;
  std::size_t first_row, radius;
  stencil_part part;
  F f;
  ::cuda::std::tuple<const More*...> more;

  __host__ __device__ void operator()(std::size_t at) const {
    const auto width = static_cast<std::size_t>(in.width);
    const std::size_t row = part[at / width], column = at % width, i = row * width + column;
    neighbours_2d<T> around;
    around.shard_ = &in;
    around.first_row_ = first_row;
    around.row_ = static_cast<std::ptrdiff_t>(row);
    around.column_ = static_cast<std::ptrdiff_t>(column);
    around.radius_ = static_cast<std::ptrdiff_t>(radius);
    // Each branch is compiled for its own case.
    if (row >= radius && row + radius < static_cast<std::size_t>(in.rows.count) &&
        column >= radius && column + radius < width) {
      around.is_inner_ = true;
      out[i] = call_with(f, around, more, i);
    } else {
      around.is_inner_ = false;
      out[i] = call_with(f, around, more, i);
    }
  }
};

template <class T, class U, class F, class... More>
struct stencil_at {
  haloed_shard<T> in;
  U* out;
  std::size_t offset, width; ///< The former is that of the shard in the vector.
  stencil_part part;
  F f;
  ::cuda::std::tuple<const More*...> more;

  __host__ __device__ void operator()(std::size_t at) const {
    const std::size_t i = part[at];
    neighbours<T> around(in.own + i, offset + i, width);
    if (i >= width && i + width < static_cast<std::size_t>(in.count)) {
      out[i] = call_with(f, around, more, i);
    } else {
      around.near_end_ = &in;
      out[i] = call_with(f, around, more, i);
    }
  }
};

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// out[i] = f(the neighbours of in[i]). `f` may read at most `width` elements to each side, which a
/// debug build asserts. Any other build reads the farthest that is allowed. For a grid stored by
/// rows, that is a row's length for five points, and one more for nine.
///
/// `f` also gets element i of each of `more`, such as a right-hand side. `out` may be one of those.
///
/// All are vectors on the devices, or slices of them. The halos travel while the interior of each
/// shard is computed, and the call does not wait. An input that is split otherwise than `out` is
/// copied first. Throws invalid_argument if `in` and `out` overlap or the lengths differ, and
/// capacity_error if there is no room for the halos or those copies.
template <sharded_range In, output_range Out, class F, sharded_range... More>
  requires sharded_range<Out> &&
           device_function<F, range_value_t<Out>, neighbours<range_value_t<In>>,
                           const range_value_t<More>&...>
void stencil(pool_base& pool, const In& in, Out&& out, std::size_t width, edges ends, F f,
             const More&... more) {
  using namespace detail;
  using T = value_t<In>;
  using U = value_t<Out>;
  using step = stencil_at<T, U, callable<U, portable_t<F>>, value_t<More>...>;
  builtin_loop loop(pool, work_key::of<void(T, U, F)>("stencil"));
  const shards& to = shards_of(out);
  const auto compute = [&](const shards& from, const auto&... extra) {
    run_stencil(loop, from, to, width, ends,
                [&](shard& s, const halo_copies& borders, stencil_part part) {
                  const std::size_t d = s.device();
                  launch(s, part.count,
                         step{borders.on<T>(d),
                              reinterpret_cast<U*>(to.at(d)),
                              from.partition.offset(d),
                              width,
                              part,
                              returning<U>(f),
                              {reinterpret_cast<const value_t<More>*>(extra.at(d))...}});
                });
  };
  loop.add_shards(to, true);
  compute(*stencil_input(loop, shards_of(in), to), *stencil_input(loop, shards_of(more), to)...);
}

/// out(r, c) = f(the neighbours of in(r, c), more(r, c)...). `f` may read at most `radius` rows and
/// columns to each side, and `ends` applies to all four edges.
///
/// It behaves as the stencil on vectors does, and also throws invalid_argument if the widths
/// differ.
template <class T, class U, class F, class... More>
  requires device_function<F, U, neighbours_2d<T>, const More&...>
void stencil(pool_base& pool, const sharded_matrix<T>& in, sharded_matrix<U>& out,
             std::size_t radius, edges ends, F f, const sharded_matrix<More>&... more) {
  using namespace detail;
  using step = stencil_2d_at<T, U, callable<U, portable_t<F>>, More...>;
  builtin_loop loop(pool, work_key::of<void(T*, U, F)>("stencil"));
  for (const std::size_t width : {out.width(), more.width()...})
    if (width != in.width())
      throw invalid_argument(text({"stencil was given matrices of ", in.width(), " and ", width,
                                   " columns. They must have one shape."}));
  const shards& to = shards_of_rows(out);
  const auto compute = [&](const shards& from, const auto&... extra) {
    run_stencil(loop, from, to, radius, ends,
                [&](shard& s, const halo_copies& borders, stencil_part part) {
                  const std::size_t d = s.device();
                  launch(s, part.count * in.width(),
                         step{{borders.on<T>(d), static_cast<std::ptrdiff_t>(in.width())},
                              reinterpret_cast<U*>(to.at(d)),
                              from.partition.offset(d),
                              radius,
                              part,
                              returning<U>(f),
                              {reinterpret_cast<const More*>(extra.at(d))...}});
                });
  };
  loop.add_shards(to, true);
  compute(*stencil_input(loop, shards_of_rows(in), to),
          *stencil_input(loop, shards_of_rows(more), to)...);
}

YOKE_ACCEPTS(
    stencil,
    "(pool, in, writable out, width, edges, f, more...), where all are a sharded_vector, a "
    "sharded_view or a slice of one, and f takes a yoke::neighbours and an element of each of "
    "more; or all are a sharded_matrix, and f takes a yoke::neighbours_2d.");

} // namespace yoke::inline YOKE_ABI

// What a stencil sees of a grid.
#pragma once

#include <yoke/detail/range/halo.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>

namespace yoke {

/// What lies beyond the ends of a vector or an axis: its nearest element, or its other end.
enum class edges : std::uint8_t { clamped, periodic };

/// One axis of a grid. A stencil may read at most `radius` places to each side along it.
struct axis {
  std::size_t length;
  edges ends = edges::clamped;
  std::size_t radius = 1;
};

} // namespace yoke

namespace yoke::detail::inline YOKE_ABI {

/// One device's part of a grid, whose last axis is the one along which elements are consecutive.
template <class T, std::size_t Axes>
struct grid_shard {
  haloed_shard<T> elements;
  std::ptrdiff_t first; ///< The position of the shard in the grid.
  std::ptrdiff_t reach; ///< How far apart in memory an element and its neighbours can be.
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code reads them.
  std::ptrdiff_t length[Axes], radius[Axes];
  bool is_periodic[Axes];
  // NOLINTEND(modernize-avoid-c-arrays)
};

template <class T, std::size_t Axes>
struct neighbourhood_at;

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// One element of a grid, and those around it. It is valid only in the function that is given it.
///
/// A debug build stops at an offset beyond an axis's radius. Any other reads the farthest element
/// that is allowed.
template <class T, std::size_t Axes>
class neighbourhood {
public:
  /// Describes an element of a plain array, to test a stencil's function with.
  __host__ __device__ neighbourhood(const T* centre, std::size_t index,
                                    std::size_t width = PTRDIFF_MAX)
    requires(Axes == 1)
      : grid_{}, centre_(centre), at_{static_cast<std::ptrdiff_t>(index)}, is_inner_(true) {
    grid_.radius[0] = static_cast<std::ptrdiff_t>(width);
  }

  /// Returns the element that is that far on along each axis. In a matrix, those are the rows down
  /// and the columns to the right.
  template <std::convertible_to<std::ptrdiff_t>... Offsets>
    requires(sizeof...(Offsets) == Axes)
  __host__ __device__ const T& operator()(Offsets... offsets) const {
    std::ptrdiff_t position = 0;
    std::size_t a = 0;
    if (is_inner_) {
      ((position = position * grid_.length[a] + reached(a, offsets), ++a), ...);
      return centre_[position];
    }
    ((position = position * grid_.length[a] + coordinate(a, reached(a, offsets)), ++a), ...);
    return grid_.elements[position - grid_.first];
  }
  __host__ __device__ const T& operator[](std::ptrdiff_t offset) const
    requires(Axes == 1)
  {
    return (*this)(offset);
  }

  /// Returns the position of the centre along an axis of the whole grid.
  template <std::size_t Axis = 0>
    requires(Axis < Axes)
  [[nodiscard]] __host__ __device__ std::size_t index() const {
    return static_cast<std::size_t>(at_[Axis]);
  }
  [[nodiscard]] __host__ __device__ std::size_t row() const
    requires(Axes == 2)
  {
    return index<0>();
  }
  [[nodiscard]] __host__ __device__ std::size_t column() const
    requires(Axes == 2)
  {
    return index<1>();
  }

private:
  friend detail::neighbourhood_at<T, Axes>;

  detail::grid_shard<T, Axes> grid_;
  const T* centre_;
  std::ptrdiff_t at_[Axes]; // NOLINT(modernize-avoid-c-arrays): device code.
  bool is_inner_;           // Whether all that it may read lies within the shard and the edges.

  __host__ __device__ neighbourhood(const detail::grid_shard<T, Axes>& grid, std::ptrdiff_t i)
      : grid_(grid), centre_(grid.elements.own + i),
        is_inner_(i >= grid.reach && i + grid.reach < grid.elements.count) {
    auto rest = static_cast<std::size_t>(grid.first + i);
    for (std::size_t a = Axes - 1; a > 0; --a) {
      const auto length = static_cast<std::size_t>(grid.length[a]);
      at_[a] = static_cast<std::ptrdiff_t>(rest % length);
      rest /= length;
      is_inner_ &= at_[a] >= grid.radius[a] && at_[a] + grid.radius[a] < grid.length[a];
    }
    at_[0] = static_cast<std::ptrdiff_t>(rest);
  }

  template <class Offset>
  [[nodiscard]] __host__ __device__ std::ptrdiff_t reached(std::size_t a, Offset offset) const {
    return detail::within_reach(static_cast<std::ptrdiff_t>(offset), -grid_.radius[a],
                                grid_.radius[a]);
  }

  /// The halos wrap around the first axis by themselves.
  [[nodiscard]] __host__ __device__ std::ptrdiff_t coordinate(std::size_t a,
                                                              std::ptrdiff_t offset) const {
    const std::ptrdiff_t at = at_[a] + offset, length = grid_.length[a];
    if (at >= 0 && at < length) return at;
    if (!grid_.is_periodic[a]) return at < 0 ? 0 : length - 1;
    return a == 0 ? at : (at % length + length) % length;
  }
};

/// What a stencil sees of a vector, of a matrix, and of a grid with three axes.
template <class T>
using neighbours = neighbourhood<T, 1>;
template <class T>
using neighbours_2d = neighbourhood<T, 2>;
template <class T>
using neighbours_3d = neighbourhood<T, 3>;

} // namespace yoke::inline YOKE_ABI

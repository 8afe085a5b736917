#pragma once

#include <yoke/container/no_init.hpp>
#include <yoke/container/sharded_view.hpp>
#include <yoke/detail/container/placement.hpp>
#include <yoke/detail/range/iterators.hpp>

#include <cuda/std/mdspan>

#include <memory>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
struct matrix_row {
  T* first;
  std::size_t width;
  __host__ __device__ ::cuda::std::span<T> operator()(std::size_t row) const {
    return span_at(first + row * width, width);
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Rows that lie one after another. `m(row, column)` is an element, and `m.extent(0)` counts rows.
template <class T>
using matrix_span = ::cuda::std::mdspan<T, ::cuda::std::dextents<std::size_t, 2>>;

/// A row-major matrix that is split, moved and rebalanced by whole rows. As a range, its items are
/// its rows, each a cuda::std::span.
///
/// It behaves as a sharded_vector of rows does, and lines up with vectors that have an element for
/// each row. Its constructors also throw invalid_argument if the width is 0.
template <detail::element T>
class sharded_matrix {
public:
  using value_type = ::cuda::std::span<T>;

  /// Makes rows whose bytes are zero.
  sharded_matrix(const pool_base& pool, std::size_t rows, std::size_t width)
      : sharded_matrix(pool, rows, width, no_init) {
    storage_->zero();
  }
  sharded_matrix(const pool_base& pool, yoke::partition rows, std::size_t width)
      : sharded_matrix(pool, std::move(rows), width, no_init) {
    storage_->zero();
  }

  /// Makes uninitialised rows.
  sharded_matrix(const pool_base& pool, std::size_t rows, std::size_t width, no_init_t /*tag*/) {
    detail::place(pool, rows, row_bytes(width), [&](yoke::partition where) {
      *this = sharded_matrix(pool, std::move(where), width, no_init);
    });
  }
  sharded_matrix(const pool_base& pool, yoke::partition rows, std::size_t width, no_init_t /*tag*/)
      : storage_(std::make_unique<detail::storage>(detail::access::inside(pool), std::move(rows),
                                                   row_bytes(width), "a new matrix")) {
    const auto lock = storage_->owner->lock();
    storage_->join_layout();
  }

  /// Uploads `values`, which hold one row after another. Throws invalid_argument unless they are a
  /// whole number of rows.
  template <detail::host_range_of<T> R>
  sharded_matrix(const pool_base& pool, const R& values, std::size_t width)
      : sharded_matrix(pool, rows_in(std::size(values), width), width, no_init) {
    assign(values);
  }
  template <detail::host_range_of<T> R>
  sharded_matrix(const pool_base& pool, const R& values, std::size_t width, yoke::partition rows)
      : sharded_matrix(pool, std::move(rows), width, no_init) {
    assign(values);
  }

  /// Returns the number of rows.
  [[nodiscard]] std::size_t size() const noexcept {
    return storage_ ? storage_->partition.total() : 0;
  }
  [[nodiscard]] std::size_t width() const { return inside().element_bytes / sizeof(T); }

  /// Counts rows.
  [[nodiscard]] const yoke::partition& partition() const { return inside().partition; }

  /// Returns the rows of the shard's items.
  [[nodiscard]] matrix_span<T> on(const shard& s) {
    return span_of<T>(s, detail::items_of(inside(), s));
  }
  [[nodiscard]] matrix_span<const T> on(const shard& s) const {
    return span_of<const T>(s, detail::items_of(inside(), s));
  }

  /// Returns all the rows of that device, in any body.
  [[nodiscard]] matrix_span<T> local(const shard& s) {
    return span_of<T>(s, detail::whole_shard(inside(), s));
  }
  [[nodiscard]] matrix_span<const T> local(const shard& s) const {
    return span_of<const T>(s, detail::whole_shard(inside(), s));
  }

  /// Returns all the elements as one vector, for algorithms that know nothing of rows. The view is
  /// valid until the rows move.
  [[nodiscard]] sharded_view<T> elements() { return detail::access::make<sharded_view<T>>(flat()); }
  [[nodiscard]] sharded_view<const T> elements() const {
    return detail::access::make<sharded_view<const T>>(flat());
  }

  /// Waits for the work on the matrix, and returns one row after another.
  [[nodiscard]] std::vector<T> to_host() const { return elements().to_host(); }

  template <detail::host_range_of<T> R>
  void assign(const R& values) {
    detail::shards::require_length(std::size(values), size() * width());
    storage_->upload(std::data(values), false);
  }

private:
  friend detail::access;
  static constexpr bool owns_shards = true, has_rows = true;
  std::unique_ptr<detail::storage> storage_; // Each of its elements is a row.

  [[nodiscard]] detail::storage& inside() const {
    if (!storage_) throw invalid_argument("this sharded_matrix was moved from.");
    return *storage_;
  }

  static std::size_t row_bytes(std::size_t width) {
    if (width == 0) throw invalid_argument("a matrix's width is 0. It must be at least 1.");
    return detail::saturating_product(width, sizeof(T));
  }

  static std::size_t rows_in(std::size_t elements, std::size_t width) {
    if (width > 0 && elements % width != 0)
      throw invalid_argument(
          detail::text({elements, " elements are no whole number of rows of ", width, "."}));
    return width > 0 ? elements / width : 0;
  }

  template <class U>
  [[nodiscard]] matrix_span<U> span_of(const shard& s, detail::local_range rows) const {
    return matrix_span<U>(reinterpret_cast<U*>(storage_->at(s.device(), rows.first)), rows.count,
                          width());
  }

  [[nodiscard]] detail::shards flat() const {
    detail::shards all = inside();
    all.partition = all.partition * width();
    all.element_bytes = sizeof(T);
    return all;
  }

  template <bool Writes, class U = std::conditional_t<Writes, T, const T>>
  [[nodiscard]] auto rows_from(std::size_t /*device*/, std::byte* start) const {
    return detail::tabulated<::cuda::std::span<U>>(
        detail::matrix_row<U>{reinterpret_cast<U*>(start), width()});
  }
};

template <detail::host_range R, class... Where>
sharded_matrix(const pool_base&, const R&, std::size_t, Where...)
    -> sharded_matrix<std::remove_const_t<detail::pointee_t<const R>>>;

} // namespace YOKE_ABI
} // namespace yoke

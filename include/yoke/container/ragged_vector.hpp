#pragma once

#include <yoke/container/sharded_view.hpp>
#include <yoke/detail/container/placement.hpp>
#include <yoke/detail/container/ragged_storage.hpp>
#include <yoke/detail/range/iterators.hpp>

#include <concepts>
#include <memory>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class R>
concept offset_range =
    number_range<R> &&
    std::is_integral_v<std::remove_cvref_t<decltype(*std::begin(std::declval<const R&>()))>>;

template <class T, class Offset>
struct ragged_row {
  T* values;
  const Offset* offsets;
  __host__ __device__ ::cuda::std::span<T> operator()(std::size_t row) const {
    return span_at(values + offsets[row],
                   static_cast<std::size_t>(offsets[row + 1] - offsets[row]));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// One device's rows of a ragged_vector, as CUB's segmented algorithms and cuSPARSE take them.
template <class T, class Offset = int>
struct ragged_span {
  ::cuda::std::span<T> values; ///< All that the device has.
  /// Where each row starts in `values`, and where the last ends. For a whole shard they start at 0.
  /// A device with no rows has none.
  ::cuda::std::span<const Offset> offsets;

  /// Returns the number of rows.
  [[nodiscard]] __host__ __device__ std::size_t size() const {
    return offsets.empty() ? 0 : offsets.size() - 1;
  }

  __host__ __device__ ::cuda::std::span<T> operator[](std::size_t row) const {
    return detail::ragged_row<T, Offset>{values.data(), offsets.data()}(row);
  }
};

/// Rows of different lengths, such as those of a sparse matrix in CSR form. They are split, moved
/// and rebalanced whole, and each weighs its length. As a range, its items are cuda::std::spans.
///
/// It behaves as a sharded_vector of rows does, and lines up with vectors that have an element for
/// each row. With 32-bit offsets one device holds under 2^31 values.
template <detail::element T, std::signed_integral Offset = int>
  requires(sizeof(Offset) == 4 || sizeof(Offset) == 8)
class ragged_vector {
public:
  using value_type = ::cuda::std::span<T>;

  /// Uploads `values`, of which row i has [offsets[i], offsets[i + 1]). Throws invalid_argument
  /// unless the offsets start at 0, never fall, and end at the number of values.
  template <detail::host_range_of<T> R, detail::offset_range Offsets>
  ragged_vector(const pool_base& pool, const R& values, const Offsets& offsets) {
    workload rows;
    rows.cost_prefix = checked(offsets, std::size(values));
    rows.bytes_prefix = detail::totals_access::scaled(rows.cost_prefix, sizeof(T));
    rows.items = rows.cost_prefix.size() - 1;
    rows.bytes_per_item = rows.fixed_bytes = sizeof(Offset);
    detail::place(detail::runtime_of(pool), rows,
                  [&](const yoke::partition& where) { create(pool, rows.cost_prefix, where); });
    assign(values);
  }
  template <detail::host_range_of<T> R, detail::offset_range Offsets>
  ragged_vector(const pool_base& pool, const R& values, const Offsets& offsets,
                const yoke::partition& rows) {
    create(pool, checked(offsets, std::size(values)), rows);
    assign(values);
  }

  /// Returns the number of rows.
  [[nodiscard]] std::size_t size() const noexcept {
    return storage_ ? storage_->partition.total() : 0;
  }

  /// Counts rows.
  [[nodiscard]] const yoke::partition& partition() const { return inside().partition; }

  /// Returns the offsets of all rows, which can be a workload's `cost_prefix`.
  [[nodiscard]] const running_totals& offsets() const { return inside().row_offsets; }

  /// Returns the rows of the shard's items.
  [[nodiscard]] ragged_span<T, Offset> on(const shard& s) {
    return span_of<T>(s, detail::items_of(inside(), s));
  }
  [[nodiscard]] ragged_span<const T, Offset> on(const shard& s) const {
    return span_of<const T>(s, detail::items_of(inside(), s));
  }

  /// Returns all the rows of that device, in any body.
  [[nodiscard]] ragged_span<T, Offset> local(const shard& s) {
    return span_of<T>(s, detail::whole_shard(inside(), s));
  }
  [[nodiscard]] ragged_span<const T, Offset> local(const shard& s) const {
    return span_of<const T>(s, detail::whole_shard(inside(), s));
  }

  /// Returns all the values as one vector. The view is valid until the rows move.
  [[nodiscard]] sharded_view<T> elements() { return detail::access::make<sharded_view<T>>(flat()); }
  [[nodiscard]] sharded_view<const T> elements() const {
    return detail::access::make<sharded_view<const T>>(flat());
  }

  /// Waits for the work on the vector, and returns all of its values.
  [[nodiscard]] std::vector<T> to_host() const { return elements().to_host(); }

  /// Overwrites the values. The rows keep their lengths.
  template <detail::host_range_of<T> R>
  void assign(const R& values) {
    detail::shards::require_length(std::size(values), inside().values->partition.total());
    storage_->values->upload(std::data(values), false);
  }

private:
  friend detail::access;
  static constexpr bool owns_shards = true, has_rows = true;
  std::unique_ptr<detail::storage> storage_;

  [[nodiscard]] detail::storage& inside() const {
    if (!storage_) throw invalid_argument("this ragged_vector was moved from.");
    return *storage_;
  }

  static running_totals checked(running_totals offsets, std::size_t values) {
    if (offsets.empty())
      throw invalid_argument(
          "a ragged vector was given no offsets. Even with no rows it has one, which is 0.");
    const std::size_t rows = offsets.size() - 1;
    detail::totals_access::validate(offsets, rows, "a ragged vector's offset");
    if (offsets.between(0, rows) != static_cast<double>(values))
      throw invalid_argument(
          detail::text({"a ragged vector's offsets end with ", offsets.between(0, rows),
                        " at position ", rows, ", but it has ", values, " values."}));
    return offsets;
  }

  void create(const pool_base& pool, const running_totals& offsets, const yoke::partition& rows) {
    const auto lock = detail::runtime_of(pool).lock();
    detail::require_devices(rows, pool.size());
    detail::totals_access::validate(offsets, rows.total(), "a ragged vector's offset");
    storage_ = detail::ragged_storage(detail::access::inside(pool), offsets, rows, rows,
                                      sizeof(Offset), sizeof(T), "a ragged vector");
    storage_->join_layout();
  }

  template <class U>
  [[nodiscard]] ragged_span<U, Offset> span_of(const shard& s, detail::local_range rows) const {
    return {detail::shard_of<U>(*storage_->values, s),
            {reinterpret_cast<const Offset*>(storage_->at(s.device(), rows.first)),
             rows.count + (rows.count > 0 ? 1 : 0)}};
  }

  [[nodiscard]] detail::shards flat() const { return *inside().values; }

  template <bool Writes, class U = std::conditional_t<Writes, T, const T>>
  [[nodiscard]] auto rows_from(std::size_t device, std::byte* start) const {
    return detail::tabulated<::cuda::std::span<U>>(
        detail::ragged_row<U, Offset>{reinterpret_cast<U*>(storage_->values->at(device)),
                                      reinterpret_cast<const Offset*>(start)});
  }
};

template <detail::host_range R, class Offsets, class... Where>
ragged_vector(const pool_base&, const R&, const Offsets&, Where...)
    -> ragged_vector<std::remove_const_t<detail::pointee_t<const R>>>;

} // namespace YOKE_ABI
} // namespace yoke

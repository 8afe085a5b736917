#pragma once

#include <yoke/container/no_init.hpp>
#include <yoke/container/sharded_view.hpp>
#include <yoke/detail/container/placement.hpp>
#include <yoke/detail/container/storage.hpp>

#include <cuda/std/span>

#include <memory>
#include <vector>

namespace yoke {
inline namespace YOKE_ABI {

/// One vector that is divided into consecutive shards, one on each device of a pool. It may outlive
/// the pool, and its data never moves by itself.
///
/// With no partition given it takes that of the oldest live vector of its length, so that the two
/// line up. If there is none, or that does not fit, it takes the policy's. A given partition needs
/// one count for each device.
///
/// The constructors fill the elements in stream order. They throw capacity_error if a shard does
/// not fit, and invalid_argument for a partition that suits neither the pool nor the values. Once a
/// vector has been moved from, all of its functions but `size` throw invalid_argument.
template <detail::element T>
class sharded_vector {
public:
  using value_type = T;

  /// Makes `n` elements whose bytes are zero.
  sharded_vector(const pool_base& pool, std::size_t n) : sharded_vector(pool, n, no_init) {
    storage_->zero();
  }
  sharded_vector(const pool_base& pool, yoke::partition where)
      : sharded_vector(pool, std::move(where), no_init) {
    storage_->zero();
  }

  /// Makes `n` uninitialised elements.
  sharded_vector(const pool_base& pool, std::size_t n, no_init_t /*tag*/) {
    detail::place(pool, n, sizeof(T), [&](yoke::partition where) {
      *this = sharded_vector(pool, std::move(where), no_init);
    });
  }
  sharded_vector(const pool_base& pool, yoke::partition where, no_init_t /*tag*/)
      : sharded_vector(std::make_unique<detail::storage>(
            detail::access::inside(pool), std::move(where), sizeof(T), "a new vector")) {}

  /// Uploads `values`, which may be changed or freed as soon as this returns.
  template <detail::host_range_of<T> R>
  sharded_vector(const pool_base& pool, const R& values)
      : sharded_vector(pool, std::size(values), no_init) {
    assign(values);
  }
  template <detail::host_range_of<T> R>
  sharded_vector(const pool_base& pool, const R& values, yoke::partition where) {
    detail::shards::require_length(std::size(values), where.total());
    *this = sharded_vector(pool, std::move(where), no_init);
    assign(values);
  }

  [[nodiscard]] std::size_t size() const noexcept {
    return storage_ ? storage_->partition.total() : 0;
  }
  [[nodiscard]] const yoke::partition& partition() const { return inside().partition; }

  /// Returns exactly the elements of the shard's items, indexed from 0. Throws invalid_argument
  /// unless the vector belongs to the shard's pool, and its partition is that of the run times a
  /// whole number.
  [[nodiscard]] ::cuda::std::span<T> on(const shard& s) { return detail::rows_of<T>(inside(), s); }
  [[nodiscard]] ::cuda::std::span<const T> on(const shard& s) const {
    return detail::rows_of<const T>(inside(), s);
  }

  /// Returns the whole shard of that device, in any body. Throws invalid_argument for a shard of
  /// another pool.
  [[nodiscard]] ::cuda::std::span<T> local(const shard& s) {
    return detail::shard_of<T>(inside(), s);
  }
  [[nodiscard]] ::cuda::std::span<const T> local(const shard& s) const {
    return detail::shard_of<const T>(inside(), s);
  }

  /// Waits for the work on the vector, and returns all of its elements.
  [[nodiscard]] std::vector<T> to_host() const {
    return inside().template to_vector<T>(partition());
  }

  /// Overwrites the vector in stream order. `values` may be changed or freed as soon as this
  /// returns. Throws invalid_argument if the lengths differ.
  template <detail::host_range_of<T> R>
  void assign(const R& values) {
    detail::shards::require_length(std::size(values), inside().partition.total());
    storage_->upload(std::data(values), false);
  }

private:
  friend detail::access;
  static constexpr bool owns_shards = true;

  std::unique_ptr<detail::storage> storage_;

  explicit sharded_vector(std::unique_ptr<detail::storage> filled) : storage_(std::move(filled)) {
    const auto lock = storage_->owner->lock();
    storage_->join_layout();
  }

  [[nodiscard]] detail::storage& inside() const {
    if (!storage_) throw invalid_argument("this sharded_vector was moved from.");
    return *storage_;
  }
};

template <detail::host_range R, class... Where>
sharded_vector(const pool_base&, const R&, Where...)
    -> sharded_vector<std::remove_const_t<detail::pointee_t<const R>>>;

} // namespace YOKE_ABI
} // namespace yoke

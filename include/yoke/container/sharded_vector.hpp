#pragma once

#include <yoke/container/no_init.hpp>
#include <yoke/container/sharded_base.hpp>

#include <cuda/std/span>

#include <memory>
#include <vector>

namespace yoke::inline YOKE_ABI {

/// One vector that is divided into consecutive shards, one on each device of a pool. It may outlive
/// the pool, and its data never moves by itself.
///
/// With no partition given it takes that of the oldest live vector of its length, so that the two
/// line up. If there is none, or that does not fit, it takes the policy's. A given partition needs
/// one count for each device.
///
/// The constructors fill the elements in stream order. They throw capacity_error if a shard does
/// not fit, and invalid_argument for a partition that suits neither the pool nor the values.
template <storable T>
class sharded_vector
    : public sharded_base<sharded_vector<T>, T, ::cuda::std::span<T>, ::cuda::std::span<const T>> {
public:
  using value_type = T;

  /// Makes `n` elements whose bytes are zero.
  sharded_vector(const pool_base& pool, std::size_t n) : sharded_vector(pool, n, no_init) {
    this->storage_->zero();
  }
  sharded_vector(const pool_base& pool, yoke::partition where)
      : sharded_vector(pool, std::move(where), no_init) {
    this->storage_->zero();
  }

  /// Makes `n` uninitialised elements.
  sharded_vector(const pool_base& pool, std::size_t n, no_init_t /*tag*/) {
    detail::place(pool, n, sizeof(T), false, [&](yoke::partition where) {
      *this = sharded_vector(pool, std::move(where), no_init);
    });
  }
  sharded_vector(const pool_base& pool, yoke::partition where, no_init_t /*tag*/)
      : sharded_vector(std::make_shared<detail::storage>(
            detail::access::inside(pool), std::move(where), sizeof(T), "a new vector")) {}

  /// Uploads `values`, which may be changed or freed as soon as this returns.
  template <host_range_of<T> R>
  sharded_vector(const pool_base& pool, const R& values)
      : sharded_vector(pool, std::size(values), no_init) {
    this->assign(values);
  }
  template <host_range_of<T> R>
  sharded_vector(const pool_base& pool, const R& values, yoke::partition where) {
    detail::shards::require_length(std::size(values), where.total());
    *this = sharded_vector(pool, std::move(where), no_init);
    this->assign(values);
  }

private:
  friend detail::access;
  using base = typename sharded_vector::sharded_base;
  friend base;
  static constexpr const char* kind = "sharded_vector";

  explicit sharded_vector(std::shared_ptr<detail::storage> filled) : base(std::move(filled)) {}

  template <class U>
  [[nodiscard]] ::cuda::std::span<U> take(const shard& s, detail::local_range items) const {
    return detail::take<U>(this->inside(), s, items);
  }
};

template <host_range R, class... Where>
sharded_vector(const pool_base&, const R&, Where...)
    -> sharded_vector<std::remove_const_t<host_element_t<const R>>>;

} // namespace yoke::inline YOKE_ABI

#pragma once

#include <yoke/container/sharded_matrix.hpp>
#include <yoke/detail/algorithm/halo.hpp>
#include <yoke/detail/range/resident.hpp>

#include <cstdint>
#include <memory>

namespace yoke {

/// What lies beyond the ends of a vector: its nearest element, or its other end.
enum class edges : std::uint8_t { clamped, periodic };

inline namespace YOKE_ABI {

/// One device's shard with its halos, for your own kernel. Positions count from the start of the
/// shard, and may lie outside it by the halos' width.
template <class T>
class haloed {
public:
  /// Returns an element of a vector.
  __host__ __device__ const T& operator[](std::ptrdiff_t i) const { return shard_.rows[i]; }

  /// Returns an element of a matrix. Any column is allowed.
  __host__ __device__ const T& operator()(std::ptrdiff_t row, std::ptrdiff_t column) const {
    return shard_(row, column);
  }

  /// Returns the number of the shard's own elements, or rows.
  [[nodiscard]] __host__ __device__ std::size_t size() const {
    return static_cast<std::size_t>(shard_.rows.count);
  }

private:
  friend detail::access;
  detail::haloed_rows<T> shard_;

  explicit haloed(const detail::haloed_rows<T>& shard) : shard_(shard) {}
};

/// Copies, on each device, of the elements or rows on either side of its shard, as they were when
/// this was made. The container must outlive it, and must not be moved between devices meanwhile.
template <class T>
class halos {
public:
  /// Both issue the copies in stream order, and do not wait. They throw invalid_argument if the
  /// container belongs to another pool, and capacity_error if there is no room.
  template <detail::sharded_range X>
    requires std::is_same_v<range_value_t<X>, T>
  halos(pool_base& pool, const X& x, std::size_t width, edges ends)
      : halos(pool, detail::shards_of(x), 1, width, ends) {}
  halos(pool_base& pool, const sharded_matrix<T>& m, std::size_t rows, edges ends)
      : halos(pool, detail::access::inside(m), m.width(), rows, ends) {}

  /// Returns the whole shard of that device, in any body. Throws invalid_argument for a shard of
  /// another pool.
  [[nodiscard]] haloed<T> on(const shard& s) const {
    detail::whole_shard(*source_, s);
    return detail::access::make<haloed<T>>(
        detail::haloed_rows<T>{copies_.template on<T>(s.device()), columns_});
  }

private:
  std::unique_ptr<const detail::shards> source_;
  detail::halo_copies copies_;
  std::ptrdiff_t columns_;

  halos(pool_base& pool, const detail::shards& x, std::size_t columns, std::size_t width,
        edges ends)
      : source_(std::make_unique<detail::shards>(x)), copies_(fetch(pool, *source_, width, ends)),
        columns_(static_cast<std::ptrdiff_t>(columns)) {}

  static detail::halo_copies fetch(pool_base& pool, const detail::shards& x, std::size_t width,
                                   edges ends) {
    const auto lock = detail::runtime_of(pool).lock();
    x.require_pool(detail::runtime_of(pool));
    detail::halo_copies made(x, width, ends == edges::periodic);
    x.owner->send("halos", made.copies);
    return made;
  }
};

template <detail::sharded_range X>
halos(pool_base&, const X&, std::size_t, edges) -> halos<range_value_t<X>>;

} // namespace YOKE_ABI
} // namespace yoke

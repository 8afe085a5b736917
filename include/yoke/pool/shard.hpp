#pragma once

#include <yoke/detail/device/device.hpp>
#include <yoke/detail/device/launch.hpp>
#include <yoke/detail/device/user_stream.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/partition.hpp>

#include <cuda/std/span>
#if YOKE_GPU_KERNELS
#include <thrust/system/cuda/execution_policy.h>
#endif
#if YOKE_HAS_CPU
#include <thrust/system/omp/execution_policy.h>
#endif

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <type_traits>
#include <vector>

namespace yoke::detail {

/// A type that can be kept in a device's memory.
template <class T>
concept element = std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T>;

template <class R>
using pointee_t = std::remove_pointer_t<decltype(std::data(std::declval<R&>()))>;

/// Contiguous elements in host memory: a std::vector, an array, a span.
template <class R>
concept host_range = requires(R& r) {
  requires std::is_pointer_v<decltype(std::data(r))>;
  std::size(r);
} && element<std::remove_const_t<pointee_t<R>>>;

template <class R, class T>
concept host_range_of = host_range<R> && std::is_same_v<std::remove_const_t<pointee_t<R>>, T>;

} // namespace yoke::detail

namespace yoke::detail {
inline namespace YOKE_ABI {

/// With braces, a span of const bool would take these two for a list of its elements.
template <class T>
__host__ __device__ ::cuda::std::span<T> span_at(T* first, std::size_t count) {
  return ::cuda::std::span<T>(first, count);
}

/// Gives the library access to the private parts of public types.
struct access;

/// Where a shard lies in its job.
struct placement {
  std::size_t begin = 0, size = 0, pass = 0;
  /// Null unless each device has one consecutive range of items.
  const yoke::partition* partition = nullptr;
  std::size_t first = 0; ///< The number of the first item that `partition` covers.
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// One device's piece of a job, as a body sees it. It lives until the body returns. Its functions
/// issue work in its stream, and do not wait for that work.
///
/// It is not a template, because nvcc forbids a device lambda inside a generic one.
class shard {
public:
  shard(const shard&) = delete;
  shard& operator=(const shard&) = delete;
  ~shard();

  /// Returns the device's index in the pool, which is not its CUDA ordinal.
  [[nodiscard]] std::size_t device() const noexcept { return device_.index; }
  [[nodiscard]] device_kind kind() const noexcept { return device_.info.kind; }
  /// Its items are [begin, end), numbered over the whole job.
  [[nodiscard]] std::size_t begin() const noexcept { return place_.begin; }
  [[nodiscard]] std::size_t end() const noexcept { return place_.begin + place_.size; }
  [[nodiscard]] std::size_t size() const noexcept { return place_.size; }
  /// Returns the number of pieces of this run that the device has had before this one.
  [[nodiscard]] std::size_t pass() const noexcept { return place_.pass; }
  /// Returns its cudaStream_t, whose device is current, or null on a CPU.
  [[nodiscard]] stream_handle stream() const noexcept { return device_.main.handle(); }

  /// Says that the body launches in a stream of your own, such as a cuBLAS handle's or PyTorch's.
  /// Work that is issued there from now until the body returns follows the pool's earlier work,
  /// precedes its later work, and is timed. It also becomes `stream()`, and so takes this shard's
  /// other work.
  ///
  /// Call it for each stream that the body uses. It does nothing on a CPU. Throws invalid_argument
  /// if the stream belongs to another GPU.
  template <bool NullIsPerThread = detail::null_stream_is_per_thread>
  void use(stream_handle yours) {
    start_using(yours != nullptr ? yours : detail::default_stream(NullIsPerThread));
  }

  /// Returns `f(policy)` for a Thrust policy that uses this device, its stream and its cached
  /// scratch memory. A Thrust algorithm that returns a value waits for it.
  template <class F>
  decltype(auto) visit(F&& f) {
    static_assert(!detail::has_gpu || YOKE_GPU_KERNELS || sizeof(F) == 0,
                  "yoke: Thrust launches kernels, so compile this file with nvcc, as a .cu file");
#if YOKE_GPU_KERNELS && YOKE_HAS_CPU
    if (!device_.is_gpu()) return f(thrust::omp::par(allocator{this}));
#endif
#if YOKE_GPU_KERNELS
    return f(thrust::cuda::par_nosync(allocator{this}).on(stream()));
#elif YOKE_HAS_CPU
    return f(thrust::omp::par(allocator{this}));
#endif
  }

  /// Returns that policy. It needs a backend whose devices are all of one kind.
  template <class Unused = void>
  [[nodiscard]] auto exec() {
    static_assert(!(detail::has_gpu && detail::has_cpu) || !std::is_void_v<Unused>,
                  "yoke: a mixed program has two kinds of Thrust policy. Use shard::visit");
    return visit([](auto policy) { return policy; });
  }

  /// Calls f(i) for i in [0, n), in parallel, on whatever kind of device this is. Throws
  /// device_error if the launch fails.
  template <detail::functor<void, std::size_t> F>
  void for_each(std::size_t n, F f) {
    device_.api.check_launches(true); // CUB would take an earlier error for its own.
    detail::launch(device_, n, detail::returning<void>(f));
  }

  /// Returns `n` uninitialised elements that are valid for the stream work of this body. Throws
  /// capacity_error if they do not fit in the device's budget.
  template <detail::element T>
  [[nodiscard]] ::cuda::std::span<T> scratch(std::size_t n) {
    return {reinterpret_cast<T*>(take(detail::saturating_product(n, sizeof(T)))), n};
  }

  /// Returns scratch memory that holds a copy of `source`, which must stay valid and unchanged
  /// until the run returns. Where there is room, pageable memory is copied while the work of the
  /// previous call still runs. Throws as `scratch` does, and invalid_argument if `source` is device
  /// memory.
  template <detail::host_range R>
  [[nodiscard]] auto upload(const R& source) {
    using T = std::remove_const_t<detail::pointee_t<const R>>;
    std::byte* const copy = upload_bytes(reinterpret_cast<const std::byte*>(std::data(source)),
                                         std::size(source) * sizeof(T));
    return ::cuda::std::span<T>(reinterpret_cast<T*>(copy), std::size(source));
  }

protected:
  /// `planned_bytes` is the memory that the workload said this piece needs.
  shard(detail::device& d, const detail::placement& place, std::size_t planned_bytes = 0);

private:
  friend detail::access;

  struct allocator {
    using value_type = char;
    shard* owner;

    [[nodiscard]] char* allocate(std::ptrdiff_t bytes) const {
      return reinterpret_cast<char*>(owner->take(static_cast<std::size_t>(bytes)));
    }
    void deallocate(char* data, std::size_t /*bytes*/) const noexcept { owner->drop(data); }
  };

  detail::device& device_;
  detail::placement place_;
  std::size_t slack_; // The bytes by which scratch blocks may exceed what was asked for.
  struct block {
    detail::buffer memory;
    std::size_t asked_for;
  };
  std::pmr::vector<block> held_;
  std::size_t asked_for_ = 0, most_asked_for_ = 0; // By all the blocks together.

  std::optional<detail::device::upload_point> previous_upload_;

  stream_handle own_stream_ = nullptr; // The device's, while a user's takes its place.
  std::pmr::vector<stream_handle> used_streams_;

  void start_using(stream_handle theirs);

  /// Gives the device its own stream back, and orders that after the user's.
  void join_streams();
  std::byte* take(std::size_t bytes, std::size_t last_release = SIZE_MAX);
  std::byte* upload_bytes(const std::byte* source, std::size_t bytes);
  void drop(const void* data) noexcept;
};

} // namespace YOKE_ABI
} // namespace yoke

namespace yoke::detail {
inline namespace YOKE_ABI {

struct access {
  static shard make_shard(device& d, const placement& place, std::size_t planned_bytes = 0) {
    return {d, place, planned_bytes};
  }
  static device& device_of(const shard& s) { return s.device_; }
#if YOKE_GPU_KERNELS
  template <class Shard>
  static auto gpu_policy(Shard& s) {
    return thrust::cuda::par_nosync(shard::allocator{&s}).on(s.stream());
  }
#endif
  static void join_streams(shard& s) { s.join_streams(); }
  static std::size_t peak_scratch(const shard& s) { return s.most_asked_for_; }
  static const placement& place_of(const shard& s) { return s.place_; }

  /// The state behind a pool, a container or a cluster.
  template <class T>
  static auto& inside(T& object) {
    return object.inside();
  }
  template <class T>
  static constexpr bool owns_shards = requires { requires T::owns_shards; };
  template <class T>
  static constexpr bool has_rows = requires { requires T::has_rows; };

  /// Returns an iterator over the rows of a container, from the one whose element is at `start`.
  template <bool Writes, class T>
  static auto rows_from(const T& rows, std::size_t device, std::byte* start) {
    return rows.template rows_from<Writes>(device, start);
  }

  template <class Pool>
  static bool has_started(const Pool& pool) {
    return pool.has_started();
  }
  template <class Pool>
  static void restart(Pool& pool, const std::vector<int>& ordinals) {
    pool.restart(ordinals);
  }
  template <class T, class... Parts>
  static T make(Parts&&... parts) {
    return T(std::forward<Parts>(parts)...);
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/shard_definitions.hpp>
#endif

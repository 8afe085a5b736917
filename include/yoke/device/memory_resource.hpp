#pragma once

#include <yoke/device/backend.hpp>

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>

namespace yoke::detail {

template <class R>
concept has_allocate = requires(R& r, stream_handle stream, void* block, std::size_t n) {
  { r.allocate(stream, n, n) } -> std::convertible_to<void*>;
  r.deallocate(stream, block, n, n);
};

template <class R>
concept has_allocate_async = requires(R& r, stream_handle stream, void* block, std::size_t n) {
  { r.allocate_async(n, n, stream) } -> std::convertible_to<void*>;
  r.deallocate_async(block, n, n, stream);
};

} // namespace yoke::detail

namespace yoke {

/// An allocator of either shape that memory_resource describes.
template <class R>
concept stream_ordered_resource = detail::has_allocate<R> || detail::has_allocate_async<R>;

/// Your allocator of one GPU's memory, in the shape of CCCL's and RMM's stream-ordered resources:
/// `allocate(stream, bytes, alignment)` and `deallocate(stream, block, bytes, alignment)`, or the
/// older `allocate_async` and `deallocate_async`. It throws or returns null if it has no room.
class memory_resource {
public:
  /// Stands for cudaMalloc.
  memory_resource() = default;

  /// Keeps a resource, or a reference to one such as rmm::device_async_resource_ref.
  template <class R>
    requires(!std::same_as<R, memory_resource> && stream_ordered_resource<R>)
  memory_resource(R resource) : memory_resource(std::make_shared<R>(std::move(resource))) {}

  /// Refers to a resource, which must outlive the pool and its containers.
  template <stream_ordered_resource R>
  memory_resource(R* resource)
      : memory_resource(std::shared_ptr<R>(std::shared_ptr<R>(), resource)) {}

  /// Shares a resource.
  template <stream_ordered_resource R>
  memory_resource(std::shared_ptr<R> r) {
    if (r == nullptr) return;
    if constexpr (detail::has_allocate<R>) {
      allocate_ = [r](stream_handle s, std::size_t n, std::size_t align) {
        return r->allocate(s, n, align);
      };
      deallocate_ = [r](stream_handle s, void* p, std::size_t n, std::size_t align) {
        r->deallocate(s, p, n, align);
      };
    } else {
      allocate_ = [r](stream_handle s, std::size_t n, std::size_t align) {
        return r->allocate_async(n, align, s);
      };
      deallocate_ = [r](stream_handle s, void* p, std::size_t n, std::size_t align) {
        r->deallocate_async(p, n, align, s);
      };
    }
  }

  /// Whether it has a resource. The next two functions need one.
  explicit operator bool() const noexcept { return allocate_ != nullptr; }

  [[nodiscard]] void* allocate(stream_handle stream, std::size_t bytes,
                               std::size_t alignment) const {
    return allocate_(stream, bytes, alignment);
  }
  void deallocate(stream_handle stream, void* block, std::size_t bytes,
                  std::size_t alignment) const {
    deallocate_(stream, block, bytes, alignment);
  }

private:
  std::function<void*(stream_handle, std::size_t, std::size_t)> allocate_;
  std::function<void(stream_handle, void*, std::size_t, std::size_t)> deallocate_;
};

} // namespace yoke

// How views find their containers.
#pragma once

#include <yoke/detail/container/storage.hpp>
#include <yoke/detail/util/compilation.hpp>

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

namespace yoke::detail::inline YOKE_ABI {

/// What views know of one container object. It outlives the object.
struct anchor {
  std::weak_ptr<storage> buffer; ///< The last that the object held.
  std::size_t assignments = 0;
  bool is_alive = true; ///< Of the object.
};

/// The member of a container that makes its anchor when a view first needs one. The anchor belongs
/// to the object, so it is neither copied nor moved.
class anchor_owner {
public:
  anchor_owner() = default;
  anchor_owner(const anchor_owner& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it does nothing.
  anchor_owner& operator=(const anchor_owner& /*other*/) noexcept { return *this; }
  ~anchor_owner() {
    if (anchor_) anchor_->is_alive = false;
  }

  /// Bodies may call this at the same time.
  [[nodiscard]] std::shared_ptr<const anchor> get(const std::shared_ptr<storage>& held = {}) const {
    std::call_once(is_made_, [&] { anchor_ = std::make_shared<anchor>(anchor{held}); });
    return anchor_;
  }

  void note_assignment(const std::shared_ptr<storage>& held) noexcept {
    if (!anchor_ || !held) return;
    anchor_->buffer = held;
    ++anchor_->assignments;
  }

private:
  mutable std::once_flag is_made_;
  mutable std::shared_ptr<anchor> anchor_;
};

/// A container's storage. Its views follow it to whatever it is assigned.
class storage_handle {
public:
  bool is_unassigned = false; ///< Whether it was made empty, and has not been given a storage.

  storage_handle() = default;
  storage_handle(std::shared_ptr<storage> made) : held_(std::move(made)) {}
  storage_handle(storage_handle&&) noexcept = default;
  storage_handle& operator=(storage_handle&& other) noexcept {
    held_ = std::move(other.held_);
    is_unassigned = other.is_unassigned;
    anchor_.note_assignment(held_);
    return *this;
  }

  explicit operator bool() const noexcept { return held_ != nullptr; }
  storage* operator->() const noexcept { return held_.get(); }

  /// Throws invalid_argument if the container, which is a `kind`, was moved from.
  [[nodiscard]] storage& checked(const char* kind) const {
    if (is_unassigned)
      throw invalid_argument(text(
          {"this ", kind, " belongs to no pool yet. Assign it one that was made with a pool."}));
    if (!held_) throw invalid_argument(text({"this ", kind, " was moved from."}));
    return *held_;
  }

  [[nodiscard]] std::shared_ptr<const anchor> get_anchor() const { return anchor_.get(held_); }

private:
  std::shared_ptr<storage> held_;
  anchor_owner anchor_;
};

[[noreturn]] inline void refuse_dangling_view() {
  throw invalid_argument("a view was used after its container was destroyed. Keep the container "
                         "for as long as the view.");
}

/// Some of a container's elements, wherever they are now.
class window {
public:
  /// What its positions count.
  enum class unit : std::uint8_t {
    items,    ///< A vector's elements, or rows.
    elements, ///< The elements of all rows.
    copies    ///< The elements of each copy of a replicated buffer.
  };

  static constexpr std::size_t all = SIZE_MAX;

  struct extent {
    unit counts = unit::items;
    std::size_t element_bytes = 0; ///< For `unit::elements`.
    std::size_t first = 0, count = all;
  };

  /// Follows a container.
  window(std::shared_ptr<const anchor> container, extent part)
      : anchor_(std::move(container)), extent_(part) {}

  /// Keeps a buffer alive.
  window(std::shared_ptr<storage> kept, extent part) : kept_(std::move(kept)), extent_(part) {}

  [[nodiscard]] bool is_dangling() const { return !kept_ && anchor_->buffer.expired(); }

  /// Returns where the elements lie, until they move. Throws invalid_argument if they are gone.
  /// Bodies may call it at the same time.
  [[nodiscard]] const shards& get() const;

  /// Returns a value that changes whenever `get` would give other memory.
  [[nodiscard]] std::pair<std::size_t, std::size_t> version() const {
    return {anchor_ ? anchor_->assignments : 0, buffer().moves};
  }

  [[nodiscard]] std::shared_ptr<const window> slice(std::size_t first, std::size_t count) const {
    const extent part{extent_.counts, extent_.element_bytes, extent_.first + first, count};
    return kept_ ? std::make_shared<window>(kept_, part) : std::make_shared<window>(anchor_, part);
  }

private:
  std::shared_ptr<const anchor> anchor_;
  std::shared_ptr<storage> kept_;
  extent extent_;
  mutable std::mutex mutex_;
  mutable shards found_;
  mutable std::pair<std::size_t, std::size_t> found_version_{SIZE_MAX, SIZE_MAX};

  [[nodiscard]] const storage& buffer() const {
    if (is_dangling()) refuse_dangling_view();
    return kept_ ? *kept_ : *anchor_->buffer.lock();
  }
};

/// The state of a sharded_view or a replicated_view.
class view_handle {
public:
  explicit view_handle(std::shared_ptr<const window> seen) : window_(std::move(seen)) {}

  explicit operator bool() const noexcept { return window_ != nullptr; }

  /// Throws invalid_argument if the view was moved from.
  [[nodiscard]] const std::shared_ptr<const window>& checked() const {
    if (!window_) throw invalid_argument("this view was moved from.");
    return window_;
  }

  [[nodiscard]] std::shared_ptr<const anchor> get_anchor() const { return anchor_.get(); }

private:
  std::shared_ptr<const window> window_;
  anchor_owner anchor_;
};

/// Returns a window on a container, in which positions count as `part` says.
template <class Container>
std::shared_ptr<const window> window_on(const Container& x, window::extent part = {}) {
  const auto& handle = access::handle_of(x);
  if constexpr (std::is_same_v<decltype(handle), const view_handle&>) {
    return part.count == window::all ? handle.checked()
                                     : handle.checked()->slice(part.first, part.count);
  } else {
    static_cast<void>(access::inside(x)); // It must not have been moved from.
    return std::make_shared<window>(handle.get_anchor(), part);
  }
}

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS
namespace yoke::detail::inline YOKE_ABI {

YOKE_INLINE const shards& window::get() const {
  const storage& whole = buffer();
  const bool is_matrix = extent_.counts == unit::elements && !whole.values;
  const shards& stored = extent_.counts == unit::elements && whole.values ? *whole.values : whole;
  if (!is_matrix && extent_.count == all) return stored;

  const std::lock_guard lock(mutex_);
  if (found_version_ == version()) return found_;
  shards flat;
  if (is_matrix) {
    flat = stored;
    flat.partition = stored.partition * (stored.element_bytes / extent_.element_bytes);
    flat.element_bytes = extent_.element_bytes;
  }
  found_ = extent_.count == all ? std::move(flat)
                                : (extent_.counts == unit::copies ? slice_of_copies : slice_of)(
                                      is_matrix ? flat : stored, extent_.first, extent_.count);
  found_version_ = version();
  return found_;
}

} // namespace yoke::detail::inline YOKE_ABI
#endif

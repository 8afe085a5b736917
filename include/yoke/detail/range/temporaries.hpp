// Memory and small copies for the steps of an algorithm that moves data.
#pragma once

#include <yoke/detail/container/all_to_all.hpp>
#include <yoke/detail/math/positions.hpp>

#include <cstddef>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// A block of scratch memory on each device that asks for one. Unlike a body's scratch, they last
/// from one step of a call to the next.
class temporaries {
public:
  std::vector<std::byte*> data; ///< By device. It is null where there is no block.

  explicit temporaries(std::size_t devices) : data(devices), blocks_(devices) {}

  /// Allocates `n` elements on the shard's device. Throws capacity_error.
  template <class T>
  T* make(shard& s, std::size_t n) {
    blocks_[s.device()] = context_of(s).lasting_scratch(saturating_product(n, sizeof(T)));
    data[s.device()] = blocks_[s.device()].get();
    return on<T>(s.device());
  }

  template <class T>
  [[nodiscard]] T* on(std::size_t device) const {
    return reinterpret_cast<T*>(data[device]);
  }

private:
  std::vector<buffer> blocks_;
};

/// Runs a body of yoke's own on every device, as runtime::on_devices does, and does not wait.
inline void on_all_devices(runtime& pool, const char* name, function_ref<void(shard&)> body) {
  pool.on_devices(name, partition(std::vector<std::size_t>(pool.size(), 1)), body, false);
}

/// Issues an all-to-all as one transfer. See add_all_to_all.
inline void send_all_to_all(runtime& pool, const char* name, const count_table& counts,
                            std::size_t element_bytes, const std::vector<std::byte*>& from,
                            const std::vector<std::byte*>& to) {
  exchange& copies = pool.blank_exchange();
  add_all_to_all(copies, counts, element_bytes, from, to);
  pool.send(name, copies);
}

/// Waits, and returns one value from the shard's device.
template <class T>
T read_back(shard& s, const T* on_device) {
  T value;
  download(s, &value, on_device);
  finish_downloads(s);
  return value;
}

/// Uploads the borders of a partition, for the shard's kernels.
inline owner_of owners_in(shard& s, const partition& split) {
  std::vector<std::size_t> ends(split.counts().size());
  for (std::size_t d = 0; d < ends.size(); ++d)
    ends[d] = split.offset(d + 1);
  std::size_t* const there = s.scratch<std::size_t>(ends.size()).data();
  upload(s, there, ends.data(), ends.size());
  return {there, ends.size(), s.device(), split.offset(s.device()), ends[s.device()]};
}

/// Returns a device's own elements.
template <class T>
T* elements_on(const shards& x, std::size_t device) {
  return reinterpret_cast<T*>(x.at(device));
}

} // namespace yoke::detail::inline YOKE_ABI

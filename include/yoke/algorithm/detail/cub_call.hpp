#pragma once

#include <yoke/pool/shard.hpp>

#include <algorithm>
#include <cstddef>

#if YOKE_GPU_KERNELS
namespace yoke::detail {
inline namespace YOKE_ABI {

/// The temporary storage that `call(storage, bytes)` asks for on this device.
template <class Call>
std::size_t cub_bytes(device& d, Call call) {
  std::size_t bytes = 0;
  check_cub(d, call(nullptr, bytes));
  return std::max<std::size_t>(bytes, 1);
}

/// Runs `call(storage, bytes)` with scratch memory. A rehearsal only proves that there is enough.
template <class Call>
void cub_call(shard& s, Call call, bool rehearse = false) {
  device& d = access::device_of(s);
  std::size_t bytes = cub_bytes(d, call);
  void* const storage = s.scratch<std::byte>(bytes).data();
  if (!rehearse) check_cub(d, call(storage, bytes));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

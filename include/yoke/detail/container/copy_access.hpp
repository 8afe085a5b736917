// How a body gets its device's copy of a replicated buffer, and what that tells the write_log.
#pragma once

#include <yoke/detail/container/storage.hpp>
#include <yoke/detail/util/compilation.hpp>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string_view>
#include <type_traits>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// Orders the body after background work on its device's copy, and logs that it may write that.
void take_copy(const shards& g, const shard& s, bool writes);

template <class T>
::cuda::std::span<T> copy_on(const shards& g, const shard& s) {
  take_copy(g, s, !std::is_const_v<T>);
  return span_at(reinterpret_cast<T*>(g.at(s.device())), g.partition.counts()[0]);
}

template <class T>
std::vector<T> copy_to_host(const shards& g, std::size_t device) {
  return g.to_vector<T>(only_on(device, g.data.size(), g.partition.counts()[0]));
}

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS
namespace yoke::detail::inline YOKE_ABI {

struct fingerprint {
  std::size_t hash;
  bool is_zero;
};

/// It waits for the device's stream.
inline fingerprint fingerprint_of(body_context& d, const std::byte* data, std::size_t bytes) {
  const std::vector<std::byte> copy = d.inspect(data, bytes);
  const std::string_view content(reinterpret_cast<const char*>(copy.data()), bytes);
  return {std::hash<std::string_view>{}(content), content.find_first_not_of('\0') == content.npos};
}

// A training step's update reads the summed gradient through a writable span, and may clear it.
// That must not pass for a new term. So the first calls of an each_device body are checked by
// comparing the copy before and after. Zeros that stay zeros prove little, and take more calls.
YOKE_INLINE void take_copy(const shards& g, const shard& s, bool writes) {
  constexpr int enough_evidence = 8, of_data = 4, of_zeros = 1;
  g.require_pool(s);
  body_context& d = context_of(s);
  const byte_range range = g.logged_range();
  std::byte* const data = g.at(d.index);
  d.use({data, range.end - range.begin, writes});
  if (!writes || range.begin == range.end) return;

  write_log& log = *g.root->log;
  const std::uint64_t body = access::place_of(s).body;
  if (s.size() > 0) return log.note_run(d.index, range, body);
  const auto mark = [&log, &d, range](bool may_have_changed) {
    log.update(d.index, range, [&](copy_state& c) { c.may_have_changed = may_have_changed; });
  };
  if (body == 0 || !log.is_consulted || !log.is_spent(d.index, range)) return mark(true);
  int& evidence = d.evidence_of_reading(body);
  if (evidence >= enough_evidence) return;
  mark(true);
  if (evidence < 0) return;
  const fingerprint before = fingerprint_of(d, data, range.end - range.begin);
  d.at_end([=, &d, &evidence, kept = g.root->shared_from_this()] {
    const fingerprint after = fingerprint_of(d, data, range.end - range.begin);
    const bool is_harmless = after.hash == before.hash || after.is_zero;
    if (is_harmless) mark(false);
    evidence = !is_harmless || evidence < 0 ? -1 : evidence + (before.is_zero ? of_zeros : of_data);
  });
}

} // namespace yoke::detail::inline YOKE_ABI
#endif

#pragma once

#include <yoke/detail/algorithm/compaction.hpp>
#include <yoke/detail/cpu/select.hpp>
#include <yoke/detail/cuda/select.hpp>
#include <yoke/detail/range/runs.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class In>
struct read_one {
  In in;
  iter_value<In>* to;
  __host__ __device__ void operator()(std::size_t /*only*/) const { *to = *in; }
};

template <class In>
void download_last(chunk& c, In in, seed<iter_value<In>>& last) {
  in += static_cast<std::ptrdiff_t>(c.size() - 1);
  last.is_present = true;
  if constexpr (std::is_pointer_v<In>) {
    c.download(&last.value, in);
  } else {
    auto* const value = c.scratch<iter_value<In>>(1).data();
    launch(c, 1, read_one<In>{in, value});
    c.download(&last.value, value);
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Returns the first element of each run of equal neighbours, in order, as a new sharded_vector.
/// For a zip it returns a std::tuple of vectors, one for each member.
///
/// A host range is streamed through the devices. Waits for the result. Throws capacity_error unless
/// there is room for as many elements again, and what chunk_loop::run throws.
template <input_range In, detail::comparator<In> Equal = ::cuda::std::equal_to<>>
[[nodiscard]] detail::vectors_t<In> unique(pool_base& pool, const In& in, Equal equal = {}) {
  using namespace detail;
  builtin_loop loop(pool, work_key::of<void(model_t<In>, Equal)>("unique"));
  const auto source = loop.reads(in);
  const partition& split = loop.fixed_partition();
  result_buffers_t<In> result(pool, split, "the result of unique");

  std::vector<seed<value_t<In>>> before(pool.size() +
                                        1); // The element ahead of each device's next chunk.
  if (is_spread(split)) {
    pass_options borders = waiting_pass(true);
    borders.last_items = 1;
    loop.run([&](chunk& c) { download_last(c, source(c), before[c.device() + 1]); }, borders);
    for (std::size_t d = 1; d < pool.size(); ++d)
      if (!before[d].is_present) before[d] = before[d - 1];
  }

  kept_counts counts(pool.size());
  const auto select_chunk = [&](chunk& c) {
    counts.append(c, [&](std::size_t offset, std::size_t* kept) {
      const auto starts = run_starts(source(c), before[c.device()], returning<bool>(equal));
      on_backend(c, [&](auto on) {
        select_flagged(on, c.size(), source(c), starts, result.at(c.device(), offset), kept);
      });
    });
    if (!c.is_last()) download_last(c, source(c), before[c.device()]);
  };
  loop.run(select_chunk, waiting_pass());
  return result.finish(counts.totals());
}

YOKE_ACCEPTS(unique, "(pool, range, equal), where equal compares two elements." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke

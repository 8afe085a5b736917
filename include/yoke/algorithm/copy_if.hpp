#pragma once

#include <yoke/algorithm/detail/compaction.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Returns the number of elements that it kept.
template <class T, class In, class Predicate>
std::size_t copy_chunk_if(chunk& c, In in, Predicate pred, T* out,
                          [[maybe_unused]] std::size_t most = max_chunk_items) {
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu())
    return select_on_gpu(
        c, out,
        [&](void* storage, std::size_t& bytes, std::int64_t first, std::int64_t n, T* to,
            std::size_t* kept) {
          return cub::DeviceSelect::If(storage, bytes, in + first, to, kept, n, pred, c.s.stream());
        },
        most);
#endif
#if YOKE_HAS_CPU
  return select_on_cpu(
      in, c.size, [=](std::size_t i) { return pred(in[static_cast<std::ptrdiff_t>(i)]); }, out);
#else
  return 0;
#endif
}

/// How many elements of each device pass the test.
template <class Column, class Predicate>
partition count_by_device(sweep& items, const Column& source, Predicate pred) {
  std::vector<std::size_t> counts(items.pool().size());
  items.prepares = items.waits = true;
  items.run([&](chunk& c) {
    std::size_t found = 0;
    std::size_t* const result = c.s.scratch<std::size_t>(1).data();
    reduce_chunk(c, mapped<std::size_t>(source.at(c), pred), seed<std::size_t>{0, false},
                 std::plus{}, result);
    fetch(c.d, &found, result);
    c.d.link.flush();
    counts[c.d.index] += found;
  });
  items.prepares = false;
  return partition(counts);
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// The elements that satisfy `pred`, in order, each on the device where it was.
///
/// It reads the input once if there is room for all of it again, and otherwise counts first.
template <detail::input_range In, detail::functor<bool, const detail::value_t<In>&> Predicate>
[[nodiscard]] sharded_vector<detail::value_t<In>> copy_if(pool_base& pool, const In& in,
                                                          Predicate pred) {
  using namespace detail;
  using T = value_t<In>;
  const auto& resident = made_resident(pool, in, in);
  auto source = reading(resident);
  const auto test = returning<bool>(pred);
  sweep items(pool, work_key::of<void(T, Predicate)>("copy_if"), {&source});
  const partition& split = items.fix_split();
  const bool all_fit = has_memory(items.pool(), bytes_by_device(split, sizeof(T)));
  growing_result<T> result(pool, all_fit ? split : count_by_device(items, source, test),
                           "the result of copy_if");
  std::vector<std::size_t> counts(pool.size());
  items.waits = true;
  items.longest_chunk = item_limit;
  items.run([&](chunk& c) {
    counts[c.d.index] = copy_chunk_if(c, source.at(c), test, result.on(c.d.index));
  });
  return result.finish(counts);
}

} // namespace YOKE_ABI
} // namespace yoke

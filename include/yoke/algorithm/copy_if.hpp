#pragma once

#include <yoke/detail/algorithm/compaction.hpp>
#include <yoke/detail/algorithm/reduce.hpp>
#include <yoke/detail/cpu/select.hpp>
#include <yoke/detail/cuda/select.hpp>

namespace yoke::detail::inline YOKE_ABI {

/// `flags(chunk)` reads whether each element is kept, and `select(on, chunk, out, kept)` copies
/// those.
template <class Result, class Source, class Flags, class Select>
auto keep_flagged(pool_base& pool, builtin_loop& loop, Source source, Flags flags, Select select) {
  const partition& split = loop.fixed_partition();
  std::vector<std::size_t> most = split.counts();
  if (!has_memory(runtime_of(pool), bytes_by_device(split, Result::item_bytes))) { // Count first.
    const auto ones = [&](chunk& c) { return converted<std::size_t>(flags(c)); };
    std::fill(most.begin(), most.end(), 0);
    std::size_t d = 0;
    for (const auto& [begin, count] :
         reduce_chunks<std::size_t>(loop, {}, std::plus{}, ones, untimed_pass()).parts) {
      while (split.offset(d + 1) <= begin)
        ++d;
      most[d] += count;
    }
  }
  Result result(pool, loop, partition(most), "the result of copy_if");
  kept_counts counts(pool.size());
  const auto select_chunk = [&](chunk& c) {
    result.note_source(c, source(c));
    counts.append(c, [&](std::size_t offset, std::size_t* kept) {
      on_backend(c, [&](auto on) { select(on, c, result.at(c.device(), offset), kept); });
    });
  };
  loop.run(select_chunk, waiting_pass());
  return result.finish(counts.totals());
}

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// A container of a range's items, or for a zip a std::tuple of one for each member.
template <class Range>
using selection_t = typename detail::result_buffers_t<Range>::vectors;

/// Returns the elements that satisfy `pred`, in order, as a new sharded_vector. Each stays on the
/// device where it was. The kept rows of a matrix or a ragged vector are a new one of those. For a
/// zip it returns a std::tuple, with a container for each member.
///
/// A host range is streamed through the devices. The input is read once if there is room for all of
/// it again, and is otherwise counted first. Waits for the result. Throws capacity_error if that
/// does not fit, and what chunk_loop::run throws.
template <input_range In, element_function<bool, In> Predicate>
[[nodiscard]] selection_t<In> copy_if(pool_base& pool, const In& in, Predicate pred) {
  using namespace detail;
  builtin_loop loop(pool, work_key::of<void(model_t<In>, Predicate)>("copy_if"));
  const auto source = loop.reads(in);
  return keep_flagged<result_buffers_t<In>>(
      pool, loop, source, [&](chunk& c) { return mapped<bool>(source(c), pred); },
      [&](auto on, chunk& c, auto out, std::size_t* kept) {
        select_items(on, c.size(), source(c), of_element<bool, iterator_t<In>>(pred), out, kept);
      });
}

/// The same, but it keeps in[i] where `pred` is true of stencil[i].
template <input_range In, input_range Stencil, element_function<bool, Stencil> Predicate>
[[nodiscard]] selection_t<In> copy_if(pool_base& pool, const In& in, const Stencil& stencil,
                                      Predicate pred) {
  using namespace detail;
  builtin_loop loop(pool, work_key::of<void(model_t<In>, model_t<Stencil>, Predicate)>("copy_if"));
  const auto source = loop.reads(in);
  const auto tested = loop.reads(stencil);
  const auto flags = [&](chunk& c) { return mapped<bool>(tested(c), pred); };
  return keep_flagged<result_buffers_t<In>>(
      pool, loop, source, flags, [&](auto on, chunk& c, auto out, std::size_t* kept) {
        select_flagged(on, c.size(), source(c), flags(c), out, kept);
      });
}

YOKE_ACCEPTS(copy_if, "(pool, range, pred) or (pool, range, stencil range, pred), where pred takes "
                      "an element, or each member of a zip." YOKE_RANGES);

} // namespace yoke::inline YOKE_ABI

#pragma once

#include <yoke/algorithm/copy_if.hpp>
#include <yoke/detail/algorithm/run_ends.hpp>
#include <yoke/detail/cpu/reduce_by_key.hpp>
#include <yoke/detail/cuda/reduce_by_key.hpp>

#include <utility>

namespace yoke::inline YOKE_ABI {

/// Returns two new vectors: for each run of equal neighbouring keys, its first key, and its values
/// combined in order. `op` need only be associative. For a zip there is a std::tuple of vectors.
///
/// Host ranges are streamed through the devices. Waits for the result. Throws capacity_error unless
/// there is room for as many keys and values again, invalid_argument if the lengths differ, and
/// what chunk_loop::run throws.
template <input_range Keys, bindable_range Values,
          range_comparator<Keys> Equal = ::cuda::std::equal_to<>,
          binary_operator<range_value_t<Values>> Op = ::cuda::std::plus<>>
[[nodiscard]] std::pair<selection_t<Keys>, selection_t<Values>>
reduce_by_key(pool_base& pool, const Keys& keys, const Values& values, Equal equal = {},
              Op op = {}) {
  using namespace detail;
  using V = value_t<Values>;
  using A = accumulator_t<V, Op>;
  using ends_type = run_ends<value_t<Keys>, V>;
  builtin_loop loop(pool,
                    work_key::of<void(model_t<Keys>, model_t<Values>, Equal, Op)>("reduce_by_key"));
  const auto key_source = loop.reads(keys);
  const auto value_source = loop.reads(values);
  const partition& split = loop.fixed_partition();
  const char* const what = "the result of reduce_by_key";
  require_memory(runtime_of(pool), what,
                 bytes_by_device(split, result_buffers_t<Keys>::item_bytes +
                                            result_buffers_t<Values>::item_bytes));
  result_buffers_t<Keys> run_keys(pool, loop, split, what);
  result_buffers_t<Values> sums(pool, loop, split, what);
  using keys_out = decltype(run_keys.at(0, 0));
  using sums_out = decltype(sums.at(0, 0));
  auto combine = returning<A>(accumulating<V>(op));

  std::vector<ends_type> ends(pool.size());
  const auto reduce_chunk = [&](chunk& c) {
    const std::size_t d = c.device();
    run_keys.note_source(c, key_source(c));
    sums.note_source(c, value_source(c));
    if (c.pass() > 0) finish_downloads(c);
    const ends_type before = ends[d];
    std::size_t* const runs = c.scratch<std::size_t>(1).data();
    const auto reduce = [&](std::size_t n, auto k, auto v, std::size_t offset) {
      on_backend(c, [&](auto on) {
        reduce_runs<A>(on, n, k, v, equal, combine, run_keys.at(d, offset), sums.at(d, offset),
                       runs);
      });
    };
    auto k = converted<value_t<Keys>>(key_source(c));
    auto v = converted<A>(value_source(c));
    c.pass() == 0 ? reduce(c.size(), k, v, 0)
                  : reduce(c.size() + 1, prepend(before.last_key, k),
                           prepend(static_cast<A>(before.last_sum), v), before.runs - 1);
    launch(c, 1,
           update_ends<ends_type, decltype(k), keys_out, sums_out>{
               before, k, c.size(), run_keys.at(d, 0), sums.at(d, 0), runs, c.carry<ends_type>()});
    c.download(&ends[d], c.carry<ends_type>());
  };
  loop.run(reduce_chunk, waiting_pass());

  if (is_spread(split)) {
    on_one_thread(pool, largest_share(split), ends,
                  join_runs<A, callable<bool, portable_t<Equal>>, decltype(combine)>{
                      returning<bool>(equal), combine});
    const auto mend_first_run = [&](shard& s) {
      if (const std::size_t d = s.device(); ends[d].continues)
        launch(s, 1,
               write_first_run<ends_type, keys_out, sums_out>{ends[d], run_keys.at(d, 0),
                                                              sums.at(d, 0)});
    };
    runtime_of(pool).on_devices("reduce_by_key: borders", split, mend_first_run, false);
  }
  std::vector<std::size_t> counts;
  for (const ends_type& own : ends)
    counts.push_back(own.runs);
  return {run_keys.finish(counts), sums.finish(counts)};
}

YOKE_ACCEPTS(reduce_by_key, "(pool, keys, values, equal, op), where equal compares two keys and op "
                            "combines two values." YOKE_RANGES);

} // namespace yoke::inline YOKE_ABI

#pragma once

#include <yoke/algorithm/detail/compaction.hpp>

#include <utility>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The two ends of a shard after it has been reduced by itself.
template <class K, class V>
struct shard_ends {
  std::size_t runs = 0;
  K first_key{}, last_key{}; ///< Of its input.
  K first_run_key{}, last_run_key{};
  V first_sum{}, last_sum{};
  bool continues = false; ///< Its first run began on an earlier device.
};

/// A run that crosses borders ends up on the last device that it touches.
template <class A, class Equal, class Op>
struct join_runs {
  Equal equal;
  Op op;
  template <class Ends>
  __host__ __device__ void operator()(Ends* shards, std::size_t count) const {
    Ends* earlier = nullptr;
    A open_sum{}; // Of the last run so far, not yet rounded.
    for (Ends* s = shards; s != shards + count; ++s) {
      if (s->runs == 0) continue;
      s->continues = earlier != nullptr && equal(earlier->last_key, s->first_key);
      if (s->continues) {
        s->first_run_key = earlier->last_run_key;
        open_sum = op(open_sum, static_cast<A>(s->first_sum));
        s->first_sum = open_sum;
        if (s->runs == 1) s->last_run_key = s->first_run_key;
        --earlier->runs;
      }
      if (!s->continues || s->runs > 1) open_sum = s->last_sum;
      earlier = s;
    }
  }
};

template <class A, class K, class V, class Values, class Equal, class Op>
void reduce_shard_by_key(chunk& c, const K* keys, Values values, K* run_keys, V* sums, Equal equal,
                         Op op, shard_ends<K, V>& ends) {
  const auto same = returning<bool>(equal);
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu()) { // Thrust's own reduce_by_key finds too many runs if a key is NaN.
    std::size_t* const runs = c.s.scratch<std::size_t>(1).data();
    const auto reduce = [&](auto n) {
      cub_call(c.s, [&](void* storage, std::size_t& bytes) {
        using dispatch =
            cub::DispatchReduceByKey<const K*, K*, Values, V*, std::size_t*,
                                     std::remove_const_t<decltype(same)>, Op, decltype(n), A>;
        return dispatch::Dispatch(storage, bytes, keys, run_keys, values, sums, runs, same, op, n,
                                  c.s.stream());
      });
    };
    c.size <= max_chunk_items ? reduce(chunk_count(c.size)) : reduce(wide_count(c.size));
    fetch(c.d, &ends.runs, runs);
    c.d.link.flush();
    // CUB may give a run's last key, which shows when equal keys can differ.
    if constexpr (!std::is_integral_v<K> || !is_standard<Equal, ::cuda::std::equal_to, K>)
      select_run_starts<K, callable<bool, portable_t<Equal>>>(c, {keys, {}, same}, run_keys);
  }
#endif
#if YOKE_HAS_CPU
  for (std::size_t i = 0; !c.d.is_gpu() && i < c.size; ++ends.runs) {
    run_keys[ends.runs] = keys[i];
    A sum = values[static_cast<std::ptrdiff_t>(i)];
    for (++i; i < c.size && same(keys[i - 1], keys[i]); ++i)
      sum = op(sum, values[static_cast<std::ptrdiff_t>(i)]);
    sums[ends.runs] = sum;
  }
#endif
  fetch(c.d, &ends.first_key, keys);
  fetch(c.d, &ends.last_key, keys + c.size - 1);
  fetch(c.d, &ends.last_run_key, run_keys + ends.runs - 1);
  fetch(c.d, &ends.first_sum, sums);
  fetch(c.d, &ends.last_sum, sums + ends.runs - 1);
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// For each run of equal neighbouring keys, its first key and its values combined in order.
template <detail::stored_range Keys, detail::input_range Values,
          detail::comparator<Keys> Equal = ::cuda::std::equal_to<>,
          detail::functor<detail::value_t<Values>, detail::value_t<Values>, detail::value_t<Values>>
              Op = ::cuda::std::plus<>>
[[nodiscard]] std::pair<sharded_vector<detail::value_t<Keys>>,
                        sharded_vector<detail::value_t<Values>>>
reduce_by_key(pool_base& pool, const Keys& keys, const Values& values, Equal equal = {},
              Op op = {}) {
  using namespace detail;
  using K = value_t<Keys>;
  using V = value_t<Values>;
  using A = accumulator_t<V, Op>;
  auto combine = returning<A>(accumulating<V>(op));
  require_one_length("reduce_by_key", std::size(keys), std::size(values));
  const auto& resident_keys = made_resident(pool, keys, values);
  const auto& resident_values = made_resident(pool, values, resident_keys);
  auto key_source = reading(resident_keys);
  auto value_source = reading(resident_values);
  sweep items(pool, work_key::of<void(K, V, Equal, Op)>("reduce_by_key"),
              {&key_source, &value_source});
  const partition& split = items.fix_split();
  require_memory(items.pool(), "the result of reduce_by_key",
                 bytes_by_device(split, sizeof(K) + sizeof(V)));
  growing_result<K> run_keys(pool, split, "the result of reduce_by_key");
  growing_result<V> sums(pool, split, "the result of reduce_by_key");

  std::vector<shard_ends<K, V>> ends(pool.size());
  items.waits = true;
  items.longest_chunk = item_limit;
  items.run([&](chunk& c) {
    const std::size_t d = c.d.index;
    reduce_shard_by_key<A>(c, key_source.at(c), mapped<A>(value_source.at(c), unchanged{}),
                           run_keys.on(d), sums.on(d), equal, combine, ends[d]);
  });
  const auto largest = std::ranges::max_element(split.counts());
  if (*largest < split.total()) {
    on_one_thread(items.pool(), static_cast<std::size_t>(largest - split.counts().begin()), ends,
                  join_runs<A, callable<bool, portable_t<Equal>>, decltype(combine)>{
                      returning<bool>(equal), combine});
    items.pool().on_devices(
        "reduce_by_key: borders", split,
        [&](shard& s) {
          const shard_ends<K, V>& own = ends[s.device()];
          if (!own.continues) return;
          deposit(access::device_of(s), run_keys.on(s.device()), &own.first_run_key);
          deposit(access::device_of(s), sums.on(s.device()), &own.first_sum);
        },
        false);
  }
  std::vector<std::size_t> counts(pool.size());
  std::ranges::transform(ends, counts.begin(), &shard_ends<K, V>::runs);
  return {run_keys.finish(counts), sums.finish(counts)};
}

} // namespace YOKE_ABI
} // namespace yoke

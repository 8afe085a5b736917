#pragma once

#include <yoke/algorithm/detail/sweep.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class F>
struct assign_at {
  T* out;
  std::size_t first;
  F f;
  __host__ __device__ void operator()(std::size_t i) const { out[i] = f(first + i); }
};

template <class Out, class F>
void tabulate(pool_base& pool, const char* label, Out& out, F f) {
  using T = value_t<Out>;
  auto target = writing(out);
  sweep(pool, work_key::of<void(T, F)>(label), {&target}).run([&](chunk& c) {
    launch(c.d, c.size,
           assign_at<T, callable<T, portable_t<F>>>{target.at(c), c.first, returning<T>(f)});
  });
}

template <class T>
struct constant {
  T value;
  __host__ __device__ T operator()(std::size_t /*i*/) const { return value; }
};

template <class T>
struct progression {
  T init, step;
  __host__ __device__ T operator()(std::size_t i) const {
    using W = widened_t<T>;
    return static_cast<T>(static_cast<W>(init) + static_cast<W>(step) * static_cast<W>(i));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] = f(i).
template <detail::output_range Out, detail::functor<detail::value_t<Out>, std::size_t> F>
void tabulate(pool_base& pool, Out&& out, F f) {
  detail::tabulate(pool, "tabulate", out, f);
}

template <detail::output_range Out>
void fill(pool_base& pool, Out&& out, const detail::value_t<Out>& value) {
  detail::tabulate(pool, "fill", out, detail::constant<detail::value_t<Out>>{value});
}

/// out[i] = init + step * i.
template <detail::output_range Out>
void sequence(pool_base& pool, Out&& out, detail::value_t<Out> init = 0,
              detail::value_t<Out> step = 1) {
  detail::tabulate(pool, "sequence", out, detail::progression<detail::value_t<Out>>{init, step});
}

} // namespace YOKE_ABI
} // namespace yoke

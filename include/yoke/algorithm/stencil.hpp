#pragma once

#include <yoke/algorithm/detail/halo.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class U, class F>
struct stencil_at {
  const T* in;
  U* out;
  std::size_t first, width;
  F f;
  __host__ __device__ void operator()(std::size_t i) const {
    out[i] = f(neighbours<T>(in + i, first + i, width));
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] = f(the neighbours of in[i]). `f` may read at most `width` elements to each side, which a
/// debug build asserts. For a grid stored by rows, that is a row's length for five points, and one
/// more for nine. `out` must be another vector, and line up.
///
/// The halos travel while the interior of each shard is computed.
template <detail::sharded_range In, detail::output_range Out,
          detail::functor<detail::value_t<Out>, neighbours<detail::value_t<In>>> F>
  requires detail::sharded_range<Out>
void stencil(pool_base& pool, const In& in, Out&& out, std::size_t width, edges ends, F f) {
  using namespace detail;
  using T = value_t<In>;
  using U = value_t<Out>;
  using step = stencil_at<T, U, callable<U, portable_t<F>>>;
  auto source = reading(in);
  auto target = writing(out);
  sweep items(pool, work_key::of<void(T, U, F)>("stencil"), {&source, &target});
  if (items.size() == 0) return;
  if (overlap_of(source.extent(), target.extent()) != overlap::none)
    throw invalid_argument(
        "a stencil cannot work in place. Write to a second vector, and swap the two.");

  const halos borders(*source.resident, width, ends);
  items.longest_chunk = item_limit;
  items.pool().send("stencil: halos", borders.copies, [&] {
    items.run([&](chunk& c) {
      if (c.size > 2 * width)
        launch(c.d, c.size - 2 * width,
               step{source.at(c) + width, target.at(c) + width, c.first + width, width,
                    returning<U>(f)});
    });
  });
  items.pool().on_devices(
      "stencil: borders", source.resident->partition,
      [&](shard& s) {
        device& d = access::device_of(s);
        for (const halos::strip& strip : borders.strips[d.index]) {
          U* const to = reinterpret_cast<U*>(target.resident->at(
              d.index, strip.first - target.resident->partition.offset(d.index)));
          launch(d, strip.count,
                 step{borders.complete<T>(d, strip), to, strip.first, width, returning<U>(f)});
        }
      },
      false);
}

} // namespace YOKE_ABI
} // namespace yoke

// A step of particles by hand: one fused kernel and two copies on each card. A particle can reach
// only the neighbouring cards, and the order of the particles is lost.
#pragma once

#include "cards.hpp"

#include <array>

namespace bench::particles {

constexpr int cells = 4096;

struct particle {
  float x, speed, mass;
  std::uint32_t fate;
};

inline particle seed(std::size_t i, std::size_t n) {
  const auto fate = static_cast<std::uint32_t>(i * 2654435761U);
  return {static_cast<float>(static_cast<double>(i) * cells / static_cast<double>(n)),
          static_cast<float>(i % 17) / 4 - 2, 1, fate};
}

struct offspring {
  __host__ __device__ int operator()(particle p) const {
    return p.fate >> 26 == 0 ? 0 : p.fate >> 26 == 1 ? 2 : 1;
  }
};

struct advance {
  __host__ __device__ particle operator()(particle p, std::size_t child) const {
    const float x = p.x + p.speed < 0 ? p.x + p.speed + cells : p.x + p.speed;
    return {x < cells ? x : x - cells, p.speed, p.mass,
            p.fate * 1664525U + (child == 0 ? 1013904223U : 12345U)};
  }
};

/// A card's three lists: those that stay, those that go left and those that go right.
struct lists {
  particle* items[3]; // NOLINT(modernize-avoid-c-arrays): device code.
  unsigned* counts;
};

static __global__ void step_kernel(const particle* now, std::size_t n, float begin, float end,
                                   lists out) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const unsigned lane = threadIdx.x % 32;
  const particle p = i < n ? now[i] : particle{};
  const int children = i < n ? offspring{}(p) : 0;
  for (int child = 0; child < 2; ++child) {
    const particle next = advance{}(p, static_cast<std::size_t>(child));
    const bool stays = child < children && next.x >= begin && next.x < end;
    const unsigned staying = __ballot_sync(~0U, stays);
    unsigned first = lane == 0 && staying != 0 ? atomicAdd(out.counts, __popc(staying)) : 0;
    first = __shfl_sync(~0U, first, 0);
    if (stays) {
      out.items[0][first + __popc(staying & ((1U << lane) - 1))] = next;
    } else if (child < children) {
      (p.speed < 0 ? out.items[1]
                   : out.items[2])[atomicAdd(out.counts + (p.speed < 0 ? 1 : 2), 1)] = next;
    }
  }
}

class by_hand : public cards {
public:
  std::size_t crossed_bytes = 0;

  /// Each card starts with the particles of its cells, and has room for twice as many.
  by_hand(const yoke::partition& grid, const std::vector<particle>& all) : grid_(grid) {
    each([&](std::size_t d) {
      std::vector<particle> own = all;
      std::erase_if(own, [&](particle p) { return p.x < border(d) || p.x >= border(d + 1); });
      const std::size_t room = 2 * own.size();
      shards_.push_back(
          {allocate<particle>(room, own),
           own.size(),
           {{allocate<particle>(room), allocate<particle>(room), allocate<particle>(room)},
            allocate<unsigned>(3)}});
    });
  }

  [[nodiscard]] std::size_t size(std::size_t d) const { return shards_[d].n; }

  void step() {
    each([&](std::size_t d) {
      const shard& s = shards_[d];
      check(cudaMemsetAsync(s.out.counts, 0, 3 * sizeof(unsigned), streams[d]));
      step_kernel<<<static_cast<unsigned>(s.n / 256 + 1), 256, 0, streams[d]>>>(
          s.now, s.n, border(d), border(d + 1), s.out);
      copy(d, counts_ + 3 * d, s.out.counts, 3);
    });
    each_stream([&](std::size_t d) {
      check(cudaStreamSynchronize(streams[d]));
      std::swap(shards_[d].now, shards_[d].out.items[0]);
      shards_[d].n = counts_[3 * d];
    });
    std::vector<particle*> targets(3 * count);
    for (std::size_t d = 0; d < count; ++d)
      for (const std::size_t list : {1, 2}) {
        shard& to = shards_[neighbour(d, list)];
        targets[3 * d + list] = to.now + to.n;
        to.n += counts_[3 * d + list];
        crossed_bytes += counts_[3 * d + list] * sizeof(particle);
      }
    each([&](std::size_t d) {
      for (const std::size_t list : {1, 2})
        copy(d, targets[3 * d + list], shards_[d].out.items[list], counts_[3 * d + list]);
      record(d);
    });
    each_stream([&](std::size_t d) {
      for (const std::size_t list : {1, 2})
        await(d, neighbour(d, list));
    });
  }

private:
  struct shard {
    particle* now;
    std::size_t n;
    lists out;
  };

  yoke::partition grid_;
  std::vector<shard> shards_;
  unsigned* counts_ = allocate_pinned<unsigned>(3 * count);

  [[nodiscard]] float border(std::size_t d) const { return static_cast<float>(grid_.offset(d)); }
  [[nodiscard]] std::size_t neighbour(std::size_t d, std::size_t list) const {
    return (d + (list == 1 ? count - 1 : 1)) % count;
  }
};

} // namespace bench::particles

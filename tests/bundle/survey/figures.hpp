// What the survey measures of a machine, and how it is printed. Rates are in GB/s, and times in
// microseconds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

namespace survey {

/// One direction between two cards that have peer access.
struct peer_figures {
  double copy = 0, kernel_read = 0, latency = 0;
};

struct card_figures {
  std::string name;
  std::size_t memory = 0;
  int generation = 0;
  bool has_watchdog = false, is_integrated = false, has_concurrent_managed = true;
  double bandwidth = 0, tflops = 0;
  double upload = 0, download = 0, both_ways = 0, kernel_read = 0;
  std::vector<double> beside;     ///< By ordinal: the sum of both cards' uploads at once.
  std::vector<peer_figures> from; ///< By ordinal, and all zero without peer access.

  [[nodiscard]] double link() const { return (upload + download) / 2; }
};

/// The names are those of the rig's `p2p=`.
enum class peer_access : std::uint8_t { none, all, corrupt, hang };

struct machine_figures {
  std::vector<card_figures> cards;
  peer_access peers = peer_access::none;
  double all_links = 0;   ///< Every card's uploads and downloads at once.
  double host_copies = 0; ///< Reads and writes of threads' copies. It is 0 if they take no time.
  std::size_t host_threads = 0;
  double launch_call = 0, copy_call = 0, event_call = 0, launch_and_wait = 0;
  // These need two cards.
  double two_threads_slowdown = 0;            ///< Of launches on two cards, over those on one.
  double staged_copy = 0, staged_latency = 0; ///< From card 0 to card 1, without peer access.
};

/// Prints a row for each card with `cell(row, column)`, and a dash for a cell that is 0.
template <class Cell>
void print_pairs(const char* title, std::size_t cards, Cell cell) {
  std::printf("%s\n", title);
  for (std::size_t row = 0; row < cards; ++row) {
    std::printf("%4zu", row);
    for (std::size_t column = 0; column < cards; ++column) {
      const double value = cell(row, column);
      value > 0 ? std::printf(" %7.1f", value) : std::printf(" %7s", "-");
    }
    std::printf("\n");
  }
}

inline void print(const machine_figures& m) {
  std::printf("card  TFLOPS  GB/s: own memory  upload  download  both ways  kernel reads host\n");
  for (std::size_t i = 0; i < m.cards.size(); ++i) {
    const card_figures& c = m.cards[i];
    std::printf("%4zu %7.1f %17.0f %7.1f %9.1f %10.1f %18.1f  %s\n", i, c.tflops, c.bandwidth,
                c.upload, c.download, c.both_ways, c.kernel_read, c.name.c_str());
  }
  std::printf("all links, both ways at once: %.1f GB/s\n", m.all_links);
  if (m.host_copies > 0)
    std::printf("host memory: %.1f GB/s read and written by %zu threads\n", m.host_copies,
                m.host_threads);
  std::printf("calls, in us: launch %.2f, copy %.2f, event %.2f, launch and wait %.2f\n",
              m.launch_call, m.copy_call, m.event_call, m.launch_and_wait);
  const std::size_t n = m.cards.size();
  if (n < 2) return;
  std::printf("launches from two threads on two cards take %.2f times as long as from one\n",
              m.two_threads_slowdown);
  std::printf("a copy from card 0 to card 1 without peer access: %.1f GB/s, %.1f us\n",
              m.staged_copy, m.staged_latency);
  print_pairs("uploads to two cards at once, in GB/s", n,
              [&](std::size_t a, std::size_t b) { return m.cards[a].beside[b]; });
  if (m.peers != peer_access::all) return;
  print_pairs("copies to each row's card from each peer, in GB/s", n,
              [&](std::size_t a, std::size_t b) { return m.cards[a].from[b].copy; });
  print_pairs("the same, read by a kernel", n,
              [&](std::size_t a, std::size_t b) { return m.cards[a].from[b].kernel_read; });
  print_pairs("a small copy, in us", n,
              [&](std::size_t a, std::size_t b) { return m.cards[a].from[b].latency; });
}

} // namespace survey

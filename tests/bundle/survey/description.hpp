// Turns a machine's figures into a description for the virtual rig. The constants are those of the
// rig's model, which tests/vrig/README.md gives. tests/bundle/check-survey fails if they drift.
#pragma once

#include "figures.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>
#include <tuple>

namespace survey {

struct rig_card {
  const char *word, *name;
  int generation;
  double bandwidth, tflops;
};

/// The rig's cards that CUDA 13 supports.
inline constexpr std::array<rig_card, 9> rig_cards{{
    {"rtx5090", "NVIDIA GeForce RTX 5090", 12, 1792, 104.8},
    {"h100", "NVIDIA H100 80GB HBM3", 9, 3350, 67},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 8, 1008, 82.6},
    {"rtx3090", "NVIDIA GeForce RTX 3090", 8, 936, 35.6},
    {"rtx3080", "NVIDIA GeForce RTX 3080", 8, 760, 29.8},
    {"rtx3060", "NVIDIA GeForce RTX 3060", 8, 360, 12.7},
    {"titanrtx", "NVIDIA TITAN RTX", 7, 672, 16.3},
    {"rtx2080ti", "NVIDIA GeForce RTX 2080 Ti", 7, 616, 13.4},
    {"t4", "Tesla T4", 7, 320, 8.1},
}};

inline constexpr double rig_launch_call = 3, rig_copy_call = 2.3;
/// The shares of a link that pipelined staging reaches: one copy, and both directions together.
inline constexpr double rig_staged_share = 0.77, rig_all_staged_share = 0.9;

/// A rate under this share of another is slower, and not noise.
inline constexpr double clearly_less = 0.92;

/// Returns the same model, or else the closest in its rates of those in the nearest generation. The
/// generation comes first because the rig's cards are peers only within one.
inline const rig_card& nearest_model(const card_figures& card) {
  return *std::ranges::min_element(rig_cards, {}, [&](const rig_card& model) {
    return std::tuple(card.name != model.name, std::abs(card.generation - model.generation),
                      std::abs(std::log(card.bandwidth / model.bandwidth)) +
                          std::abs(std::log(card.tflops / model.tflops)));
  });
}

/// Numbers the groups of cards that `joined(a, b)` connects, from 1. A card alone gets 0.
template <class Joined>
std::vector<std::size_t> groups(std::size_t cards, Joined joined) {
  std::vector<std::size_t> group(cards);
  std::size_t count = 0;
  for (std::size_t first = 0; first < cards; ++first) {
    if (group[first] != 0) continue;
    group[first] = ++count;
    std::vector<std::size_t> members{first};
    for (std::size_t next = 0; next < members.size(); ++next)
      for (std::size_t other = 0; other < cards; ++other)
        if (group[other] == 0 && joined(members[next], other))
          group[members.emplace_back(other)] = count;
    if (members.size() > 1) continue;
    group[first] = 0;
    --count;
  }
  return group;
}

/// Returns the rate of host memory, or infinity if there is no sign of a limit. A few threads may
/// not fill it, so the links' rate counts too.
inline double host_memory(const machine_figures& m) {
  return m.host_copies > 0 ? std::max(m.host_copies, m.all_links) : HUGE_VAL;
}

/// Returns true if two cards together gain less than half of the slower one's rate, and host memory
/// is not the cause. A link under a tenth of the other is lost in the noise.
inline bool share_uplink(const machine_figures& m, std::size_t a, std::size_t b) {
  const auto [slow, fast] = std::minmax(m.cards[a].upload, m.cards[b].upload);
  const double together = m.cards[a].beside[b];
  return slow > fast / 10 && together < fast + slow / 2 && together < clearly_less * host_memory(m);
}

/// Returns true if the staged copy's rate is nearer to that of a pipeline than to that of a
/// download and then an upload.
inline bool is_staging_pipelined(const machine_figures& m) {
  const double out = m.cards[0].download, in = m.cards[1].upload, in_turn = 1 / (1 / out + 1 / in);
  double pipelined = std::min(rig_staged_share * std::min(out, in), host_memory(m) / 2);
  if (share_uplink(m, 0, 1))
    pipelined = std::min(pipelined, rig_all_staged_share * std::max(out, in) / 2);
  return std::abs(m.staged_copy - pipelined) < std::abs(m.staged_copy - in_turn);
}

/// Writes a card's `peer` and `kernel_read`, where its link does not explain what was measured. The
/// rig has one of each for a card, so they are those of its fastest peer.
inline void describe_remote_access(std::ostream& out, const machine_figures& m,
                                   const card_figures& card) {
  constexpr double least_bridge_gain = 1.2; // The rig takes any gain as a link of its own.
  const auto peer = std::ranges::max_element(card.from, {}, &peer_figures::copy);
  const card_figures& other = m.cards[static_cast<std::size_t>(peer - card.from.begin())];
  const bool has_bridge = peer->copy > least_bridge_gain * card.link();
  if (has_bridge ||
      (peer->copy > 0 && peer->copy < clearly_less * std::min(card.link(), other.link())))
    out << ":peer=" << peer->copy;

  double read = HUGE_VAL;
  if (!has_bridge && card.kernel_read < clearly_less * card.upload) read = card.kernel_read;
  if (peer->kernel_read < clearly_less * peer->copy) read = std::min(read, peer->kernel_read);
  if (read < HUGE_VAL) out << ":kernel_read=" << read;
}

inline void describe_card(std::ostream& out, const machine_figures& m, const card_figures& card) {
  const rig_card& model = nearest_model(card);
  out << model.word << ":mem=" << (card.memory >> 20) << "M"
      << ":speed=" << std::sqrt(card.bandwidth / model.bandwidth * card.tflops / model.tflops)
      << ":link=" << card.link()
      << ":duplex=" << std::clamp(card.both_ways / card.link(), 1.0, 2.0);
  describe_remote_access(out, m, card);
  if (card.has_watchdog) out << ":display";
  if (card.is_integrated) out << ":integrated";
  if (!card.has_concurrent_managed) out << ":concurrent_managed=0";
}

inline double median_peer_latency(const machine_figures& m) {
  std::vector<double> all;
  for (const card_figures& card : m.cards)
    for (const peer_figures& peer : card.from)
      if (peer.copy > 0) all.push_back(peer.latency);
  std::ranges::sort(all);
  return all.at(all.size() / 2);
}

/// Returns the words for the machine, without `simulated`.
inline std::string description(const machine_figures& m) {
  const std::size_t n = m.cards.size();
  const auto uplinks =
      groups(n, [&](std::size_t a, std::size_t b) { return share_uplink(m, a, b); });
  const auto islands =
      groups(n, [&](std::size_t a, std::size_t b) { return m.cards[a].from[b].copy > 0; });
  const bool has_islands = m.peers == peer_access::all && islands != decltype(islands)(n, 1);

  std::ostringstream out;
  out.precision(3);
  for (std::size_t i = 0; i < n; ++i) {
    describe_card(out, m, m.cards[i]);
    if (uplinks[i] != 0) out << ":uplink=" << uplinks[i];
    if (has_islands) out << ":island=" << (islands[i] != 0 ? islands[i] : n + i);
    out << ' ';
  }
  if (n > 1) {
    constexpr std::array access{"none", "all", "corrupt", "hang"};
    out << "p2p=" << access.at(static_cast<std::size_t>(m.peers)) << ' ';
    if (m.peers == peer_access::all) out << "peer_latency=" << median_peer_latency(m) << ' ';
    if (is_staging_pipelined(m)) out << "staging=pipelined ";
    if (m.two_threads_slowdown > 1.5) out << "driver_lock "; // Taking turns would give 2.
  }
  if (m.host_copies > 0) out << "host_memory=" << std::lround(host_memory(m)) << ' ';
  out << "call_cost=" << (m.launch_call + m.copy_call) / (rig_launch_call + rig_copy_call);
  return out.str();
}

} // namespace survey

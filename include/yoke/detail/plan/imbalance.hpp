#pragma once

#include <yoke/detail/plan/floating.hpp>
#include <yoke/plan/policy.hpp>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

namespace yoke::detail {

/// Says where devices differ by more than a quarter, and what each policy would make of that.
inline std::vector<std::string> describe_imbalance(device_span devices) {
  constexpr double even_enough = 0.75;
  const auto count = static_cast<double>(devices.size());
  const auto memory = [](const device_info& d) { return static_cast<double>(d.available_memory); };
  const auto sum = [&](auto value) {
    double total = 0;
    for (const device_info& d : devices)
      total += std::invoke(value, d);
    return total;
  };
  std::vector<std::string> lines;
  const auto compare = [&](const char* what, auto value, auto gain) {
    const auto [low, high] = std::ranges::minmax_element(devices, {}, value);
    const double least = std::invoke(value, *low), ratio = least / std::invoke(value, *high);
    if (!is_finite(ratio) || least <= 0 || ratio >= even_enough) return;
    lines.push_back(
        text({"Imbalance in ", what, ": ",
              device_text(static_cast<std::size_t>(low - devices.begin()), *low), " has ",
              decimal(ratio, 2), " of the best. ", gain(least, sum(value) / (count * least))}));
  };
  if (devices.empty()) return lines;
  compare("memory", memory, [](double /*least*/, double gain) {
    return text({"memory_weighted fits ", decimal(gain, 2), "x the batch that equal shares do."});
  });
  const auto compare_speed = [&](const char* what, double device_info::* speed) {
    compare(what, speed, [&](double least, double gain) {
      double slowest = 0; // The time of one unit of work, split by memory.
      for (const device_info& d : devices)
        slowest = std::max(slowest, memory(d) / sum(memory) / (d.*speed));
      return text({"Where that is the bound, throughput_weighted is ", decimal(gain, 2),
                   "x as fast as equal_split, and memory_weighted ",
                   decimal(1 / (count * least * slowest), 2), "x."});
    });
  };
  compare_speed("FLOPS", &device_info::flops);
  compare_speed("memory bandwidth", &device_info::memory_bandwidth);
  return lines;
}

} // namespace yoke::detail

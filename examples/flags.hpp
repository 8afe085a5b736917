// Command lines for the examples that take one.
#pragma once

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>
#include <stdexcept>
#include <string>

inline std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

class flags {
public:
  /// Reads `--name value` and `--name=value`. A switch takes no value.
  flags(int argc, char** argv, const std::set<std::string>& options,
        const std::set<std::string>& switches) {
    for (int i = 1; i < argc; ++i) {
      const std::string word = argv[i];
      const std::size_t equals = word.find('=');
      const std::string name = word == "-h" ? "--help" : lower_case(word.substr(0, equals));
      if (switches.contains(name) && equals == std::string::npos) {
        values_[name] = "";
      } else if (!options.contains(name)) {
        throw std::invalid_argument("unknown flag " + word + ". See --help.");
      } else if (equals != std::string::npos) {
        values_[name] = word.substr(equals + 1);
      } else if (++i < argc) {
        values_[name] = argv[i];
      } else {
        throw std::invalid_argument(name + " needs a value. See --help.");
      }
    }
  }

  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  [[nodiscard]] std::string text(const std::string& name, const std::string& otherwise = "") const {
    return has(name) ? values_.at(name) : otherwise;
  }

  /// Without blanks around it, and in lower case.
  [[nodiscard]] std::string word(const std::string& name, const std::string& otherwise = "") const {
    std::string value = lower_case(text(name, otherwise));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    return value.erase(0, value.find_first_not_of(" \t\r\n"));
  }

  /// A whole number from `least` up to 2^53.
  [[nodiscard]] std::size_t count(const std::string& name, std::size_t otherwise,
                                  std::size_t least = 1) const {
    return has(name) ? number(name, least, false) : otherwise;
  }

  /// As in 4096, 300M or 1.5GiB, where K is 1024.
  [[nodiscard]] std::size_t bytes(const std::string& name) const {
    return has(name) ? number(name, 0, true) : 0;
  }

private:
  std::map<std::string, std::string> values_;

  [[nodiscard]] std::size_t number(const std::string& name, std::size_t least, bool is_size) const {
    const std::string value = word(name);
    char* end = nullptr;
    double amount = std::strtod(value.c_str(), &end);
    std::string unit = end;
    const bool has_digits = unit != value;
    std::erase(unit, ' ');
    if (const std::size_t power = std::string("kmgt").find(unit[0]);
        is_size && power != std::string::npos) {
      amount = std::round(std::ldexp(amount, 10 * static_cast<int>(power + 1)));
      unit.erase(0, unit.starts_with(unit.substr(0, 1) + "i") ? 2 : 1);
    }
    if (!has_digits || !(unit.empty() || (is_size && unit == "b")) ||
        amount != std::floor(amount) || amount < static_cast<double>(least) || amount > 0x1p53)
      throw std::invalid_argument(name + " is \"" + text(name) + "\", but must be " +
                                  (is_size ? "a size such as 4096 or 300M"
                                           : "a whole number from " + std::to_string(least)) +
                                  ", up to 2^53.");
    return static_cast<std::size_t>(amount);
  }
};

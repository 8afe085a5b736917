#pragma once

#include <yoke/detail/util/compilation.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace yoke::detail {

/// Formats `value` with a fixed number of decimals, whatever the locale.
std::string decimal(double value, int decimals);

/// One part of a message. It does not own its text, so use it only as an argument of `text`.
class word {
public:
  word(const char* text) : text_(text) {}
  word(const std::string& text) : text_(text) {}
  word(std::string_view text) : text_(text) {}
  word(double value) : kind_(kind::real), real_(value) {}
  template <std::signed_integral T>
  word(T value) : word(static_cast<double>(value)) {}
  template <std::unsigned_integral T>
  word(T value) : kind_(kind::whole), whole_(value) {}

  void append_to(std::string& out) const;

private:
  enum class kind : std::uint8_t { text, whole, real };

  kind kind_ = kind::text;
  std::string_view text_;
  std::uint64_t whole_ = 0;
  double real_ = 0;
};

/// Joins strings and numbers. Doubles get the fewest digits that read back exactly.
std::string text(std::initializer_list<word> words);

std::string bytes_text(double bytes);

std::string bytes_text(std::size_t bytes);

std::string seconds_text(double seconds);

inline constexpr std::string_view blanks = " \t\r\n";

std::string_view trim(std::string_view s);

std::string lower(std::string_view s);

/// Returns the trimmed parts of `s` between any of the separators, leaving out empty ones.
std::vector<std::string_view> split(std::string_view s, std::string_view separators);

/// Returns the number that `s` spells, if it holds nothing else but blanks around it.
template <class T>
std::optional<T> parse_number(std::string_view s) {
  s = trim(s);
  T value{};
  const char* const end = std::to_address(s.end());
  const auto [stop, problem] = std::from_chars(std::to_address(s.begin()), end, value);
  if (problem != std::errc{} || stop != end) return {};
  return value;
}

/// Returns the FNV-1a hash. Unlike std::hash it is the same in every build, so it can be stored and
/// exchanged.
std::uint64_t stable_hash(std::string_view s);

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE std::string decimal(double value, int decimals) {
  std::array<char, 400> digits{};
  char* const first = digits.data();
  return {
      first,
      std::to_chars(first, first + digits.size(), value, std::chars_format::fixed, decimals).ptr};
}

YOKE_INLINE void word::append_to(std::string& out) const {
  std::array<char, 32> digits{};
  char* const first = digits.data();
  char* const last = first + digits.size();
  if (kind_ == kind::text) out += text_;
  if (kind_ == kind::whole) out.append(first, std::to_chars(first, last, whole_).ptr);
  if (kind_ == kind::real) out.append(first, std::to_chars(first, last, real_).ptr);
}

YOKE_INLINE std::string text(std::initializer_list<word> words) {
  std::string out;
  for (const word& w : words)
    w.append_to(out);
  return out;
}

YOKE_INLINE std::string bytes_text(double bytes) {
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < units.size(); ++unit)
    bytes /= 1024;
  return decimal(bytes, unit == 0 ? 0 : 1) + units[unit];
}

YOKE_INLINE std::string bytes_text(std::size_t bytes) {
  return bytes_text(static_cast<double>(bytes));
}

YOKE_INLINE std::string seconds_text(double seconds) {
  if (seconds >= 1) return decimal(seconds, 2) + " s";
  return seconds >= 1e-3 ? decimal(seconds * 1e3, 1) + " ms" : decimal(seconds * 1e6, 1) + " us";
}

YOKE_INLINE std::string_view trim(std::string_view s) {
  s.remove_prefix(std::min(s.find_first_not_of(blanks), s.size()));
  return s.substr(0, s.find_last_not_of(blanks) + 1);
}

YOKE_INLINE std::string lower(std::string_view s) {
  std::string out(s);
  for (char& c : out)
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  return out;
}

YOKE_INLINE std::vector<std::string_view> split(std::string_view s, std::string_view separators) {
  std::vector<std::string_view> parts;
  while (!s.empty()) {
    const std::size_t end = std::min(s.find_first_of(separators), s.size());
    if (const auto part = trim(s.substr(0, end)); !part.empty()) parts.push_back(part);
    s.remove_prefix(std::min(end + 1, s.size()));
  }
  return parts;
}

YOKE_INLINE std::uint64_t stable_hash(std::string_view s) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : s)
    hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

} // namespace yoke::detail
#endif

#pragma once

#include <yoke/detail/util/floating.hpp>
#include <yoke/detail/util/text.hpp>

#include <string>
#include <string_view>

namespace yoke::detail {

/// Returns the length of the valid UTF-8 character that `s` starts with, or 0.
inline std::size_t utf8_length(std::string_view s) {
  const auto byte = [&](std::size_t i) {
    return i < s.size() ? static_cast<unsigned char>(s[i]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = 2U + (lead >= 0xE0) + (lead >= 0xF0);
  for (std::size_t i = 1; i < length; ++i)
    if ((byte(i) & 0xC0) != 0x80) return 0;
  const unsigned start = lead << 8 | byte(1);
  const bool overlong = (start >= 0xE080 && start < 0xE0A0) || (start >= 0xF080 && start < 0xF090);
  const bool surrogate = start >= 0xEDA0 && start < 0xEE00;
  return overlong || surrogate || start >= 0xF490 ? 0 : length;
}

/// Returns `s` as a JSON string. Bytes that are not UTF-8 become U+FFFD.
inline std::string json_string(std::string_view s) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string out = "\"";
  while (!s.empty()) {
    const auto code = static_cast<unsigned char>(s[0]);
    const std::size_t length = utf8_length(s);
    if (length == 0) {
      out += "\\ufffd";
    } else if (code < ' ') {
      out += {'\\', 'u', '0', '0', hex[code / 16], hex[code % 16]};
    } else {
      if (code == '"' || code == '\\') out += '\\';
      out += s.substr(0, length);
    }
    s.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out + '"';
}

inline std::string json_number(double value) { return is_finite(value) ? text({value}) : "null"; }

/// Returns a JSON array of `to_json(value)` for each value.
template <class Range, class ToJson>
std::string json_array(const Range& values, ToJson to_json) {
  std::string out;
  for (const auto& value : values)
    out += text({out.empty() ? "" : ", ", to_json(value)});
  return "[" + out + "]";
}

struct json_member {
  std::string_view name;
  word json;
};

inline std::string json_object(std::initializer_list<json_member> members) {
  std::string out;
  for (const json_member& member : members)
    out += text({out.empty() ? "" : ", ", json_string(member.name), ": ", member.json});
  return "{" + out + "}";
}

} // namespace yoke::detail

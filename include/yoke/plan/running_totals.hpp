#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/floating.hpp>
#include <yoke/detail/plan/text.hpp>
#include <yoke/plan/error.hpp>

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <vector>

namespace yoke::detail {

struct totals_access;

template <class R>
concept number_range = requires(const R& r) {
  std::end(r);
  requires std::is_arithmetic_v<std::remove_cvref_t<decltype(*std::begin(r))>>;
};

} // namespace yoke::detail

namespace yoke {

/// For n items that differ in size, the n + 1 sums of the items before each position. They start at
/// 0 and never fall, as a CSR matrix's row offsets do, and they are at most 2^53.
///
/// Making one copies and checks the numbers once, and its own copies share them. A workload with
/// bad totals is refused when it is used.
class running_totals {
public:
  /// Makes none.
  running_totals() = default;
  template <detail::number_range R>
  running_totals(const R& totals) {
    std::vector<double> copy;
    for (const auto total : totals)
      copy.push_back(static_cast<double>(total));
    adopt(std::move(copy));
  }
  running_totals(std::initializer_list<double> totals) { adopt(totals); }

  [[nodiscard]] bool empty() const noexcept { return size() == 0; }
  [[nodiscard]] std::size_t size() const noexcept { return shared_ ? size_ : 0; }

  /// Returns the sum of items [first, last). Both must be less than `size()`.
  [[nodiscard]] double between(std::size_t first, std::size_t last) const {
    return scale_ * (shared_->totals[first_ + last] - shared_->totals[first_ + first]);
  }

private:
  friend detail::totals_access;

  struct checked {
    std::vector<double> totals;
    std::size_t valid = 0; // The number of totals before the first bad one.
    double largest = 0;    // Of the items.
  };

  std::shared_ptr<const checked> shared_;
  std::size_t first_ = 0, size_ = 0;
  double scale_ = 1;

  void adopt(std::vector<double> totals);
};

} // namespace yoke

namespace yoke::detail {

struct totals_access {
  /// Throws invalid_argument unless there are none, or good ones for `items`.
  static void validate(const running_totals& totals, std::size_t items, std::string_view name);

  /// No item is larger than this.
  static double largest(const running_totals& t) {
    return t.empty() ? 0 : t.scale_ * t.shared_->largest;
  }

  static running_totals slice(running_totals t, std::size_t first, std::size_t items) {
    t.first_ += first;
    t.size_ = items + 1;
    return t;
  }

  static running_totals scaled(running_totals t, std::size_t factor) {
    t.scale_ *= static_cast<double>(factor);
    return t;
  }
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS
namespace yoke {

YOKE_INLINE void running_totals::adopt(std::vector<double> totals) {
  checked made{std::move(totals)};
  double previous = 0;
  for (const double total : made.totals) {
    if (!detail::is_within(total, previous, made.valid == 0 ? 0 : 0x1p53)) break;
    made.largest = std::max(made.largest, total - previous);
    previous = total;
    ++made.valid;
  }
  size_ = made.totals.size();
  shared_ = std::make_shared<const checked>(std::move(made));
}

} // namespace yoke

namespace yoke::detail {

YOKE_INLINE void totals_access::validate(const running_totals& totals, std::size_t items,
                                         std::string_view name) {
  if (totals.empty()) return;
  if (totals.size() - 1 != items)
    throw invalid_argument(
        text({name, " ends at position ", totals.size() - 1, ", but there are ", items,
              " items. Give ", items + 1, " running totals, starting with 0."}));
  const auto& [values, at, largest] = *totals.shared_;
  if (at == values.size()) return;
  throw invalid_argument(text({name, " is ", values[at], " at position ", at,
                               at == 0 ? "" : text({", after ", values[at - 1]}),
                               ". Running totals start at 0, never fall, and are at most 2^53."}));
}

} // namespace yoke::detail
#endif

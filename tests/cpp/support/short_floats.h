// The 16-bit float formats, by arithmetic on their definitions rather than by the library's bit
// work.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace maskwise::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct ShortFloat {
  int fraction_bits;
  int bias;

  int one() const { return 1 << fraction_bits; }
  int infinity() const { return ((2 * bias) + 1) * one(); }

  double decode(std::uint16_t bits) const {
    const int size = bits % 0x8000;
    const double sign = bits >= 0x8000 ? -1 : 1;
    if (size >= infinity()) return size == infinity() ? sign * kInfinity : kNaN;
    const int exponent = size / one();
    const int significand = (size % one()) + (exponent > 0 ? one() : 0);
    return sign * std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  }

  /// Rounds to the nearest, ties to even.
  std::uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    double size = infinity();
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - bias);
      const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      size = std::min(size, ((exponent + bias - 1) * one()) + steps);
    }
    return static_cast<std::uint16_t>(size + (std::signbit(value) ? 0x8000 : 0));
  }
};

inline constexpr ShortFloat kHalf = {.fraction_bits = 10, .bias = 15};
inline constexpr ShortFloat kBrain = {.fraction_bits = 7, .bias = 127};

}  // namespace maskwise::test

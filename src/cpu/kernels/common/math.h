// exp, tanh and sums across lanes.
#pragma once

#include <array>
#include <limits>
#include <numbers>
#include <type_traits>

#include "cpu/simd/simd.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// Where a running maximum starts. Unlike -inf, it can be subtracted from a hidden score.
template <class T>
inline constexpr T kLowest = std::numeric_limits<T>::lowest();

template <class T>
T sum_of(Vec<T> a) {
  return reduce(a, [](Vec<T> x, Vec<T> y) { return x + y; });
}

template <class T>
T max_of(Vec<T> a) {
  return reduce(a, [](Vec<T> x, Vec<T> y) { return max(x, y); });
}

template <class T>
T min_of(Vec<T> a) {
  return reduce(a, [](Vec<T> x, Vec<T> y) { return min(x, y); });
}

/// The mask of the lanes from `first` on.
template <class T>
auto lanes_from(Index first) {
  static constexpr std::array<std::uint32_t, 16> kNumbers = {1, 2,  3,  4,  5,  6,  7,  8,
                                                             9, 10, 11, 12, 13, 14, 15, 16};
  return Vec<T>::greater(Vec<T>::load_words(kNumbers.data()),
                         Words(static_cast<std::uint32_t>(first)));
}

/// The Taylor coefficients of 2^r, from r^1 on.
template <class T, std::size_t kDegree>
constexpr std::array<T, kDegree> taylor_of_exp2() {
  std::array<T, kDegree> coefficients{};
  double term = 1;
  for (std::size_t power = 1; power <= kDegree; ++power) {
    term *= std::numbers::ln2 / static_cast<double>(power);
    coefficients[power - 1] = static_cast<T>(term);
  }
  return coefficients;
}

/// Good to the last bit of 2^r - 1 for |r| <= 1/2.
template <class T>
inline constexpr auto kTaylor = taylor_of_exp2<T, sizeof(T) == 4 ? 7 : 13>();

/// A minimax fit, within 1e-7 of 2^r for |r| <= 1/2 with two terms fewer.
inline constexpr std::array kShortFit = {0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151277F,
                                         0.00132647273F};

/// The same for r from 0 to 1.
inline constexpr std::array kFractionFit = {0.693151312F, 0.24016445F, 0.0557999133F,
                                            0.00901703002F, 0.00186713021F};

template <class T, std::size_t kDegree>
MASKWISE_INLINE Vec<T> horner(const std::array<T, kDegree>& coefficients, Vec<T> x) {
  Vec<T> value(coefficients[kDegree - 1]);
  MASKWISE_UNROLL
  for (std::size_t index = kDegree - 1; index > 0; --index)
    value = fma(value, x, Vec<T>(coefficients[index - 1]));
  return value;
}

/// e^x is `power` * 2^`rest`, with |rest| <= 1/2. `power` is exactly 0 where e^x would be denormal.
template <class T>
struct Exponent {
  Vec<T> power;
  Vec<T> rest;
};

template <class T>
MASKWISE_INLINE Exponent<T> split_exponent(Vec<T> x) {
  using V = Vec<T>;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves that plus the bias in the low bits.
  constexpr T kRounder = (T{1.5} / std::numeric_limits<T>::epsilon()) + kBias;
  x = max(V(-kBias * std::numbers::ln2_v<T>), x);
  const V rounded = fma(x, V(std::numbers::log2e_v<T>), V(kRounder));
  return {exponent_from_low_bits(rounded),
          fma(x, V(std::numbers::log2e_v<T>), V(kRounder) - rounded)};
}

/// For x up to 88. It gives exactly 1 for 0 and exactly 0 for -inf, and keeps NaN.
template <class T>
MASKWISE_INLINE Vec<T> exp(Vec<T> x) {
  if constexpr (requires { fraction(x); }) {
    x = x * Vec<T>(std::numbers::log2e_v<T>);
    const Vec<T> rest = fraction(x);
    return scale_by_power(fma(horner(kFractionFit, rest), rest, Vec<T>(1)), x);
  } else if constexpr (std::is_same_v<T, float>) {
    const auto [power, rest] = split_exponent(x);
    return power * fma(horner(kShortFit, rest), rest, Vec<T>(1));
  } else {
    const auto [power, rest] = split_exponent(x);
    return power * fma(horner(kTaylor<T>, rest), rest, Vec<T>(1));
  }
}

template <class T>
T exp_of(T x) {
  return reduce(exp(Vec<T>(x)), [](Vec<T> first, Vec<T>) { return first; });
}

/// Goes through e^2x - 1, so that small arguments keep their relative accuracy.
template <class T>
MASKWISE_INLINE Vec<T> tanh(Vec<T> x) {
  using V = Vec<T>;
  const auto [power, rest] = split_exponent(min(V(40), x + x));
  const V less_one = fma(power, horner(kTaylor<T>, rest) * rest, power - V(1));
  return less_one / (less_one + V(2));
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

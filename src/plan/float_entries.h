// How the entries of float masks and of a bias add up, for both planners.
#pragma once

#include <limits>

namespace maskwise::detail {

/// -inf in any array hides the pair, even where another holds NaN or +inf.
template <class T>
constexpr T add_entry(T sum, T entry) {
  constexpr T kHidden = -std::numeric_limits<T>::infinity();
  return sum == kHidden || entry == kHidden ? kHidden : sum + entry;
}

}  // namespace maskwise::detail

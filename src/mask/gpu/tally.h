// The ends and the count of a row's keys, gathered by a warp.
#pragma once

#include "mask/rules.h"
#include "plan/gpu/reading.h"

namespace maskwise::detail::gpu {

struct KeyTally {
  Key begin = kNoKey;
  Key end = 0;
  Key count = 0;

  /// Bit 0 of the word is key `first`.
  MASKWISE_DEVICE void add(Word word, Key first) {
    if (word == 0) return;
    begin = smaller(begin, first + lowest_bit(word));
    end = larger(end, first + highest_bit(word) + 1);
    count += count_bits(word);
  }

  /// Gives every lane the tally of all. One of no keys is an empty range.
  MASKWISE_DEVICE void join() {
    end = largest_of_lanes(end);
    begin = smaller(smallest_of_lanes(begin), end);
    count = sum_of_lanes(count);
  }

  MASKWISE_DEVICE bool is_solid() const { return count == end - begin; }
};

/// Whether a float entry is hidden in a row whose largest is `top`. A NaN is not.
template <class T>
MASKWISE_DEVICE bool is_far_below(T value, T top) {
  return top - value >= static_cast<T>(kHidingDepth);
}

}  // namespace maskwise::detail::gpu

// The loops that read mask arrays for the planner.
#pragma once

#include <algorithm>

#include "cpu/kernels/common/matrix.h"
#include "plan/scanner.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

inline void mark_nonzero(const Row& row, Word* bits) {
  with_integer_type(row.dtype, [&]<class Stored>(Stored) {
    const Index size = row.size;
    const bool is_compact = row.stride == sizeof(Stored);
    const auto* entries = reinterpret_cast<const Stored*>(row.data);
    alignas(kWordBits) std::uint8_t flags[kWordBits];
    Index first = 0;
    for (; is_compact && first + kWordBits <= size; first += kWordBits) {
      if constexpr (sizeof(Stored) == 1) {
        *bits++ = nonzero_bytes(entries + first);
      } else {
        for (Index index = 0; index < kWordBits; ++index)
          flags[index] = entries[first + index] != 0;
        *bits++ = nonzero_bytes(flags);
      }
    }
    for (; first < size; first += kWordBits) {
      Word word = 0;
      for (Index index = std::min(kWordBits, size - first) - 1; index >= 0; --index) {
        word = (word << 1U) | (row.at<Stored>(first + index) != 0 ? 1U : 0U);
      }
      *bits++ = word;
    }
  });
}

/// Reads `size` entries. The last 32 or fewer, from the last multiple of 32 on, are in `tail`, with
/// -inf after them.
template <class T, class Stored>
Levels mark_near_top(const Stored* entries, const T* tail, Index size, T depth, Word* bits) {
  using V = Vec<T>;
  constexpr Index kVectors = kWordBits / V::kLanes;
  const Index whole = (size - 1) / kWordBits * kWordBits;
  const auto for_each_word = [&](const auto& use) {
    for (Index first = 0; first < whole; first += kWordBits) use(entries + first);
    use(tail);
  };

  V tops(kLowest<T>);
  for_each_word([&](const auto* word) {
    V top(kLowest<T>);
    MASKWISE_UNROLL
    for (Index vector = 0; vector < kVectors; ++vector)
      top = max(V::load(word + (vector * V::kLanes)), top);
    tops = max(top, tops);
  });
  const T top = max_of(tops);

  V lowest_above(kInfinity<T>);
  V highest_below(-kInfinity<T>);
  Word nonzero_above = 0;
  for_each_word([&](const auto* word) {
    Word below = 0;
    Word nonzero = 0;
    V lowest(kInfinity<T>);
    V highest(-kInfinity<T>);
    MASKWISE_UNROLL
    for (Index vector = 0; vector < kVectors; ++vector) {
      const V values = V::load(word + (vector * V::kLanes));
      const auto is_below = at_least(V(top) - values, V(depth));
      below |= bits_of(is_below) << (vector * V::kLanes);
      nonzero |= bits_of(differs(values, V(0))) << (vector * V::kLanes);
      lowest = min(select(is_below, V(kInfinity<T>), values), lowest);
      highest = max(select(is_below, values, V(-kInfinity<T>)), highest);
    }
    lowest_above = min(lowest, lowest_above);
    highest_below = max(highest, highest_below);
    nonzero_above |= nonzero & ~below;
    *bits++ = ~below;
  });
  return {top, min_of(lowest_above), max_of(highest_below), nonzero_above != 0};
}

inline Levels mark_near_top(const Row& row, double depth, Word* bits) {
  return with_float_type(row.dtype, [&]<class Stored>(Stored) {
    using T = std::conditional_t<sizeof(Stored) == 8, double, float>;
    const Range last{(row.size - 1) / kWordBits * kWordBits, row.size};
    alignas(64) T tail[kWordBits];
    load_row(row.part(last), tail);
    for (Index index = last.size(); index < kWordBits; ++index) tail[index] = -kInfinity<T>;
    if (row.stride == sizeof(Stored)) {
      return mark_near_top(reinterpret_cast<const Stored*>(row.data), tail, row.size,
                           static_cast<T>(depth), bits);
    }
    Scratch scratch;
    T* compact = scratch.take<T>(padded(row.size));
    load_row(row, compact);
    return mark_near_top(compact, tail, row.size, static_cast<T>(depth), bits);
  });
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

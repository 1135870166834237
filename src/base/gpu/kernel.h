// What every kernel is made with: its launch, and a warp's shared steps.
//
// A kernel is a type with `Arguments`, `kThreads` and `static void run(const Arguments&)`.
#pragma once

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/gpu/instructions.h"
#include "base/gpu/stream.h"

namespace maskwise::detail::gpu {

inline constexpr int kLanes = 32;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kLowest = std::numeric_limits<T>::lowest();

template <class Kernel>
void launch(const Stream& stream, Index blocks, Index shared_bytes,
            const typename Kernel::Arguments& arguments) {
  static_assert(sizeof(arguments) <= 4096, "More would need a recent driver.");
  if (blocks > std::numeric_limits<int>::max()) {
    fail("attention: this call needs ", blocks, " thread blocks, past a GPU's limit of 2^31 - 1. ",
         "Split the batch.");
  }
  if (blocks == 0) return;
  start_kernel<Kernel>({stream.handle(), static_cast<unsigned>(blocks), Kernel::kThreads,
                        static_cast<int>(shared_bytes)},
                       arguments);
}

MASKWISE_DEVICE int lane_index() { return thread_index() & (kLanes - 1); }
MASKWISE_DEVICE int warp_index() { return thread_index() >> 5; }

/// A value that the compiler must keep in a register. It would work out anew, in each turn of a
/// long loop, all that follows from the thread's index.
MASKWISE_DEVICE int held(int value) { return shuffle(value, lane_index()); }
/// The warp's index, in a way that shows the compiler that all its lanes have the same.
MASKWISE_DEVICE int held_warp_index() { return shuffle(warp_index(), 0); }

/// For a kernel that gives each warp one job.
template <class Kernel>
MASKWISE_DEVICE Index job_of_warp() {
  return (Index{block_index()} * (Kernel::kThreads / kLanes)) + warp_index();
}

template <class Kernel>
void launch_warps(const Stream& stream, Index jobs, Index shared_bytes_each,
                  const typename Kernel::Arguments& arguments) {
  constexpr int kWarps = Kernel::kThreads / kLanes;
  launch<Kernel>(stream, divide_up(jobs, kWarps), kWarps * shared_bytes_each, arguments);
}

template <class T>
MASKWISE_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

// These two skip a NaN in their second argument.
template <class T>
MASKWISE_DEVICE T larger(T a, T b) {
  if constexpr (std::is_floating_point_v<T>)
    return std::fmax(a, b);
  else
    return b > a ? b : a;
}
template <class T>
MASKWISE_DEVICE T smaller(T a, T b) {
  if constexpr (std::is_floating_point_v<T>)
    return std::fmin(a, b);
  else
    return b < a ? b : a;
}

/// Joins the values of each aligned group of kGroup lanes, and gives all of them the result.
template <int kGroup, class T, class Join>
MASKWISE_DEVICE T join_lanes(T value, const Join& join) {
  MASKWISE_UNROLLED
  for (int distance = 1; distance < kGroup; distance *= 2) {
    value = join(value, shuffle_across(value, distance));
  }
  return value;
}

template <int kGroup = kLanes, class T>
MASKWISE_DEVICE T sum_of_lanes(T value) {
  return join_lanes<kGroup>(value, [](T a, T b) { return a + b; });
}
template <int kGroup = kLanes, class T>
MASKWISE_DEVICE T largest_of_lanes(T value) {
  return join_lanes<kGroup>(value, [](T a, T b) { return larger(a, b); });
}
template <class T>
MASKWISE_DEVICE T smallest_of_lanes(T value) {
  return join_lanes<kLanes>(value, [](T a, T b) { return smaller(a, b); });
}

/// The first number of the range for which `is_before` is false. It must be true up to there.
template <class Number, class IsBefore>
MASKWISE_DEVICE Number first_not_before(Number begin, Number end, const IsBefore& is_before) {
  while (begin < end) {
    const Number middle = begin + ((end - begin) / 2);
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace maskwise::detail::gpu

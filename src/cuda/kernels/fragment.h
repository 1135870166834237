// A thread's share of a warp's matrix, laid out as the tensor cores leave their sums.
#pragma once

#include <bit>

#include "base/gpu/kernel.h"

namespace maskwise::detail::gpu {

/// Lane 4 g + t has the rows 8 r + g, and in each the columns 8 n + 2 t and the one after it.
template <class T, int kMatrixRows, int kMatrixColumns>
struct Fragment {
  static constexpr int kRows = kMatrixRows / 8;
  static constexpr int kColumns = kMatrixColumns / 4;

  T at[kRows][kColumns];

  // An entry's place in the matrix is the lane's first row or column, plus a constant.
  static MASKWISE_DEVICE int first_row() { return lane_index() / 4; }
  static MASKWISE_DEVICE int first_column() { return lane_index() % 4 * 2; }
  static constexpr int row_offset(int row) { return 8 * row; }
  static constexpr int column_offset(int column) { return (column / 2 * 8) + (column % 2); }

  template <class Use>
  static MASKWISE_DEVICE void for_each(const Use& use) {
    MASKWISE_UNROLLED
    for (int column = 0; column < kColumns; ++column) {
      MASKWISE_UNROLLED
      for (int row = 0; row < kRows; ++row) use(row, column);
    }
  }
};

/// Writes `factor` times a lane's part of a Fragment's row, whose first column is `first` of `to`.
template <class Stored, int kColumns>
MASKWISE_DEVICE void store_row(const float (&values)[kColumns], float factor, const Row& to,
                               int first) {
  struct alignas(2 * sizeof(Stored)) Pair {
    Stored at[2];
  };
  first += lane_index() % 4 * 2;
  const auto columns_left = static_cast<int>(to.size) - first;
  const auto pair_at = [&](int pair) {
    const float both[2] = {values[2 * pair] * factor, values[(2 * pair) + 1] * factor};
    if constexpr (std::is_same_v<Stored, float>) {
      return Pair{{both[0], both[1]}};
    } else {
      return std::bit_cast<Pair>(word_of<Stored>(both));
    }
  };
  if (to.stride == sizeof(Stored) && to.size % 2 == 0 &&
      reinterpret_cast<std::uintptr_t>(to.data) % sizeof(Pair) == 0) {
    Pair* pairs = reinterpret_cast<Pair*>(to.data) + (first / 2);
    MASKWISE_UNROLLED
    for (int pair = 0; pair < kColumns / 2; ++pair) {
      if (8 * pair < columns_left) pairs[Index{4} * pair] = pair_at(pair);
    }
    return;
  }
  MASKWISE_UNROLLED
  for (int column = 0; column < kColumns; ++column) {
    const int offset = (column / 2 * 8) + (column % 2);
    if (offset < columns_left) to.at<Stored>(first + offset) = pair_at(column / 2).at[column % 2];
  }
}

/// Marks a hidden pair among weights or their gradients. It adds what 0 does, but a guarded product
/// also keeps it from an infinity or a NaN.
template <class T>
inline constexpr T kLeftOut = -T{0};

}  // namespace maskwise::detail::gpu

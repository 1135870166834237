// A thread's share of a warp's matrix, laid out as the tensor cores leave their sums.
#pragma once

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

/// Marks a hidden pair among weights or their gradients. It adds what 0 does, but a guarded product
/// also keeps it from an infinity or a NaN.
template <class T>
inline constexpr T kLeftOut = -T{0};

}  // namespace maskwise::detail::gpu

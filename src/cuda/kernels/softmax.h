// The online softmax of a warp's rows. The four lanes that share a row each keep a part of its
// total.
#pragma once

#include "cuda/kernels/fragment.h"
#include "cuda/kernels/rows.h"

namespace maskwise::detail::gpu {

template <class T, int kMatrixRows>
class Softmax {
 public:
  static constexpr int kRows = kMatrixRows / 8;

  MASKWISE_DEVICE Softmax() {
    MASKWISE_UNROLLED
    for (int row = 0; row < kRows; ++row) largest_[row] = kLowest<T>;
  }

  /// Turns scores into weights. `shrink(row, factor)` is told how each row's earlier sums shrink.
  template <class Scores, class Shrink>
  MASKWISE_DEVICE void weigh(Scores& scores, const Shrink& shrink) {
    MASKWISE_UNROLLED
    for (int row = 0; row < kRows; ++row) {
      T largest = largest_[row];
      MASKWISE_UNROLLED
      for (const T score : scores.at[row]) largest = larger(largest, score);
      largest = largest_of_lanes<4>(largest);
      T total = 0;
      MASKWISE_UNROLLED
      for (T& score : scores.at[row]) total += score = exp_of(score - largest);
      const T factor = exp_of(largest_[row] - largest);
      totals_[row] = (totals_[row] * factor) + total;
      largest_[row] = largest;
      shrink(row, factor);
    }
  }

  /// For each of the lane's rows that the walk owns, writes its statistics and calls
  /// `write(row, id, factor)`. The warp's rows begin at `first_row` of the block that begins at
  /// `first`.
  template <class Walk, class Write>
  MASKWISE_DEVICE void finish(const Forward& pass, const Walk& walk, RowId first, int first_row,
                              const Write& write) const {
    MASKWISE_UNROLLED
    for (int row = 0; row < kRows; ++row) {
      const T total = sum_of_lanes<4>(totals_[row]);
      const int in_block = first_row + (8 * row) + (lane_index() / 4);
      if (!walk.owns(in_block)) continue;
      const RowId id{first.batch, first.head, first.query + in_block};
      write(row, id, finish_row(pass, id, largest_[row], total, lane_index() % 4 == 0));
    }
  }

 private:
  T largest_[kRows] = {};
  T totals_[kRows] = {};
};

}  // namespace maskwise::detail::gpu

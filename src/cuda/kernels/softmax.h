// The online softmax of a warp's rows. The four lanes that share a row each keep a part of its
// total.
#pragma once

#include "cuda/kernels/fragment.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/shares.h"

namespace maskwise::detail::gpu {

template <class T, int kMatrixRows>
class Softmax {
 public:
  static constexpr int kRows = kMatrixRows / 8;

  /// The scores that it is given have yet to be multiplied by `scale`, which is positive. That then
  /// costs nothing, since exp multiplies anyway.
  MASKWISE_DEVICE explicit Softmax(T scale = 1) : scale_(scale) {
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
      for (T& score : scores.at[row]) total += score = exp_of(score - largest, scale_);
      const T factor = exp_of(largest_[row] - largest, scale_);
      totals_[row] = (totals_[row] * factor) + total;
      largest_[row] = largest;
      shrink(row, factor);
    }
  }

  /// For each of the lane's rows that the walk owns, writes its statistics and calls
  /// `write(row, out, factor)`. The warp's rows begin at `first_row` of the block's.
  template <class Walk, class Write>
  MASKWISE_DEVICE void finish(const Forward& pass, const Walk& walk, const Share& share,
                              int first_row, const Write& write) const {
    MASKWISE_UNROLLED
    for (int row = 0; row < kRows; ++row) {
      const T total = sum_of_lanes<4>(totals_[row]);
      const RowId id = walk.row(first_row + (8 * row) + (lane_index() / 4));
      if (id.query >= pass.call.shape.queries) continue;
      const RowId place = share.place_of(id);
      const T largest = larger(times(largest_[row], scale_), kLowest<T>);
      write(row, pass.out.row(place.batch, place.head, place.query),
            finish_row(pass, id, place, largest, total, lane_index() % 4 == 0));
    }
  }

 private:
  T scale_;
  T largest_[kRows] = {};
  T totals_[kRows] = {};
};

}  // namespace maskwise::detail::gpu

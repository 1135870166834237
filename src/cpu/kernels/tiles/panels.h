// A block's rows with the queries in the lanes: for each panel of lanes, one row a feature.
#pragma once

#include <bitset>

#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

template <class T, Index kPanel>
class Panels {
 public:
  static constexpr Index kStride = spread_stride<T>(kPanel);

  Panels(Scratch& scratch, Index lanes, Index features)
      : lanes_(lanes),
        features_(padded(features)),
        data_(scratch.take<T>(divide_up(lanes, kPanel) * features_ * kStride)) {}

  /// The features of the lanes from `lane` to the end of its panel.
  Matrix<T> at(Index lane) const {
    return {data_ + (lane / kPanel * features_ * kStride) + (lane % kPanel), kStride};
  }

  /// `strip_rows(lane)` gives the rows of the strip that begins at that lane.
  template <class StripRows>
  void read(const StripRows& strip_rows) const {
    for (Index lane = 0; lane < lanes_; lane += kStripRows) {
      transpose(strip_rows(lane), kStripRows, features_, at(lane));
    }
  }

  /// Comes before adding to these lanes. Returns false if they hold nothing yet, not even zeros.
  bool start_adding(Range lanes) {
    const Range strips{lanes.begin / kStripRows, divide_up(lanes.end, kStripRows)};
    bool any_has_sums = false;
    for (Index strip = strips.begin; strip < strips.end; ++strip) any_has_sums |= has_sums_[strip];
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      if (any_has_sums && !has_sums_[strip])
        clear_rows(at(strip * kStripRows), features_, kStripRows);
      has_sums_[strip] = true;
    }
    return any_has_sums;
  }

  /// Writes the sums of the strip that begins at `lane` as rows, and returns those.
  Matrix<T> write_strip(Index lane, Matrix<T> rows) const {
    if (has_sums_[lane / kStripRows]) {
      transpose(at(lane), features_, kStripRows, rows);
    } else {
      clear_rows(rows, kStripRows, features_);
    }
    return rows;
  }

  void write(Matrix<T> rows) const {
    for (Index lane = 0; lane < lanes_; lane += kStripRows) write_strip(lane, rows.from(lane));
  }

 private:
  static void clear_rows(Matrix<T> rows, Index count, Index size) {
    for (Index row = 0; row < count; ++row) clear(rows[row], size);
  }

  Index lanes_;
  Index features_;
  T* data_;
  std::bitset<kMaxBlockStrips> has_sums_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

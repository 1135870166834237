// Which entries of float masks and biases hide their pair, and which are added to it.
#pragma once

#include <optional>
#include <vector>

#include "mask/array_scan.h"
#include "mask/span_algebra.h"
#include "mask/terms.h"

namespace maskwise::detail {

/// The float arrays that & joins to a mask. A pair is hidden when their sum is -inf, or lies
/// kHidingDepth or more below the largest sum among the keys that the rest of the mask shows.
///
/// Each array is scanned once, at its own shape. That settles every row in which the arrays leave a
/// wide gap between what they show and what they hide; only other rows are read again.
class FloatSum {
 public:
  FloatSum(std::vector<ScannedArray> arrays, const Planning& planning, SpanAlgebra& algebra);

  Axes axes() const;

  /// Takes the hidden keys out of `spans`, and returns whether any array has to be added to the
  /// scores of the rest.
  bool apply(RowId row, std::vector<Span>& spans);

  /// Whether `apply` has found a row to which this array adds something.
  bool is_added(std::size_t array) const { return addends_[array].is_added; }

  const Bias& entries(std::size_t array) const { return addends_[array].scanned.entries; }

 private:
  struct Addend {
    ScannedArray scanned;
    bool is_added = false;
  };

  bool is_settled(RowId row, bool any_key_left) const;
  void read_again(RowId row, std::vector<Span>& spans);

  const Planning& planning_;
  SpanAlgebra& algebra_;
  std::vector<Addend> addends_;
  bool hides_nothing_ = true;
  std::vector<Span> narrowed_;
  std::vector<Word> bits_;
  std::vector<Key> keys_;
  std::vector<double> sums_;
};

/// Rows that hold all the pairs at which the array is not -inf. Missing if they hide nothing.
std::optional<RowTable> above_minus_infinity(const ScannedArray& scanned, const Planning& planning);

}  // namespace maskwise::detail

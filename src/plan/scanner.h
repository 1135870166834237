// The vector loops that a back end lends the planner for reading arrays.
#pragma once

#include "base/tensor.h"
#include "plan/key_sets.h"

namespace maskwise::detail {

/// How the entries of a float row lie around a cut.
struct Levels {
  double top;            // The largest entry, or the type's lowest finite value.
  double lowest_above;   // +inf if there is none.
  double highest_below;  // -inf if there is none.
  bool nonzero_above;    // NaN counts as above the cut, and as not zero.
};

/// Each writes one bit for each entry of a row, and fills the last word up with zeros.
struct Scanner {
  /// Marks the entries of a bool or integer row that are not zero.
  void (*mark_nonzero)(const Row& row, Word* bits);
  /// Marks the entries of a float row that lie less than `depth` below its top.
  Levels (*mark_near_top)(const Row& row, double depth, Word* bits);
};

}  // namespace maskwise::detail

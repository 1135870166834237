// Unites many rows of spans in time that is linear in their number.
#pragma once

#include <vector>

#include "mask/span_algebra.h"

namespace maskwise::detail {

class SpanUnion {
 public:
  explicit SpanUnion(SpanAlgebra& algebra) : algebra_(algebra) {}

  /// Spoils `row`.
  void add(std::vector<Span>& row);
  /// Replaces `row` by the union of all that was added since the last call.
  void take(std::vector<Span>& row);

 private:
  void take_intervals(std::vector<Span>& row);
  void take_loose(std::vector<Span>& row);

  SpanAlgebra& algebra_;
  std::vector<Span> intervals_;  // Long and solid; in any order, as the next are.
  std::vector<Span> loose_;      // Those whose keys are cheap to copy into one new set.
  Index loose_words_ = 0;
  std::vector<Span> shared_;  // A row of the others, whose sets must stay shared between rows.
  std::vector<Span> other_;
  std::vector<Word> bits_;
  std::vector<Key> keys_;
};

}  // namespace maskwise::detail

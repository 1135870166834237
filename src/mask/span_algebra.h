// Set operations on rows of spans.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "plan/key_sets.h"

namespace maskwise::detail {

/// Every operation changes its first argument.
class SpanAlgebra {
 public:
  SpanAlgebra(KeySets& sets, Index keys) : sets_(sets), keys_(keys) {}

  void intersect(std::vector<Span>& row, Spans other);
  /// Spoils `other`.
  void unite(std::vector<Span>& row, std::vector<Span>& other);
  void complement(std::vector<Span>& row);
  /// Cuts each span back to its visible keys, and drops those that have none.
  void tighten(std::vector<Span>& row);

 private:
  void emit(Span span);
  SetId intersection(SetId a, SetId b);
  SetId compute_intersection(SetId a, SetId b);

  KeySets& sets_;
  Index keys_;
  std::vector<Span> result_;
  // Rows that share two sets share their intersection.
  std::unordered_map<std::uint64_t, SetId> intersections_;
};

}  // namespace maskwise::detail

// Set operations on rows of spans.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "plan/key_sets.h"

namespace maskwise::detail {

/// Keys in up to this many pieces are kept as solid spans, and keys in more as a set.
inline constexpr Index kMaxSolidSpans = 4;

/// Appends the spans of the keys `first_key + i` whose bit i is set.
void append_bits(std::span<const Word> bits, Index first_key, KeySets& sets,
                 std::vector<Span>& spans);

/// Appends the spans of `keys`, which are sorted and distinct.
void append_list(std::span<const Key> keys, KeySets& sets, std::vector<Span>& spans);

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

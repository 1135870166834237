// Set operations on rows of spans.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/parallel.h"
#include "plan/key_sets.h"

namespace maskwise::detail {

/// Every operation changes its first argument.
class SpanAlgebra {
 public:
  SpanAlgebra(KeySets& sets, Index keys) : sets_(sets), keys_(keys) {}

  KeySets& sets() const { return sets_; }
  Ticker& ticker() { return ticker_; }

  /// Says which query the next rows are of, and allows interruption.
  void begin_row(Index query) {
    query_ = static_cast<Key>(query);
    ticker_.tick();
  }
  /// Whether this was asked about the set for another query before. Work on each key of a set that
  /// is not shared adds up to no more than making it did.
  bool is_shared(SetId set);

  void intersect(std::vector<Span>& row, Spans other);
  /// Spoils `other`.
  void unite(std::vector<Span>& row, std::vector<Span>& other);
  void complement(std::vector<Span>& row);
  /// Cuts each span back to its visible keys, and drops those that have none.
  void tighten(std::vector<Span>& row);

 private:
  void emit(Span span);
  bool emit_around(Range keys, SetId holes, SetId set);
  SetId intersection(SetId a, SetId b);
  SetId compute_intersection(SetId a, SetId b);

  KeySets& sets_;
  Index keys_;
  Ticker ticker_;
  Key query_ = 0;
  std::vector<Key> first_queries_;  // For each set, or -1.
  std::vector<Span> result_;
  std::vector<Key> listed_;
  // Rows that share two sets share their intersection.
  std::unordered_map<std::uint64_t, SetId> intersections_;
};

}  // namespace maskwise::detail

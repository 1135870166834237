// Intersects, unites and complements spans and the sets inside them.
#include "mask/span_algebra.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>

namespace maskwise::detail {

void SpanAlgebra::emit(Span span) {
  if (span.keys().empty()) return;
  if (!result_.empty() && result_.back().end == span.begin && result_.back().set == span.set) {
    result_.back().end = span.end;
  } else {
    result_.push_back(span);
  }
}

bool SpanAlgebra::is_shared(SetId set) {
  const auto index = static_cast<std::size_t>(std::abs(set));
  if (index >= first_queries_.size()) first_queries_.resize(2 * index, -1);
  if (first_queries_[index] < 0) first_queries_[index] = query_;
  return first_queries_[index] != query_;
}

/// Emits a long set less one row's few keys as the pieces between those, which saves the row a copy
/// of the set. Returns false for other sets.
bool SpanAlgebra::emit_around(Range keys, SetId holes, SetId set) {
  constexpr Index kWordsForAHole = 8;  // More than its two spans take.
  if (holes > 0) return false;
  const Index most = sets_.stored_words(set) / kWordsForAHole;
  if (sets_.stored_words(holes) >= most || is_shared(holes)) return false;
  listed_.clear();
  const Range within = overlap(keys, sets_.bounds(holes));
  if (!within.empty()) sets_.list(make_span(within, -holes), listed_);
  if (std::ssize(listed_) >= most) return false;
  for (const Key hole : listed_) {
    emit(make_span({keys.begin, hole}, set));
    keys.begin = hole + 1;
  }
  emit(make_span(keys, set));
  return true;
}

void SpanAlgebra::intersect(std::vector<Span>& row, Spans other) {
  if (row.size() == 1 && other.size() == 1 && other[0].set == kSolid) {  // As most rows are.
    row[0].begin = std::max(row[0].begin, other[0].begin);
    row[0].end = std::min(row[0].end, other[0].end);
    if (row[0].keys().empty()) row.clear();
    return;
  }
  ticker_.tick(8 * (std::ssize(row) + std::ssize(other)));
  result_.clear();
  for (std::size_t i = 0, j = 0; i < row.size() && j < other.size();) {
    const Range keys = overlap(row[i].keys(), other[j].keys());
    const SetId a = row[i].set;
    const SetId b = other[j].set;
    if (a == kSolid || b == kSolid) {
      if (!keys.empty()) emit(make_span(keys, a == kSolid ? b : a));
    } else if (!keys.empty() && !emit_around(keys, a, b) && !emit_around(keys, b, a)) {
      emit(make_span(keys, intersection(a, b)));
    }
    ++(row[i].end < other[j].end ? i : j);
  }
  row.swap(result_);
}

void SpanAlgebra::unite(std::vector<Span>& row, std::vector<Span>& other) {
  if (other.empty()) return;
  if (row.size() == 1 && other.size() == 1 && row[0].set == kSolid && other[0].set == kSolid) {
    if (other[0].begin < row[0].begin) std::swap(row[0], other[0]);
    if (row[0].end < other[0].begin) row.push_back(other[0]);
    row.back().end = std::max(row.back().end, other[0].end);
    return;
  }
  complement(row);
  complement(other);
  intersect(row, other);
  complement(row);
}

void SpanAlgebra::complement(std::vector<Span>& row) {
  result_.clear();
  Index next = 0;
  for (const Span& span : row) {
    emit(make_span({next, span.begin}));
    if (span.set != kSolid) emit({span.begin, span.end, -span.set});
    next = span.end;
  }
  emit(make_span({next, keys_}));
  row.swap(result_);
}

void SpanAlgebra::tighten(std::vector<Span>& row) {
  if (row.size() == 1 && row[0].set == kSolid) return;
  result_.clear();
  for (const Span& span : row) {
    emit(sets_.tighten(span));
    if (span.set != kSolid) ticker_.tick(span.keys().size() / kWordBits);
  }
  row.swap(result_);
}

SetId SpanAlgebra::intersection(SetId a, SetId b) {
  if (a == b) return a;
  const std::uint64_t pair = (std::uint64_t{static_cast<Word>(a)} << 32U) | static_cast<Word>(b);
  const auto [entry, is_new] = intersections_.try_emplace(pair);
  if (is_new) entry->second = compute_intersection(a, b);
  return entry->second;
}

SetId SpanAlgebra::compute_intersection(SetId a, SetId b) {
  const auto is_members = [&](SetId set) { return set > 0 && sets_.is_list(set); };
  if (sets_.stored_words(b) < sets_.stored_words(a)) std::swap(a, b);
  if ((is_members(b) && !is_members(a)) || (a < 0 && b > 0)) std::swap(a, b);
  ticker_.tick(8 * (sets_.stored_words(a) + sets_.stored_words(b)));
  // Where the members of a set that is no complement can meet the other.
  const Range common = b > 0 ? overlap(sets_.bounds(a), sets_.bounds(b)) : sets_.bounds(a);
  if (a > 0 && common.empty()) return sets_.add_list({});

  std::vector<Key> keys;
  if (is_members(a)) {
    std::ranges::copy_if(sets_.members_in(a, common), std::back_inserter(keys),
                         [&](Key key) { return sets_.count({key, key + 1, b}) == 1; });
    return sets_.add_list(keys);
  }
  // Two complements meet in the complement of a union.
  const bool is_union = a < 0;
  if (is_union && sets_.is_list(a) && sets_.is_list(b)) {
    std::ranges::set_union(sets_.members(a), sets_.members(b), std::back_inserter(keys));
    return -sets_.add_list(keys);
  }
  const Range range = is_union ? hull(sets_.bounds(a), sets_.bounds(b)) : common;
  // The keys that either leaves out; for a union, those are its members.
  std::vector<Word> bits(divide_up(range.size(), kWordBits));
  sets_.mark(make_span(range, -a), range, bits.data());
  sets_.mark(make_span(range, -b), range, bits.data());
  if (is_union) return -sets_.add_bits(bits, range.begin);
  for (Index word = 0; word < std::ssize(bits); ++word) {
    bits[word] = ~bits[word] & bits_between({0, range.size() - (word * kWordBits)});
  }
  return sets_.add_bits(bits, range.begin);
}

}  // namespace maskwise::detail

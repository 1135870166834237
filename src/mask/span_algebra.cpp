// Intersects, unites and complements spans and the sets inside them.
#include "mask/span_algebra.h"

#include <algorithm>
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

void SpanAlgebra::intersect(std::vector<Span>& row, Spans other) {
  if (row.size() == 1 && other.size() == 1 && other[0].set == kSolid) {  // As most rows are.
    row[0].begin = std::max(row[0].begin, other[0].begin);
    row[0].end = std::min(row[0].end, other[0].end);
    if (row[0].keys().empty()) row.clear();
    return;
  }
  result_.clear();
  for (std::size_t i = 0, j = 0; i < row.size() && j < other.size();) {
    const Range keys = overlap(row[i].keys(), other[j].keys());
    if (!keys.empty()) emit(make_span(keys, intersection(row[i].set, other[j].set)));
    ++(row[i].end < other[j].end ? i : j);
  }
  row.swap(result_);
}

void SpanAlgebra::unite(std::vector<Span>& row, std::vector<Span>& other) {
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
  for (const Span& span : row) emit(sets_.tighten(span));
  row.swap(result_);
}

SetId SpanAlgebra::intersection(SetId a, SetId b) {
  if (a == kSolid || a == b) return b;
  if (b == kSolid) return a;
  const std::uint64_t pair = (std::uint64_t{static_cast<Word>(a)} << 32U) | static_cast<Word>(b);
  const auto [entry, is_new] = intersections_.try_emplace(pair);
  if (is_new) entry->second = compute_intersection(a, b);
  return entry->second;
}

SetId SpanAlgebra::compute_intersection(SetId a, SetId b) {
  const auto is_members = [&](SetId set) { return set > 0 && sets_.is_list(set); };
  if (is_members(b) || (a < 0 && b > 0)) std::swap(a, b);

  std::vector<Key> keys;
  if (is_members(a)) {
    std::ranges::copy_if(sets_.members(a), std::back_inserter(keys),
                         [&](Key key) { return sets_.count({key, key + 1, b}) == 1; });
    return sets_.add_list(keys);
  }
  // Two complements meet in the complement of a union.
  const bool is_union = a < 0;
  if (is_union && sets_.is_list(a) && sets_.is_list(b)) {
    std::ranges::set_union(sets_.members(a), sets_.members(b), std::back_inserter(keys));
    return -sets_.add_list(keys);
  }
  const Range range = is_union ? hull(sets_.bounds(a), sets_.bounds(b)) : sets_.bounds(a);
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

// Intersects, unites and complements spans and the sets inside them.
#include "mask/span_algebra.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>

namespace maskwise::detail {

void append_bits(std::span<const Word> bits, Index first_key, KeySets& sets,
                 std::vector<Span>& spans) {
  // An edge is a key whose bit differs from the one before it.
  std::array<Index, 2 * kMaxSolidSpans> edges{};
  std::size_t count = 0;
  Word outside = 0;  // The word that would hold no edge.
  for (Index word = 0; word < std::ssize(bits); ++word) {
    if (bits[word] == outside) continue;
    for (Word rest = bits[word] ^ ((bits[word] << 1U) | (outside & 1U)); rest != 0;
         rest &= rest - 1) {
      if (count == edges.size()) {
        Index last = std::ssize(bits) - 1;
        while (bits[last] == 0) --last;
        const Index end = first_key + ((last + 1) * kWordBits) - std::countl_zero(bits[last]);
        spans.push_back(make_span({edges[0], end}, sets.add_bits(bits, first_key)));
        return;
      }
      edges[count++] = first_key + (word * kWordBits) + std::countr_zero(rest);
    }
    outside = count % 2 == 1 ? ~Word{0} : 0;
  }
  if (count % 2 == 1) edges[count++] = first_key + (std::ssize(bits) * kWordBits);
  for (std::size_t edge = 0; edge < count; edge += 2) {
    spans.push_back(make_span({edges[edge], edges[edge + 1]}));
  }
}

void append_list(std::span<const Key> keys, KeySets& sets, std::vector<Span>& spans) {
  const Index before = std::ssize(spans);
  for (const Key key : keys) {
    if (std::ssize(spans) > before && spans.back().end == key) {
      ++spans.back().end;
    } else if (std::ssize(spans) - before < kMaxSolidSpans) {
      spans.push_back({key, key + 1, kSolid});
    } else {
      spans.resize(before);
      spans.push_back({keys.front(), keys.back() + 1, sets.add_list(keys)});
      return;
    }
  }
}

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

// Piles spans up, and puts them in order once.
#include "mask/span_union.h"

#include <algorithm>

namespace maskwise::detail {
namespace {

/// So much of a set may be copied for each row that shares it.
constexpr Index kMostCopiedWords = 64;

/// What reading the span's keys costs. It is not of a complement.
Index words_of(Span span, const KeySets& sets) {
  if (span.set != kSolid && sets.is_list(span.set)) return sets.count(span);
  return divide_up(span.keys().size(), kWordBits);
}

}  // namespace

void SpanUnion::add(std::vector<Span>& row) {
  algebra_.ticker().tick(16 * (1 + std::ssize(row)));
  std::erase_if(row, [&](const Span& span) {
    if (span.set < 0) return false;
    const Index words = words_of(span, algebra_.sets());
    if (span.set == kSolid && words > 1) {
      intervals_.push_back(span);
      return true;
    }
    if (words > kMostCopiedWords && algebra_.is_shared(span.set)) return false;
    loose_.push_back(span);
    loose_words_ += words;
    return true;
  });
  if (!row.empty()) algebra_.unite(shared_, row);
}

void SpanUnion::take(std::vector<Span>& row) {
  take_intervals(row);
  if (!loose_.empty()) {
    take_loose(other_);
    algebra_.unite(row, other_);
  }
  if (!shared_.empty()) algebra_.unite(row, shared_);
  shared_.clear();
}

void SpanUnion::take_intervals(std::vector<Span>& row) {
  row.clear();
  std::ranges::sort(intervals_, {}, &Span::begin);
  for (const Span& span : intervals_) {
    if (row.empty() || row.back().end < span.begin) row.push_back(span);
    row.back().end = std::max(row.back().end, span.end);
  }
  intervals_.clear();
}

void SpanUnion::take_loose(std::vector<Span>& row) {
  KeySets& sets = algebra_.sets();
  Range keys;
  for (const Span& span : loose_) keys = hull(keys, span.keys());
  keys.begin -= keys.begin % kWordBits;
  const Index words = divide_up(keys.size(), kWordBits);
  // Setting bits beats sorting until there are many words for each key.
  const bool uses_bits = words <= 16 * loose_words_;
  bits_.assign(uses_bits ? words : 0, 0);
  keys_.clear();
  for (const Span& span : loose_) {
    if (span.keys().size() == 1 && span.set == kSolid) {
      keys_.push_back(span.begin);
    } else if (uses_bits && (span.set == kSolid || !sets.is_list(span.set))) {
      sets.mark(span, keys, bits_.data());
    } else {
      sets.list(span, keys_);
    }
  }
  row.clear();
  if (uses_bits) {
    for (const Key key : keys_) bits_[(key - keys.begin) >> 5] |= Word{1} << (key & 31);
    append_bits(bits_, keys.begin, sets, row);
  } else {
    std::ranges::sort(keys_);
    keys_.erase(std::ranges::unique(keys_).begin(), keys_.end());
    append_list(keys_, sets, row);
  }
  algebra_.ticker().tick(4 * loose_words_);
  loose_.clear();
  loose_words_ = 0;
}

}  // namespace maskwise::detail

// Stores sets of keys, and reads spans out as bits or as lists.
#include "plan/key_sets.h"

#include <array>
#include <bit>
#include <limits>
#include <new>

namespace maskwise::detail {
namespace {

/// Without the instruction, which the oldest CPUs lack, std::popcount is a call into a library.
constexpr int count_bits(Word word) {
  word -= (word >> 1U) & 0x55555555U;
  word = (word & 0x33333333U) + ((word >> 2U) & 0x33333333U);
  return static_cast<int>((((word + (word >> 4U)) & 0x0f0f0f0fU) * 0x01010101U) >> 24U);
}

}  // namespace

SetId KeySets::add(const Entry& entry) {
  if (std::ssize(entries_) == std::numeric_limits<SetId>::max()) throw std::bad_alloc();
  entries_.push_back(entry);
  return static_cast<SetId>(entries_.size());
}

SetId KeySets::add_bits(std::span<const Word> bits, Index first_key) {
  for (; !bits.empty() && bits.front() == 0; first_key += kWordBits) bits = bits.subspan(1);
  while (!bits.empty() && bits.back() == 0) bits = bits.first(bits.size() - 1);
  const Index words = std::ssize(bits);
  const Range bounds{first_key, first_key + (words * kWordBits)};

  Index members = 0;
  for (Index word = 0; word < words && members < words; ++word) {
    members += count_bits(bits[word]);
  }
  if (members >= words && words > 0) {
    const Index start = std::ssize(bits_);
    bits_.insert(bits_.end(), bits.begin(), bits.end());
    return add({bounds, {start, start + words}, false});
  }
  const Index start = std::ssize(lists_);
  for (Index word = 0; word < words; ++word) {
    for (Word rest = bits[word]; rest != 0; rest &= rest - 1) {
      lists_.push_back(static_cast<Key>(first_key + (word * kWordBits) + std::countr_zero(rest)));
    }
  }
  return add({bounds, {start, start + members}, true});
}

SetId KeySets::add_list(std::span<const Key> keys) {
  const Range bounds = keys.empty() ? Range{} : Range{keys.front(), keys.back() + 1};
  const Index words = divide_up(bounds.size(), kWordBits);
  if (std::ssize(keys) <= words) {
    const Index start = std::ssize(lists_);
    lists_.insert(lists_.end(), keys.begin(), keys.end());
    return add({bounds, {start, std::ssize(lists_)}, true});
  }
  const Index start = std::ssize(bits_);
  bits_.resize(start + words);
  for (const Key key : keys) {
    const Index bit = key - bounds.begin;
    bits_[start + (bit / kWordBits)] |= Word{1} << (bit % kWordBits);
  }
  return add({bounds, {start, start + words}, false});
}

SetId KeySets::append(const KeySets& other) {
  const auto shift = static_cast<SetId>(entries_.size());
  for (Entry entry : other.entries_) {
    const Index start = entry.is_list ? std::ssize(lists_) : std::ssize(bits_);
    entry.stored = {entry.stored.begin + start, entry.stored.end + start};
    add(entry);
  }
  bits_.insert(bits_.end(), other.bits_.begin(), other.bits_.end());
  lists_.insert(lists_.end(), other.lists_.begin(), other.lists_.end());
  return shift;
}

std::span<const Key> KeySets::members(SetId set) const {
  const Range stored = entry(set).stored;
  return std::span(lists_).subspan(stored.begin, stored.size());
}

std::span<const Key> KeySets::members_in(SetId set, Range keys) const {
  std::span<const Key> all = members(set);
  if (!all.empty() && all.front() < keys.begin) {
    all = {std::ranges::lower_bound(all, keys.begin), all.end()};
  }
  if (!all.empty() && all.back() >= keys.end) {
    all = {all.begin(), std::ranges::lower_bound(all, keys.end)};
  }
  return all;
}

template <class Use>
void KeySets::for_each_word(Span span, Range keys, const Use& use) const {
  const Range wanted = overlap(span.keys(), keys);
  if (wanted.empty()) return;
  const Index start = wanted.begin - ((wanted.begin - keys.begin) % kWordBits);
  const Word flip = span.set > 0 ? 0 : ~Word{0};
  const auto visit = [&](auto next_word) {
    Word inside = ~Word{0} << (wanted.begin - start);
    for (Index first = start; first < wanted.end; first += kWordBits, inside = ~Word{0}) {
      if (wanted.end - first < kWordBits) inside &= (Word{1} << (wanted.end - first)) - 1;
      if (!use(first, (next_word(first) ^ flip) & inside)) return;
    }
  };

  if (span.set == kSolid) {
    visit([](Index) { return Word{0}; });
  } else if (is_list(span.set)) {
    const std::span<const Key> listed = members_in(span.set, wanted);
    visit([next = listed.begin(), end = listed.end()](Index first) mutable {
      Word word = 0;
      for (; next != end && *next < first + kWordBits; ++next) word |= Word{1} << (*next - first);
      return word;
    });
  } else {
    const Entry& set = entry(span.set);
    const std::span<const Word> bits =
        std::span(bits_).subspan(set.stored.begin, set.stored.size());
    const auto stored = [bits](Index word) -> std::uint64_t {
      return static_cast<std::size_t>(word) < bits.size() ? bits[word] : 0;
    };
    visit([&, origin = set.bounds.begin](Index first) {
      const Index bit = first - origin;  // May be negative: >> and & round it down.
      return static_cast<Word>((stored(bit >> 5) | (stored((bit >> 5) + 1) << 32U)) >> (bit & 31));
    });
  }
}

void KeySets::mark(Span span, Range keys, Word* bits, Index stride) const {
  for_each_word(span, keys, [=](Index first, Word word) {
    bits[((first - keys.begin) >> 5) * stride] |= word;
    return true;
  });
}

Index KeySets::count(Span span) const {
  if (span.set == kSolid) return span.keys().size();
  if (is_list(span.set)) {
    const Index listed = std::ssize(members_in(span.set, span.keys()));
    return span.set > 0 ? listed : span.keys().size() - listed;
  }
  Index count = 0;
  for_each_word(span, span.keys(), [&](Index, Word word) {
    count += count_bits(word);
    return true;
  });
  return count;
}

void KeySets::list(Span span, std::vector<Key>& keys) const {
  if (span.set > 0 && is_list(span.set)) {
    const std::span<const Key> listed = members_in(span.set, span.keys());
    keys.insert(keys.end(), listed.begin(), listed.end());
    return;
  }
  for_each_word(span, span.keys(), [&](Index first, Word word) {
    for (; word != 0; word &= word - 1) {
      keys.push_back(static_cast<Key>(first + std::countr_zero(word)));
    }
    return true;
  });
}

void KeySets::tally(Span span, std::span<Tally> tallies, std::vector<Key>& new_columns) const {
  const auto add_word = [&](Index key, Word word, int pairs) {
    Tally& tally = tallies[key >> 5];
    if (tally.pairs == 0 && word != 0) new_columns.push_back(static_cast<Key>(key >> 5));
    tally.seen |= word;
    tally.pairs += pairs;
    return true;
  };
  if (span.set > 0 && is_list(span.set)) {
    for (const Key key : members_in(span.set, span.keys())) add_word(key, Word{1} << (key & 31), 1);
  } else {
    for_each_word(span, {0, span.end},
                  [&](Index first, Word word) { return add_word(first, word, count_bits(word)); });
  }
}

Span KeySets::tighten(Span span) const {
  if (span.set == kSolid) return span;
  if (span.set > 0 && is_list(span.set)) {
    const std::span<const Key> listed = members_in(span.set, span.keys());
    const Range found = listed.empty() ? Range{} : Range{listed.front(), listed.back() + 1};
    return make_span(found, std::ssize(listed) == found.size() ? kSolid : span.set);
  }
  // Many rows may share a long set, so only its ends are read, and its start up to the first hole.
  const auto first_key = [&](Span within) {
    Index found = within.end;
    for_each_word(within, within.keys(), [&](Index first, Word word) {
      if (word != 0) found = first + std::countr_zero(word);
      return word == 0;
    });
    return found;
  };
  if (span.set > 0) span = make_span(overlap(span.keys(), bounds(span.set)), span.set);
  Range found{first_key(span), 0};
  if (found.begin >= span.end) return {};
  for (Index reach = kWordBits; found.empty(); reach *= 2) {
    for_each_word(span, {span.end - reach, span.end}, [&](Index first, Word word) {
      if (word != 0) found.end = first + kWordBits - std::countl_zero(word);
      return true;
    });
  }
  return make_span(found, first_key(make_span(found, -span.set)) == found.end ? kSolid : span.set);
}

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

}  // namespace maskwise::detail

// The keys that one query sees: a few spans, each either solid or thinned by a shared set of keys.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"

namespace maskwise::detail {

using Key = std::int32_t;
using Word = std::uint32_t;
inline constexpr Index kWordBits = 32;

/// Names set n as n and its complement as -n. Sets count from 1.
using SetId = std::int32_t;
inline constexpr SetId kSolid = 0;

/// The keys from `begin` to `end` that are in `set`.
struct Span {
  Key begin;
  Key end;
  SetId set;

  constexpr Range keys() const { return {begin, end}; }
  bool operator==(const Span&) const = default;
};

constexpr Span make_span(Range keys, SetId set = kSolid) {
  return {static_cast<Key>(keys.begin), static_cast<Key>(keys.end), set};
}

/// A row's spans are in order and don't overlap.
using Spans = std::span<const Span>;

inline Range hull(Spans spans) {
  return spans.empty() ? Range{} : Range{spans.front().begin, spans.back().end};
}

/// A word with the bits from `bits.begin` to `bits.end` set; either may lie outside the word.
constexpr Word bits_between(Range bits) {
  const auto below = [](Index bit) {
    return static_cast<Word>((std::uint64_t{1} << std::clamp<Index>(bit, 0, kWordBits)) - 1);
  };
  return below(bits.end) & ~below(bits.begin);
}

inline bool is_set(std::span<const Word> bits, Index bit) {
  return ((bits[bit / kWordBits] >> (bit % kWordBits)) & 1U) != 0;
}

/// What some rows see of the 32 keys from 32 * column.
struct Tally {
  Word seen = 0;  // By any of the rows.
  std::int32_t pairs = 0;
};

/// Sets of keys, each stored as bits or as a sorted list, whichever is smaller. Rows share them, so
/// a scattered document or a padding mask with holes takes memory linear in length.
class KeySets {
 public:
  /// Bit i of `bits` stands for key `first_key + i`.
  SetId add_bits(std::span<const Word> bits, Index first_key);
  /// `keys` are sorted and distinct.
  SetId add_list(std::span<const Key> keys);
  /// Copies all of `other`, and returns the amount by which its set numbers grow here.
  SetId append(const KeySets& other);

  bool is_list(SetId set) const { return entry(set).is_list; }
  /// The members of a set that is stored as a list.
  std::span<const Key> members(SetId set) const;
  std::span<const Key> members_in(SetId set, Range keys) const;
  /// A range that holds all members of the set whose id, or whose complement's id, is given.
  Range bounds(SetId set) const { return entry(set).bounds; }
  Index stored_words() const { return std::ssize(bits_) + std::ssize(lists_); }
  Index stored_words(SetId set) const { return entry(set).stored.size(); }

  /// Sets bit i of `bits[i / 32 * stride]` for each key `keys.begin + i` in `keys` that the span
  /// holds, and leaves all other bits as they are.
  void mark(Span span, Range keys, Word* bits, Index stride = 1) const;

  Index count(Span span) const;
  /// Appends the span's keys, in order.
  void list(Span span, std::vector<Key>& keys) const;

  /// Adds the span's keys to `tallies`, and notes the columns that were empty before.
  void tally(Span span, std::span<Tally> tallies, std::vector<Key>& new_columns) const;

  /// The span cut back to its first and last key, and solid if it has no holes.
  Span tighten(Span span) const;

 private:
  struct Entry {
    Range bounds;
    Range stored;  // In lists_ or in bits_.
    bool is_list;
  };

  const Entry& entry(SetId set) const { return entries_[(set < 0 ? -set : set) - 1]; }
  SetId add(const Entry& entry);
  /// Calls `use(first, word)` for the span's keys in `keys`, 32 at a time from `keys.begin`, until
  /// it returns false.
  template <class Use>
  void for_each_word(Span span, Range keys, const Use& use) const;

  std::vector<Entry> entries_;
  std::vector<Word> bits_;
  std::vector<Key> lists_;
};

/// Keys in up to this many pieces are kept as solid spans, and keys in more as a set.
inline constexpr Index kMaxSolidSpans = 4;

/// Appends the spans of the keys `first_key + i` whose bit i is set.
void append_bits(std::span<const Word> bits, Index first_key, KeySets& sets,
                 std::vector<Span>& spans);

/// Appends the spans of `keys`, which are sorted and distinct.
void append_list(std::span<const Key> keys, KeySets& sets, std::vector<Span>& spans);

}  // namespace maskwise::detail

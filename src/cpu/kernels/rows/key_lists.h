// The row kernel's work: for each row of a block, a list of the keys that it sees.
#pragma once

#include <algorithm>
#include <span>

#include "base/parallel.h"
#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Some keys that one row sees, rising. The last is repeated up to a multiple of kRowPadding.
struct KeyList {
  static constexpr Index kCapacity = 512;

  const Key* keys;
  Index count;
  Index start;  // Where its pairs lie in an array that has an entry for each pair of the turn.
  Index lane;
  bool biased;
  bool repeats;  // It has the keys of the list before it.
};

/// The lists that the row kernel takes through each of its steps together, so that the rows of K or
/// V that one list brings into the cache serve the others.
struct Turn {
  Range keys;  // Holds all listed keys.
  std::span<const KeyList> lists;
  Index pairs;
};

/// The row kernel takes wider heads this many features at a time.
inline constexpr Index kChunkFeatures = 128;

/// About as many cache lines as memory delivers while a list's scores become weights.
inline constexpr Index kLinesPerList = 4;

inline constexpr Index kHalfOfL1 = Index{16} << 10;
inline constexpr Index kHalfOfL2 = Index{256} << 10;

/// The keys whose rows take so many bytes.
template <class T>
Index cached_keys(Index features, Index bytes = kHalfOfL2) {
  return bytes / (padded(std::clamp<Index>(features, 1, kChunkFeatures)) * Index{sizeof(T)});
}

class Turns {
 public:
  /// The most that a turn's lists take up, with their padding.
  static constexpr Index kCapacity = 32768;

  Turns(Scratch& scratch, const KeySets& sets, const Block& block)
      : sets_(sets),
        block_(block),
        keys_(scratch.take<Key>(kCapacity)),
        lists_(scratch.take<KeyList>(kCapacity / kRowPadding)) {}

  /// Calls `use(turn)` for all the pairs of the block that are the row kernel's.
  template <class T, class Use>
  void for_each(Index features, const Use& use) {
    const Index step = keys_per_turn<T>(features);
    for (Range keys = block_.next_row_keys({}, step); !keys.empty();
         keys = block_.next_row_keys(keys, step)) {
      const auto flush = [&] {
        allow_interruption();
        if (list_count_ > 0) use(Turn{keys, {lists_, lists_ + list_count_}, pairs_});
        list_count_ = pairs_ = start_ = 0;
      };
      for (Index strip = 0; strip < std::ssize(block_.strips()); ++strip) {
        if (block_.strips()[strip].row_pairs > 0) list_strip(strip, keys, flush);
      }
      flush();
    }
  }

 private:
  static constexpr Index kPieceKeys = KeyList::kCapacity / 2;

  /// Few enough to stay in the nearest cache that still leaves the lists long.
  template <class T>
  Index keys_per_turn(Index features) const {
    constexpr double kShortestList = 16;
    const auto keys_for = [&](double pairs) {
      return static_cast<Index>(std::min(pairs / block_.row_density(), 0x1p30));
    };
    // A lone row reads each key once, and long turns keep memory busy.
    const bool is_alone = block_.lanes() == kStripRows && block_.strips()[0].rows.size() == 1;
    const Index in_l1 = cached_keys<T>(features, is_alone ? 8 * kHalfOfL1 : kHalfOfL1);
    if (in_l1 >= keys_for(kShortestList)) return in_l1;
    const Index most = keys_for(0.85 * kCapacity / static_cast<double>(block_.lanes()));
    return std::min(std::max(cached_keys<T>(features), keys_for(kShortestList)), most);
  }

  template <class Flush>
  void list_strip(Index strip, Range keys, const Flush& flush) {
    const std::span<const Run> runs = block_.runs(strip, keys);
    for (Index row = 0; row < block_.strips()[strip].rows.size(); ++row) {
      const Index lane = (strip * kStripRows) + row;
      const auto end_list = [&] {
        if (count_ > 0) close(lane, block_.strips()[strip].biased);
        if (start_ + KeyList::kCapacity + kRowPadding > kCapacity) flush();
      };
      for (const Run& run : runs) {
        if (run.kind != RunKind::kRows) continue;
        for (const Span& span : block_.lane(lane).spans()) {
          for (Range rest = overlap(overlap(span.keys(), keys), run.keys()); !rest.empty();) {
            if (count_ > kPieceKeys) end_list();
            rest.begin = append_piece(span.set, rest);
          }
        }
      }
      end_list();
    }
  }

  /// Appends up to kPieceKeys of a set's keys, and returns the key to go on from.
  Index append_piece(SetId set, Range keys) {
    Key* end = keys_ + start_ + count_;
    if (set > 0 && sets_.is_list(set)) {
      const std::span<const Key> members = sets_.members_in(set, keys);
      const Index count = std::min(std::ssize(members), kPieceKeys);
      std::copy_n(members.begin(), count, end);
      count_ += count;
      return count < std::ssize(members) ? members[count] : keys.end;
    }
    keys.end = std::min(keys.end, keys.begin + (kPieceWords * kWordBits));
    Word bits[kPieceWords] = {};
    if (set == kSolid) {
      keys.end = std::min(keys.end, keys.begin + kPieceKeys);
      for (Key key = 0; key < static_cast<Key>(keys.size()); ++key)
        end[key] = static_cast<Key>(keys.begin) + key;
      count_ += keys.size();
      return keys.end;
    }
    sets_.mark(make_span(keys, set), keys, bits);
    Index count = 0;
    for (const Word* word = bits; !keys.empty() && count + kWordBits <= kPieceKeys; ++word) {
      count += list_bits(*word, static_cast<Key>(keys.begin), end + count);
      keys.begin += kWordBits;
    }
    count_ += count;
    return keys.begin;
  }
  static constexpr Index kPieceWords = 32;

  void close(Index lane, bool biased) {
    Key* keys = keys_ + start_;
    std::fill_n(keys + count_, kRowPadding, keys[count_ - 1]);
    const bool repeats = list_count_ > 0 && lists_[list_count_ - 1].count == count_ &&
                         std::equal(keys, keys + count_, lists_[list_count_ - 1].keys);
    lists_[list_count_++] = {keys, count_, start_, lane, biased, repeats};
    pairs_ += count_;
    start_ += padded(count_);
    count_ = 0;
  }

  const KeySets& sets_;
  const Block& block_;
  Key* keys_;
  KeyList* lists_;
  Index list_count_ = 0;
  Index pairs_ = 0;
  Index start_ = 0;  // Of the open list.
  Index count_ = 0;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

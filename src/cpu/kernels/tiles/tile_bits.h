// Which pairs of a tile are visible, as one word for each lane and 32 keys.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// A plain lane sees one interval of keys, all of them in tiles, and its words follow from the two
/// ends. The others' are read from the plan, for a window of many tiles at a time.
class TileBits {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the lanes in use are written.
  TileBits(Scratch& scratch, const KeySets& sets, const Block& block) : sets_(sets), block_(block) {
    bool all_are_plain = true;
    for (Index index = 0; index < block.lanes(); ++index) {
      const bool is_interval = block.lane(index).sees_keys() && is_plain(index);
      const Span span = is_interval ? *block.lane(index).first_span : Span{};
      begins_[index] = span.begin;
      ends_[index] = span.end;
      all_are_plain = all_are_plain && (is_interval || !block.lane(index).sees_keys());
    }
    if (!all_are_plain) others_ = take_rows<Word>(scratch, kWindowWords + 1, block.lanes());
  }

  /// Comes before `mark` for the tiles of these keys.
  void move_to(Range keys) { keys_ = keys; }

  /// Bit i of `bits[w][l]` tells whether lane `tile.lanes.begin + l` attends to key
  /// `tile.partial.begin + 32 w + i` in this tile. Bits past the partial keys are arbitrary.
  void mark(const Tile& tile, Matrix<Word> bits) {
    const Index lanes = tile.lanes.size();
    if (others_.data != nullptr && window_.end < keys_.end) read_window();
    for (Index first = tile.partial.begin; first < tile.partial.end; first += kWordBits) {
      Word* words = bits[(first - tile.partial.begin) / kWordBits];
      mark_intervals(static_cast<Key>(first), tile.lanes, words);
      if (others_.data == nullptr) continue;
      const Matrix<Word> stored =
          others_.from((first - window_.begin) / kWordBits, tile.lanes.begin);
      const auto shift = static_cast<unsigned>((first - window_.begin) % kWordBits);
      for (Index lane = 0; lane < lanes; ++lane) {
        words[lane] |= (stored[0][lane] >> shift) | (stored[1][lane] << 1U << (31U - shift));
      }
    }
  }

 private:
  // Enough to outweigh finding a row's place in the plan.
  static constexpr Index kWindowWords = 36;

  bool is_plain(Index index) const {
    const Lane& lane = block_.lane(index);
    return lane.span_count == 1 && lane.first_span->set == kSolid &&
           block_.strips()[index / kStripRows].row_pairs == 0;
  }

  /// Written so that compilers vectorise it.
  void mark_intervals(Key first, Range lanes, Word* words) const {
    const auto from = [](Key bit) { return bit > 31 ? 0 : ~Word{0} << std::clamp(bit, 0, 31); };
    for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
      words[lane - lanes.begin] = from(begins_[lane] - first) & ~from(ends_[lane] - first);
    }
  }

  void read_window() {
    window_ = overlap({keys_.begin, keys_.begin + (kWindowWords * kWordBits)}, block_.keys());
    clear(others_.data, (divide_up(window_.size(), kWordBits) + 1) * others_.stride);
    for (Index strip = 0; strip < std::ssize(block_.strips()); ++strip) {
      // A tile may reach over pairs that are the row kernel's, so go by the runs.
      Range keys;
      for (const Run& run : block_.runs(strip, window_)) {
        if (run.kind != RunKind::kRows) {
          keys = hull(keys, run.keys());
        } else {
          read_strip(strip, std::exchange(keys, {}));
        }
      }
      read_strip(strip, keys);
    }
  }

  void read_strip(Index strip, Range keys) const {
    if (keys.empty()) return;
    for (Index lane = strip * kStripRows; lane < (strip + 1) * kStripRows; ++lane) {
      if (is_plain(lane)) continue;
      for (const Span& span : block_.lane(lane).spans()) {
        sets_.mark(make_span(overlap(span.keys(), keys), span.set), window_, others_.data + lane,
                   others_.stride);
      }
    }
  }

  const KeySets& sets_;
  const Block& block_;
  Range keys_;
  Range window_;
  Matrix<Word> others_{};  // Row w holds the words for keys from `window_.begin + 32 w` on.
  alignas(64) Key begins_[kMaxBlockLanes];
  alignas(64) Key ends_[kMaxBlockLanes];
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

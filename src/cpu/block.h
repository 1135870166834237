// The strips that a kernel works on together, and the tiles and key lists that they break into.
#pragma once

#include <array>
#include <span>

#include "cpu/schedule.h"

namespace maskwise::detail::cpu {

inline constexpr Index kMaxBlockStrips = 16;
inline constexpr Index kMaxBlockLanes = kMaxBlockStrips * kStripRows;
inline constexpr Index kMaxTileLanes = 64;
inline constexpr Index kMaxTileKeys = 96;

/// Names some strips of one slice.
struct Section {
  Index batch;
  Index key_head;
  const Slice* slice;
  Range strips;
  Range rows;  // Its strips' rows, and the rows in no strip that it is to write zeros for.
};

/// The section that has these strips of a slice, and the rows in no strip that follow them.
Section make_section(const Problem& problem, Index batch, Index key_head, const Slice& slice,
                     Range strips);

/// The block of `all` that begins at strip `first`, if each row holds `features` numbers. It has no
/// strips if `all` has none left.
Section block_of(const Problem& problem, const Section& all, Index first, Index features);

/// The hull of the section's keys.
Range keys_of(const Section& section);

/// A rectangle of pairs for the tile kernel.
struct Tile {
  Range lanes;
  Range keys;
  Range partial;  // The keys that some lane may not see.
  bool biased;
};

/// How a kernel wants its tiles cut.
struct Tiling {
  Index panel_strips;  // A tile stays within an aligned group of this many strips,
  Index vector_lanes;  // and has a multiple of this many lanes.
};

/// Lane 16 s + r is row r of strip s.
struct Lane {
  Index head;
  Index query;
  const Span* first_span;
  Index span_count;

  Spans spans() const { return {first_span, first_span + span_count}; }
  /// False for a row that sees nothing, and for a lane past the end of its strip.
  bool sees_keys() const { return span_count > 0; }
};

class Block {
 public:
  /// Only the keys in `keys` are worked on.
  Block(const Problem& problem, const Section& section, Range keys);

  Index batch() const { return section_.batch; }
  Index key_head() const { return section_.key_head; }
  Index lanes() const { return std::ssize(strips_) * kStripRows; }
  /// Those up to the last row. Only tiles read the others.
  Index used_lanes() const { return used_lanes_; }
  const Lane& lane(Index index) const { return lanes_[index]; }
  std::span<const Strip> strips() const { return strips_; }
  bool has_tiles() const { return has_tiles_; }
  Range keys() const { return keys_; }
  /// The visible share of the pairs among which the row kernel works; 0 if it has none.
  double row_density() const { return row_density_; }

  /// The next keys after `previous` that have tiles, `most` at most; empty at the end.
  Range next_tile_keys(Range previous, Index most) const;

  /// Cuts the work on `keys` into tiles. They last until the next call.
  std::span<const Tile> tiles(Range keys, const Tiling& tiling);

  /// The next keys after `previous` that are the row kernel's, `most` at most; empty at the end.
  Range next_row_keys(Range previous, Index most) const;

  /// The strip's runs that may overlap `keys`.
  std::span<const Run> runs(Index strip, Range keys) const;

  /// Writes zeros, or `value`, to the section's rows of a tensor that see nothing.
  void fill_blind_rows(const Tensor& tensor, double value = 0) const;

 private:
  Range next_keys(Index from, Index most, bool for_rows) const;
  void cut(Range strips, const std::array<Range, kMaxBlockStrips>& wanted, const Tiling& tiling);
  Range hidden_keys(Index strip, Range keys) const;

  const Problem& problem_;
  Section section_;
  std::span<const Strip> strips_;
  Range keys_;
  Index used_lanes_ = 0;
  bool has_tiles_ = false;
  bool has_blind_rows_ = false;
  double row_density_ = 0;
  Index tile_count_ = 0;
  std::array<Tile, kMaxBlockStrips> tiles_;
  std::array<Lane, kMaxBlockLanes> lanes_;
};

/// How far a lane's keys are from it.
struct Ruler {
  Ruler(const Problem& problem, Index batch, const Lane& lane);

  Index distance(Index key) const { return (ranks != nullptr ? ranks[key] : key) - anchor; }
  /// The key's place in a table with so many entries.
  Index entry(Index key, Index entries) const {
    return std::clamp<Index>(distance(key) + (entries / 2), 0, entries - 1);
  }
  /// Which of these keys, counted from the first, have entries that follow each other. Those before
  /// have the table's first, and those after its last. There must be no ranks.
  Range inside(Range keys, Index entries) const {
    const Index first = anchor - (entries / 2) - keys.begin;
    return {std::clamp<Index>(first, 0, keys.size()),
            std::clamp<Index>(first + entries, 0, keys.size())};
  }

  const Key* ranks;
  Index anchor;
  double slope;
};

double sink_of(const Problem& problem, Index head);

/// Writes `value` to every entry of a float row.
void fill_row(const Row& row, double value);

}  // namespace maskwise::detail::cpu

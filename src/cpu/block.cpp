// Walks the runs of several strips side by side. None of this depends on the instruction set.
#include "cpu/block.h"

#include <algorithm>
#include <cstring>

namespace maskwise::detail::cpu {
namespace {

bool is_for_rows(const Run& run) { return run.kind == RunKind::kRows; }

}  // namespace

Section make_section(const Problem& problem, Index batch, Index key_head, const Slice& slice,
                     Range strips) {
  const auto row_at = [&](Index strip) {
    return strip == std::ssize(slice.strips) ? problem.group() * problem.shape.queries
                                             : slice.strips[strip].rows.begin;
  };
  return {batch,
          key_head,
          &slice,
          strips,
          {strips.begin == 0 ? 0 : row_at(strips.begin), row_at(strips.end)}};
}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the lanes in use are written.
Block::Block(const Problem& problem, const Section& section, Range keys)
    : problem_(problem),
      section_(section),
      strips_(
          std::span(section.slice->strips).subspan(section.strips.begin, section.strips.size())),
      keys_(keys) {
  const RowOrder order(problem);
  const RowTable& table = problem.plan->rows;
  Index seeing_rows = 0;
  Index row_pairs = 0;
  Index row_area = 0;
  Lane* lane = lanes_.data();
  for (const Strip& strip : strips_) {
    for (Index row = strip.rows.begin; row < strip.rows.end; ++row) {
      const RowId id = order.id(batch(), key_head(), row);
      const Spans spans = table[table.index(id)];
      *lane++ = {id.head, id.query, spans.data(), std::ssize(spans)};
      seeing_rows += spans.empty() ? 0 : 1;
    }
    lane = std::fill_n(lane, kStripRows - strip.rows.size(), Lane{});
    has_tiles_ = has_tiles_ || strip.tile_pairs > 0;
    row_pairs += strip.row_pairs;
    if (strip.row_pairs > 0) row_area += (strip.rows.size() * strip.keys.size()) - strip.tile_pairs;
  }
  has_blind_rows_ = seeing_rows < section.rows.size();

  // Few enough keys to stay in cache while each row takes its turn, but enough to be worth a turn.
  constexpr double kPairsPerTurn = 48;
  if (row_pairs > 0) {
    const double density = static_cast<double>(row_pairs) / static_cast<double>(row_area);
    row_step_ = round_up(static_cast<Index>(kPairsPerTurn / density), 16);
  }
}

std::span<const Run> Block::runs(Index strip, Range keys) const {
  const std::span<const Run> all = section_.slice->runs_of(strips_[strip]);
  const auto first =
      std::ranges::partition_point(all, [&](const Run& run) { return run.end <= keys.begin; });
  return {first, std::partition_point(first, all.end(),
                                      [&](const Run& run) { return run.begin < keys.end; })};
}

Range Block::next_keys(Index from, Index most, bool for_rows) const {
  Range rest{std::max(from, keys_.begin), keys_.end};
  Index begin = rest.end;
  for (Index strip = 0; strip < std::ssize(strips_) && begin > rest.begin; ++strip) {
    for (const Run& run : runs(strip, {rest.begin, begin})) {
      if (is_for_rows(run) != for_rows) continue;
      begin = std::max<Index>(run.begin, rest.begin);
      break;
    }
  }
  rest = {begin, std::min(begin + most, rest.end)};
  Index end = begin;
  for (Index strip = std::ssize(strips_) - 1; strip >= 0 && end < rest.end; --strip) {
    for (const Run& run : runs(strip, rest)) {
      if (is_for_rows(run) == for_rows) end = std::max<Index>(end, run.end);
    }
  }
  return {begin, std::min(end, rest.end)};
}

Range Block::next_tile_keys(Range previous, Index most) const {
  return next_keys(previous.end, most, false);
}

Range Block::next_row_keys(Range previous) const {
  return row_step_ == 0 ? Range{} : next_keys(previous.end, row_step_, true);
}

std::span<const Tile> Block::tiles(Range keys, const Tiling& tiling) {
  std::array<Range, kMaxBlockStrips> wanted;
  for (Index strip = 0; strip < std::ssize(strips_); ++strip) {
    for (const Run& run : runs(strip, keys)) {
      if (!is_for_rows(run)) wanted[strip] = hull(wanted[strip], overlap(run.keys(), keys));
    }
  }
  tile_count_ = 0;
  for (Index first = 0; first < std::ssize(strips_); first += tiling.panel_strips) {
    cut({first, std::min(first + tiling.panel_strips, std::ssize(strips_))}, wanted, tiling);
  }
  return std::span(tiles_).first(tile_count_);
}

void Block::cut(Range strips, const std::array<Range, kMaxBlockStrips>& wanted,
                const Tiling& tiling) {
  while (!strips.empty() && wanted[strips.begin].empty()) ++strips.begin;
  while (!strips.empty() && wanted[strips.end - 1].empty()) --strips.end;
  if (strips.empty()) return;

  const auto keys_of = [&](Range some) {
    Range keys;
    for (Index strip = some.begin; strip < some.end; ++strip) keys = hull(keys, wanted[strip]);
    return keys;
  };
  const auto area = [&](Range some) {
    return static_cast<double>(some.size() * keys_of(some).size());
  };
  if (strips.size() > 1) {
    const Range first{strips.begin, (strips.begin + strips.end) / 2};
    const Range second{first.end, strips.end};
    if (area(first) + area(second) <= (1 - tiling.split_saving) * area(strips)) {
      cut(first, wanted, tiling);
      cut(second, wanted, tiling);
      return;
    }
  }

  const Index last_lanes = round_up(strips_[strips.end - 1].rows.size(), tiling.vector_lanes);
  Tile tile{.lanes = {strips.begin * kStripRows, ((strips.end - 1) * kStripRows) + last_lanes},
            .keys = keys_of(strips),
            .partial = {},
            .biased = false};
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    tile.partial = hull(tile.partial, hidden_keys(strip, tile.keys));
    tile.biased = tile.biased || strips_[strip].biased;
  }
  tiles_[tile_count_++] = tile;
}

Range Block::hidden_keys(Index strip, Range keys) const {
  Range hidden;
  Index next = keys.begin;
  for (const Run& run : runs(strip, keys)) {
    if (run.kind != RunKind::kFull) continue;
    hidden = hull(hidden, {next, run.begin});
    next = run.end;
  }
  hidden = hull(hidden, {next, keys.end});
  return hidden.empty() ? Range{} : hidden;
}

void Block::mark_visible(const Tile& tile, Word* bits) const {
  const Range keys = tile.partial;
  const Index words = divide_up(keys.size(), kWordBits);
  const auto bits_of = [&](Range some, Index word) {
    const Index first = keys.begin + (word * kWordBits);
    return bits_between({some.begin - first, some.end - first});
  };
  for (Index index = 0; index < tile.lanes.size(); ++index) {
    const Lane& lane = lanes_[tile.lanes.begin + index];
    const bool is_interval = lane.span_count == 1 && lane.first_span->set == kSolid;
    for (Index word = 0; word < words; ++word) {
      bits[(word * kMaxTileLanes) + index] =
          is_interval ? bits_of(lane.first_span->keys(), word) : 0;
    }
    if (is_interval) continue;
    for (const Span& span : lane.spans())
      problem_.plan->sets.mark(span, keys, bits + index, kMaxTileLanes);
  }
  // A tile may reach over pairs that are the row kernel's.
  for (Index first = 0; first < tile.lanes.size() && row_step_ > 0; first += kStripRows) {
    for (const Run& run : runs((tile.lanes.begin + first) / kStripRows, keys)) {
      for (Index word = 0; word < words && is_for_rows(run); ++word) {
        const Word kept = ~bits_of(run.keys(), word);
        for (Index index = first; index < first + kStripRows; ++index)
          bits[(word * kMaxTileLanes) + index] &= kept;
      }
    }
  }
}

void Block::fill_blind_rows(const Tensor& tensor, double value) const {
  if (!has_blind_rows_ || !tensor) return;
  const RowOrder order(problem_);
  const RowTable& table = problem_.plan->rows;
  for (Index row = section_.rows.begin; row < section_.rows.end; ++row) {
    const RowId id = order.id(batch(), key_head(), row);
    if (table[table.index(id)].empty()) fill_row(tensor.row(id.batch, id.head, id.query), value);
  }
}

void fill_row(const Row& row, double value) {
  with_float_type(row.dtype, [&]<class Stored>(Stored) {
    if (value == 0 && row.stride == sizeof(Stored)) {
      std::memset(row.data, 0, row.size * sizeof(Stored));
      return;
    }
    for (Index index = 0; index < row.size; ++index) row.at<Stored>(index) = convert<Stored>(value);
  });
}

}  // namespace maskwise::detail::cpu

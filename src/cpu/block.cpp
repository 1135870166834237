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

Section block_of(const Problem& problem, const Section& all, Index first, Index features) {
  const auto fitting = [&](Index elements) {
    constexpr Index kPanelStrips = kMaxTileLanes / kStripRows;
    const Index panels = elements / (kMaxTileLanes * std::max<Index>(features, 1));
    return std::min(std::clamp(panels * kPanelStrips, kPanelStrips, kMaxBlockStrips),
                    all.strips.end - first);
  };
  // The tile kernel comes back to the rows for every tile, so they should stay in the L2 cache.
  // The row kernel comes back seldom, and needs many rows to read each key more than once.
  const Index for_tiles = fitting(Index{1} << 16);
  const Index for_rows = fitting(Index{1} << 19);
  const bool has_tiles = std::ranges::any_of(std::span(all.slice->strips).subspan(first, for_rows),
                                             &Strip::tile_pairs);
  return make_section(problem, all.batch, all.key_head, *all.slice,
                      {first, first + (has_tiles ? for_tiles : for_rows)});
}

Range keys_of(const Section& section) {
  Range keys;
  for (Index strip = section.strips.begin; strip < section.strips.end; ++strip) {
    keys = hull(keys, section.slice->strips[strip].keys);
  }
  return keys;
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
    used_lanes_ = lane - lanes_.data();
    lane = std::fill_n(lane, kStripRows - strip.rows.size(), Lane{});
    has_tiles_ = has_tiles_ || strip.tile_pairs > 0;
    row_pairs += strip.row_pairs;
    if (strip.row_pairs > 0) row_area += (strip.rows.size() * strip.keys.size()) - strip.tile_pairs;
  }
  has_blind_rows_ = seeing_rows < section.rows.size();
  if (row_pairs > 0) row_density_ = static_cast<double>(row_pairs) / static_cast<double>(row_area);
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

Range Block::next_row_keys(Range previous, Index most) const {
  return next_keys(previous.end, most, true);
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
  // A narrow tile leaves registers idle: each key costs as if the tile had one more strip.
  const auto cost = [&](Range some) { return (some.size() + 1) * keys_of(some).size(); };
  Index cheapest = cost(strips);
  Index best_middle = 0;
  for (Index middle = strips.begin + 1; middle < strips.end; ++middle) {
    const Index apart = cost({strips.begin, middle}) + cost({middle, strips.end});
    if (apart >= cheapest) continue;
    cheapest = apart;
    best_middle = middle;
  }
  if (best_middle > 0) {
    cut({strips.begin, best_middle}, wanted, tiling);
    cut({best_middle, strips.end}, wanted, tiling);
    return;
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

void Block::fill_blind_rows(const Tensor& tensor, double value) const {
  if (!has_blind_rows_ || !tensor) return;
  const RowOrder order(problem_);
  const RowTable& table = problem_.plan->rows;
  for (Index row = section_.rows.begin; row < section_.rows.end; ++row) {
    const RowId id = order.id(batch(), key_head(), row);
    if (table[table.index(id)].empty()) fill_row(tensor.row(id.batch, id.head, id.query), value);
  }
}

Ruler::Ruler(const Problem& problem, Index batch, const Lane& lane) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only such plans' lanes have one.
  const PlannedDistances& all = *problem.plan->distances;
  ranks = all.ranks.empty() ? nullptr
                            : &all.ranks[all.grid.shape[0] == 1 ? 0 : batch * problem.shape.keys];
  anchor = all.anchors[all.grid.index({batch, lane.head, lane.query})];
  slope = all.is_table ? 0 : all.slopes.values.row(batch, lane.head, 0).get<double>(0);
}

double sink_of(const Problem& problem, Index head) {
  return problem.sinks.row(0, 0, 0).get<double>(head);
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

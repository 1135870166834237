// Works from the ends of plain intervals, and from tallies of 32 keys for all other rows.
#include "cpu/run_finder.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace maskwise::detail::cpu {

RunFinder::RunFinder(const PlanData& plan, const Costs& costs)
    : plan_(plan),
      costs_(costs),
      // Rows that share a set could otherwise turn its linear size into quadratically many runs.
      most_runs_(256 + (kStripRows * (plan.sets.stored_words() + std::ssize(plan.rows.spans)) /
                        plan.rows.rows())) {}

Strip RunFinder::find(std::span<const Spans> rows, Range tiled_before, std::vector<Run>& runs) {
  rows_ = std::ssize(rows);
  const auto is_interval = [](Spans row) { return row.size() == 1 && row[0].set == kSolid; };
  const auto is_first = [&](Spans row) { return std::ranges::equal(row, rows[0]); };
  // A mask that only hides keys gives every strip the same runs.
  const bool is_uniform = !is_interval(rows[0]) && std::ranges::all_of(rows, is_first);
  if (!is_uniform || uniform_rows_ != rows_ || !is_first(uniform_row_)) {
    best_.clear();
    if (std::ranges::all_of(rows, is_interval)) find_in_intervals(rows, tiled_before);
    if (best_.empty()) find_in_columns(is_uniform ? rows.first(1) : rows);
  }
  uniform_row_ = rows[0];
  uniform_rows_ = is_uniform ? rows_ : 0;

  Strip strip{};
  strip.runs = {std::ssize(runs), std::ssize(runs) + std::ssize(best_)};
  strip.nanoseconds = cost(best_) + (static_cast<double>(rows_) * costs_.row);
  for (const Candidate& run : best_) {
    runs.push_back({static_cast<Key>(run.keys.begin), static_cast<Key>(run.keys.end), run.kind});
    strip.visible_pairs += run.visible_pairs;
    if (run.kind == RunKind::kRows) {
      strip.row_pairs += run.visible_pairs;
    } else {
      strip.tile_pairs += run.keys.size() * rows_;
    }
  }
  return strip;
}

void RunFinder::find_in_intervals(std::span<const Spans> rows, Range tiled_before) {
  Range all = rows[0][0].keys();
  Range common = all;
  Index pairs = 0;
  for (const Spans row : rows) {
    all = hull(all, row[0].keys());
    common = overlap(common, row[0].keys());
    pairs += row[0].keys().size();
  }
  if (common.empty()) {
    if (all.size() > 4 * kWordBits) return;  // There may be gaps worth finding.
    best_.push_back({all, RunKind::kPartial, pairs});
  } else {
    Index before = 0;
    for (const Spans row : rows) before += common.begin - row[0].begin;
    const Index inside = rows_ * common.size();
    for (const Candidate& run :
         {Candidate{{all.begin, common.begin}, RunKind::kPartial, before},
          Candidate{common, RunKind::kFull, inside},
          Candidate{{common.end, all.end}, RunKind::kPartial, pairs - before - inside}}) {
      if (!run.keys.empty()) best_.push_back(run);
    }
  }
  // The last few rows of a sequence find their keys in the cache if they stay with the others.
  if (!common.empty() && !overlap(common, tiled_before).empty()) return;
  other_.assign(1, {all, RunKind::kRows, pairs});
  keep_cheaper();
}

void RunFinder::find_in_columns(std::span<const Spans> rows) {
  tallies_.resize(divide_up(plan_.shape.keys, kWordBits));
  columns_.clear();
  for (const Spans row : rows) {
    for (const Span& span : row) plan_.sets.tally(span, tallies_, columns_);
  }
  const auto repeats = static_cast<std::int32_t>(rows_ / std::ssize(rows));
  for (const Key column : columns_) tallies_[column].pairs *= repeats;
  if (!std::ranges::is_sorted(columns_)) std::ranges::sort(columns_);

  // Near the break-even density, columns fall on either side of it by chance, and starting so many
  // runs costs more than it saves. So each kernel is also tried alone.
  const auto tile_pairs = static_cast<double>(kWordBits * round_up(rows_, costs_.vector_lanes));
  join_columns(0, best_);
  for (const double least_pairs : {std::numeric_limits<double>::infinity(),
                                   tile_pairs * costs_.tile_pair / costs_.scattered_pair}) {
    join_columns(least_pairs, other_);
    keep_cheaper();
  }
  for (const Key column : columns_) tallies_[column] = {};
  coarsen();
}

void RunFinder::join_columns(double least_pairs, Candidates& runs) const {
  runs.clear();
  for (const Key column : columns_) {
    const Tally tally = tallies_[column];
    const Index first = column * kWordBits;
    const Range keys{first + std::countr_zero(tally.seen),
                     first + kWordBits - std::countl_zero(tally.seen)};
    RunKind kind = tally.pairs == rows_ * keys.size() ? RunKind::kFull : RunKind::kPartial;
    if (tally.pairs < least_pairs) kind = RunKind::kRows;

    const bool continues =
        !runs.empty() && runs.back().kind == kind &&
        (kind == RunKind::kRows || runs.back().keys.end == keys.begin ||
         (kind == RunKind::kPartial && keys.begin - runs.back().keys.end < kWordBits));
    if (continues) {
      runs.back().keys.end = keys.end;
      runs.back().visible_pairs += tally.pairs;
    } else {
      runs.push_back({keys, kind, tally.pairs});
    }
  }
}

void RunFinder::coarsen() {
  for (Index gap = 0; std::ssize(best_) > most_runs_; gap = (2 * gap) + kWordBits) {
    other_.clear();
    for (const Candidate& run : best_) {
      if (other_.empty() || run.keys.begin - other_.back().keys.end > gap) {
        other_.push_back(run);
      } else {
        const Candidate& last = other_.back();
        other_.back() = {hull(last.keys, run.keys), RunKind::kPartial,
                         last.visible_pairs + run.visible_pairs};
      }
    }
    best_.swap(other_);
  }
}

void RunFinder::keep_cheaper() {
  if (cost(other_) < cost(best_)) best_.swap(other_);
}

double RunFinder::cost(const Candidates& runs) const {
  const auto lanes = static_cast<double>(round_up(rows_, costs_.vector_lanes));
  double total = 0;
  Index tiled_until = -1;
  for (const Candidate& run : runs) {
    if (run.kind == RunKind::kRows) {
      const bool is_shared = rows_ > 1 && 8 * run.visible_pairs > 7 * rows_ * run.keys.size();
      total += static_cast<double>(rows_) * costs_.row_run;
      total += static_cast<double>(run.visible_pairs) *
               (is_shared ? costs_.shared_pair : costs_.scattered_pair);
    } else {
      if (run.keys.begin != tiled_until) total += lanes * costs_.tile_run;
      total += lanes * static_cast<double>(run.keys.size()) * costs_.tile_pair;
      tiled_until = run.keys.end;
    }
  }
  return tiled_until < 0 ? total : total + (lanes * costs_.tile_strip);
}

}  // namespace maskwise::detail::cpu

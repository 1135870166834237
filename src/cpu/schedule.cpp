// Cuts each slice's rows into strips.
#include "cpu/schedule.h"

#include <array>

#include "base/parallel.h"
#include "cpu/run_finder.h"

namespace maskwise::detail::cpu {
namespace {

/// A strip ends where a sequence does, unless the sequences are so short that several to a strip
/// waste less than its unused lanes would.
bool starts_new_strip(Range strip_keys, Spans row) {
  constexpr Index kWorthItsOwnStrip = 24;
  const Range row_keys = hull(row);
  return row.size() == 1 && row[0].set == kSolid && overlap(strip_keys, row_keys).empty() &&
         std::max(strip_keys.size(), row_keys.size()) >= kWorthItsOwnStrip;
}

Slice make_slice(const Problem& problem, Index batch, Index key_head, RunFinder& finder) {
  const PlanData& plan = *problem.plan;
  const RowOrder order(problem);
  Slice slice;
  slice.strips.reserve(divide_up(order.rows(), kStripRows));
  std::array<Spans, kStripRows> rows;
  for (Index first = 0; first < order.rows();) {
    Index count = 0;  // Up to the last row that sees a key.
    Range keys;
    bool biased = false;
    for (Index lane = 0; lane < kStripRows && first + lane < order.rows(); ++lane) {
      const Index index = plan.rows.index(order.id(batch, key_head, first + lane));
      const Spans row = plan.rows[index];
      if (lane == 0 ? row.empty() : starts_new_strip(keys, row)) break;
      rows[lane] = row;
      if (row.empty()) continue;
      count = lane + 1;
      keys = hull(keys, hull(row));
      biased = biased || plan.biased[index] != 0;
    }
    if (count > 0) {
      allow_interruption();
      const bool follows_tiles = !slice.strips.empty() && slice.strips.back().row_pairs == 0;
      Strip strip = finder.find(std::span(rows).first(count),
                                follows_tiles ? slice.strips.back().keys : Range{}, slice.runs);
      strip.rows = {first, first + count};
      strip.keys = keys;
      strip.biased = biased;
      slice.strips.push_back(strip);
      slice.nanoseconds += strip.nanoseconds;
    }
    first += std::max<Index>(count, 1);
  }
  return slice;
}

}  // namespace

Schedule::Schedule(const Problem& problem, const Costs& costs, const Runtime& runtime)
    : batches_(problem.plan->rows.shape[0]),
      key_heads_(problem.plan->rows.shape[1] == 1 ? 1 : problem.key_heads),
      slices_(batches_ * key_heads_) {
  const Index slices = std::ssize(slices_);
  const Index rows = slices * RowOrder(problem).rows();
  const Runtime sized =
      sized_for(runtime, static_cast<double>((5 * rows) + (2 * problem.plan->sets.stored_words())));
  const Index step = divide_up(slices, Index{sized.threads} * 4);
  parallel_for(sized, divide_up(slices, step), [&](Index part) {
    RunFinder finder(*problem.plan, costs);
    for (Index index = part * step; index < std::min(slices, (part + 1) * step); ++index) {
      slices_[index] = make_slice(problem, index / key_heads_, index % key_heads_, finder);
    }
  });
  for (const Slice& slice : slices_) nanoseconds_ += slice.nanoseconds;
  nanoseconds_ *=
      static_cast<double>(problem.shape.batch * problem.key_heads) / static_cast<double>(slices);
}

}  // namespace maskwise::detail::cpu

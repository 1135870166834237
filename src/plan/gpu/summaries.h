// What a plan shows of a row and of a block. A plan that is only a band stores none of this, and so
// needs no kernel to make it.
#pragma once

#include "plan/gpu/plan_view.h"

namespace maskwise::detail::gpu {

/// The bits from `begin` to `end`, in the word that starts at bit `first`.
constexpr Word word_between(Key begin, Key end, Key first) {
  const auto below = [](Key bit) {
    return bit >= 32 ? ~Word{0} : (Word{1} << std::max(bit, 0)) - 1;
  };
  return below(end - first) & ~below(begin - first);
}

struct KeyRange {
  Key begin;
  Key end;
};

/// The part of the range that lies among `count` keys. An empty one comes out as 0 to 0.
constexpr KeyRange clipped(Range range, Key count) {
  range = overlap(range, {0, count});
  return range.empty() ? KeyRange{}
                       : KeyRange{static_cast<Key>(range.begin), static_cast<Key>(range.end)};
}

constexpr Range block_queries(const PlanView& plan, RowId row) {
  const Index first = row.query & -Index{kBlockRows};
  return {first, std::min<Index>(first + kBlockRows, plan.queries)};
}

constexpr RowSummary summary_of(const PlanView& plan, RowId row) {
  if (plan.rows != nullptr) return plan.rows[plan.grid.index(row)];
  const KeyRange keys =
      clipped(plan.formula.band.keys_of_any({row.query, row.query + 1}), plan.keys);
  return {keys.begin, keys.end, 0, true};
}

constexpr BlockSummary block_at(const PlanView& plan, RowId row) {
  if (plan.blocks != nullptr) return plan.blocks[plan.block_of(row)];
  const KeyRange keys = clipped(plan.formula.band.keys_of_any(block_queries(plan, row)), plan.keys);
  return {keys.begin, keys.end, 1, false};
}

constexpr Cells cells_at(const PlanView& plan, RowId row, int word) {
  if (plan.cells != nullptr) return plan.cells[(plan.block_of(row) * plan.cell_words()) + word];
  const auto down = [&](Key key) { return key >> plan.cell_shift; };
  const auto up = [&](Key key) { return -down(-key); };
  const KeyRange seen = clipped(plan.formula.band.keys_of_any(block_queries(plan, row)), plan.keys);
  const KeyRange full = clipped(plan.formula.band.keys_of_all(block_queries(plan, row)), plan.keys);
  return {word_between(down(seen.begin), up(seen.end), word * 32),
          word_between(up(full.begin), full.end == plan.keys ? up(full.end) : down(full.end),
                       word * 32)};
}

}  // namespace maskwise::detail::gpu

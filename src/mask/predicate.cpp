// Asks a predicate about regions of bounded size, and scans its answers.
#include "mask/predicate.h"

#include "base/error.h"

namespace maskwise::detail {
namespace {

/// Enough pairs to outweigh a call into Python, and few enough that 64-bit temporaries stay small.
constexpr Index kRegionPairs = Index{1} << 19;

/// Calls `use(answers)` with a tensor whose expanded axes have size 1.
template <class Use>
void ask(const Predicate& predicate, const Region& region, const Use& use) {
  int answers = 0;
  predicate.answer(region, [&](const ConstView& view) {
    if (view.dtype != DType::kBool) {
      fail("predicate: the answer has dtype ", name(view.dtype), "; expected bool.");
    }
    const auto& [batch, heads, queries, keys] = region.size;
    if (++answers == 1) use(over_scores(view, {batch, heads, queries, keys}, "the answer"));
  });
  if (answers != 1) fail("predicate: it gave ", answers, " answers for one region; expected 1.");
}

/// Has size 1 along the axes that the predicate ignores.
RowGrid find_grid(const Predicate& predicate, const Shape& shape) {
  RowGrid grid{{shape.batch, shape.heads, shape.queries}};
  Region corner{{}, {1, 1, 1, 1}};
  for (int axis = 0; axis < 3; ++axis) corner.size[axis] = std::min<Index>(grid.shape[axis], 2);
  ask(predicate, corner, [&](const Tensor& answers) {
    for (int axis = 0; axis < 3; ++axis) {
      if (answers.shape[axis] == 1) grid.shape[axis] = 1;
    }
  });
  return grid;
}

/// The rows from `row` on that are asked about together: some queries, or some whole heads, or some
/// whole batch rows.
Region next_region(const RowGrid& grid, RowId row, std::span<const Range> wanted) {
  const auto [batches, heads, queries] = grid.shape;
  Range keys;
  Index count = 0;
  for (; row.query + count < queries; ++count) {
    const Range wider = hull(keys, wanted[wanted.size() == 1 ? 0 : row.query + count]);
    if (count > 0 && (count + 1) * std::max<Index>(wider.size(), 1) > kRegionPairs) break;
    keys = wider;
  }
  if (keys.empty()) keys = {0, 1};
  Region region{{row.batch, row.head, row.query, keys.begin}, {1, 1, count, keys.size()}};
  if (count < queries) return region;
  const Index fitting = std::max<Index>(kRegionPairs / (queries * keys.size()), 1);
  region.size[1] = std::min(fitting, heads - row.head);
  if (region.size[1] == heads) region.size[0] = std::min(fitting / heads, batches - row.batch);
  return region;
}

}  // namespace

RowTable scan_predicate(const Predicate& predicate, std::span<const Range> wanted,
                        const Planning& planning) {
  RowTable table;
  table.shape = find_grid(predicate, planning.shape).shape;
  Range all_wanted;
  if (table.shape[2] == 1) {
    for (const Range keys : wanted) all_wanted = hull(all_wanted, keys);
    wanted = {&all_wanted, 1};
  }
  for (Index row = 0; row < table.rows(); row = std::ssize(table.starts) - 1) {
    const Region region = next_region(table, table.id(row), wanted);
    ask(predicate, region, [&](Tensor answers) {
      std::copy_n(region.size.begin(), 3, answers.shape.begin());
      const Range keys{region.first[3], region.first[3] + region.size[3]};
      append_rows(scan_array(answers, keys, planning).rows, 0, table);
    });
  }
  return table;
}

}  // namespace maskwise::detail

// Reads an array once, and finds the spans that each of its rows shows.
#pragma once

#include <maskwise/runtime.h>

#include <functional>
#include <vector>

#include "mask/rules.h"
#include "plan/plan_data.h"
#include "plan/scanner.h"

namespace maskwise::detail {

/// What the parts of the planner share.
struct Planning {
  Shape shape;
  const Runtime& runtime;
  const Scanner& scanner;
  KeySets& sets;
};

struct ScannedArray {
  Bias entries;                // Of a float array.
  RowTable rows;               // A float row is judged alone, as if no other mask hid a key.
  std::vector<Levels> levels;  // For each row of a float array.
};

/// The array without the batch, head and query axes along which it only repeats itself, as a
/// padding mask that was copied out for each query does.
Tensor without_repeats(Tensor array, const Runtime& runtime);

/// The array's last axis stands for `keys`: an entry for each, or one for all.
ScannedArray scan_array(const Tensor& array, Range keys, const Planning& planning);

/// Fills a table on several threads. `fill(rows, part, sets)` adds those rows to a table and sets
/// of its own, and takes about `row_nanoseconds` for each.
RowTable build_rows(const RowGrid& grid, double row_nanoseconds, const Planning& planning,
                    const std::function<void(Range, RowTable&, KeySets&)>& fill);

/// Adds the rows of `part`, whose set numbers grow by `shift`.
void append_rows(const RowTable& part, SetId shift, RowTable& table);

}  // namespace maskwise::detail

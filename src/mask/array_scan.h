// Reads an array once, and finds the spans that each of its rows shows.
#pragma once

#include <maskwise/runtime.h>

#include <functional>
#include <vector>

#include "mask/rules.h"
#include "mask/wanted.h"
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
  RowTable rows;               // A float row is judged alone, among the entries that were read.
  std::vector<Levels> levels;  // For each row of a float array.
};

/// The array's last axis stands for `keys`: an entry for each, or one for all.
ScannedArray scan_array(const Tensor& array, Range keys, const Planning& planning);

/// Among which entries a float row's largest is sought.
enum class Top : std::uint8_t {
  kOfRow,
  kOfShown,  // The shown ones, and any others that are convenient.
};

/// Scans an array over the scores. Its rows are right at the pairs that `shown` has, or at all if
/// that is null. It may lose axes along which it only repeats itself.
ScannedArray scan_shown(const Tensor& array, const RowTable* shown, Top top,
                        const Planning& planning);

/// Fills a table on several threads. `fill(rows, part, sets)` adds those rows to a table and sets
/// that no other thread has, and takes about `row_nanoseconds` for each.
RowTable build_rows(const RowGrid& grid, double row_nanoseconds, const Planning& planning,
                    const std::function<void(Range, RowTable&, KeySets&)>& fill);

/// Keeps `keys[i]` if bit i is set, and returns whether that is all of them.
bool keep_marked(std::span<const Word> bits, std::vector<Key>& keys);

/// Adds the rows of `part`, whose set numbers grow by `shift`.
void append_rows(const RowTable& part, SetId shift, RowTable& table);

}  // namespace maskwise::detail

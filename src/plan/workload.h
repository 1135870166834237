// What a back end would do with a problem.
#pragma once

#include <maskwise/explain.h>

#include <functional>
#include <string>
#include <vector>

#include "plan/plan_data.h"

namespace maskwise::detail {

struct Workload {
  std::string kernel{};
  // Shares of all query-key pairs.
  double visible = 0;
  double tiled = 0;   // Visible or not, for the tile kernel.
  double listed = 0;  // For the row kernel.
  /// The density of scattered keys below which the row kernel is the faster one; 0 if it is not
  /// used.
  double break_even = 0;

  const char* path() const {
    if (listed == 0) return "tiled";
    return tiled > 0 ? "tiled+sparse" : "sparse";
  }
};

struct Survey {
  Workload workload;
  std::vector<Picture> pictures;
};

/// `treatment(row, keys)` says what the kernels do with some keys of a row.
std::vector<Picture> draw(const PlanData& plan,
                          const std::function<Treatment(RowId, Range)>& treatment);

}  // namespace maskwise::detail

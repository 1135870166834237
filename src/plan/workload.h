// What a back end would do with a problem.
#pragma once

#include <string>

namespace maskwise::detail {

struct Workload {
  std::string kernel;
  // Shares of all query-key pairs.
  double visible = 0;
  double tiled = 0;   // Visible or not, for the tile kernel.
  double listed = 0;  // For the row kernel.
  /// The density of scattered keys below which the row kernel is the faster one.
  double break_even = 0;
};

}  // namespace maskwise::detail

// Estimates of forward time, for choosing between kernels and for balancing threads.
#pragma once

#include "base/range.h"

namespace maskwise::detail::cpu {

/// All in nanoseconds.
struct Costs {
  Index vector_lanes;     // The tile kernel pays for a strip's rows in multiples of this.
  double tile_pair;       // A lane and a key in the tile kernel.
  double tile_run;        // Starting a run there, for each lane.
  double tile_strip;      // Transposing a strip's queries and results for it, for each lane.
  double scattered_pair;  // A pair in the row kernel.
  double shared_pair;     // The same when neighbouring rows have the same keys, and load them once.
  double row_run;         // Starting a run there, for each row.
  double row;             // Reading a query and writing its result.
};

/// `features` is the head size of k plus that of v, and `element_bytes` the size of a sum.
///
/// The constants are cycles, fitted to timings of each kernel alone (docs/performance.md). Tiles
/// are bound by multiply-adds; scattered pairs by those or by the lines that they load from L2.
constexpr Costs estimate_costs(Index features, Index vector_lanes, Index element_bytes,
                               double multiply_add_cost) {
  constexpr double kCycle = 1 / 3.0;
  const auto lanes = static_cast<double>(vector_lanes);
  const double vectors = static_cast<double>(features) / lanes;
  const auto cache_lines = static_cast<double>(features * element_bytes) / 64;
  return {.vector_lanes = vector_lanes,
          .tile_pair = kCycle * ((0.55 * multiply_add_cost * vectors) + (8 / lanes)),
          .tile_run = kCycle * (4 + vectors),
          .tile_strip = kCycle * 4 * vectors,
          .scattered_pair = kCycle * (7 + std::max(1.05 * vectors, 1.8 * cache_lines)),
          .shared_pair = kCycle * (1.5 + (0.65 * vectors) + (8 / lanes)),
          .row_run = kCycle * (100 + (2 * vectors)),
          .row = kCycle * (40 + (6 * vectors))};
}

}  // namespace maskwise::detail::cpu

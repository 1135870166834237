// Counts the parts of a mask, and finds where its arrays lie.
#pragma once

#include <maskwise/mask.h>

#include <optional>

namespace maskwise::detail {

struct Inventory {
  std::int64_t batch = 1;  // The least that its arrays allow.
  std::int64_t heads = 1;
  int leaves = 0;
  int divisions = 0;
  int float_arrays = 0;
  bool has_opaque = false;  // A predicate or a sparse array.
  std::optional<int> gpu;   // The one that holds any of its arrays.
};

/// Throws if its arrays lie on different GPUs.
Inventory inventory_of(const Mask& mask);

}  // namespace maskwise::detail

// Checks the arrays of prefix, tree, select and alibi, for either planner.
#pragma once

#include "mask/index_array.h"
#include "mask/node.h"
#include "plan/plan_data.h"

namespace maskwise::detail {

// These four read no entry.

IndexArray lengths_of(const Prefix& prefix, const Shape& shape);
IndexArray parents_of(const Tree& tree, const Shape& shape);
/// Expanded axes of the result have size 1.
Tensor indices_of(const Select& select, const Shape& shape);
/// As [B, H, 1, 1], if it has any. `is_alone` tells whether it is the only one of its kind, and
/// joined to the whole mask.
Tensor slopes_of(const Distances& distances, const Shape& shape, bool is_alone);

void check_prefix_entries(const IndexArray& lengths);

/// Throws for the first index that is `keys` or more. `indices` is what `indices_of` gave.
void check_index_entries(const Select& select, const Tensor& indices, Index keys);

}  // namespace maskwise::detail

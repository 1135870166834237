// What `neighborhood` means.
#pragma once

#include "mask/array_scan.h"
#include "mask/node.h"
#include "mask/terms.h"

namespace maskwise::detail {

Grid make_grid(const std::vector<Index>& shape, const std::vector<Index>& size,
               const std::vector<Index>& dilation, Edges edges, Index start);

/// A grid that `is_alone` has nothing beside it that could account for other tokens.
void check_fit(const Grid& grid, const Shape& shape, bool is_alone);

TermPointer grid_term(const Grid& grid, KeySets& sets);

}  // namespace maskwise::detail

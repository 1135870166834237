// What `dense` and `select` mean with a block size.
#pragma once

#include "mask/array_scan.h"
#include "mask/node.h"
#include "mask/terms.h"

namespace maskwise::detail {

/// The shape with blocks for its queries and keys.
Shape shape_in(BlockSize size, const Shape& shape);

/// Checks the array or the indices, and with `reads_entries` the latter's values too.
Tensor picks_of(const Blocks& blocks, const Shape& shape, bool reads_entries);

TermPointer blocks_term(const Blocks& blocks, const Planning& planning);

}  // namespace maskwise::detail

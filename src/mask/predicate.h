// Evaluates a predicate, one strip of rows at a time.
#pragma once

#include <span>

#include "mask/array_scan.h"
#include "mask/node.h"

namespace maskwise::detail {

/// `wanted` holds the keys that matter, for each query or once for all. Others may be left out.
RowTable scan_predicate(const Predicate& predicate, std::span<const Range> wanted,
                        const Planning& planning);

}  // namespace maskwise::detail

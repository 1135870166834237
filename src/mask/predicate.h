// Evaluates a predicate, one strip of rows at a time.
#pragma once

#include "mask/array_scan.h"
#include "mask/node.h"

namespace maskwise::detail {

/// The result is right at the pairs that `shown` has.
RowTable scan_predicate(const Predicate& predicate, const RowTable& shown,
                        const Planning& planning);

}  // namespace maskwise::detail

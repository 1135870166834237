// Copies of float arrays that a plan owns.
#pragma once

#include <span>

#include "mask/array_scan.h"

namespace maskwise::detail {

Bias copy_entries(const Tensor& array);

/// A copy that is right at the pairs that `shown` has, in memory that follows their number. If
/// `levels` has the array's rows, the entries that it hides become 0: another branch of a | may
/// show such a pair, and there the array must add nothing.
Bias copy_shown_entries(const Bias& entries, std::span<const Levels> levels, const RowTable& shown,
                        const KeySets& sets);

}  // namespace maskwise::detail

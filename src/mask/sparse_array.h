// What a sparse array means.
#pragma once

#include <maskwise/mask.h>

#include "mask/array_scan.h"

namespace maskwise::detail {

ScannedArray scan_sparse(const SparseArray& array, const Planning& planning);

}  // namespace maskwise::detail

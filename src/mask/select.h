// What `select` means.
#pragma once

#include "mask/array_scan.h"
#include "mask/node.h"

namespace maskwise::detail {

RowTable scan_selection(const Select& select, const Planning& planning);

}  // namespace maskwise::detail

// Draws whole calls: shapes, dtypes, strides, options and masks.
#pragma once

#include <string>

#include "support/call.h"

namespace maskwise::test {

/// Sizes around the kernels' vector, strip and tile widths, with little enough work to check.
Dimensions random_dimensions(Random& random);

/// In most calls, the queries that see nothing and the keys and values that nothing sees are NaN.
Call random_call(Random& random, const Dimensions& dimensions, const MaskSpec& spec);

std::string describe(const Call& call);

}  // namespace maskwise::test

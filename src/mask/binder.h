// Turns a mask expression into terms.
#pragma once

#include <vector>

#include "mask/array_scan.h"
#include "mask/node.h"
#include "mask/terms.h"

namespace maskwise::detail {

/// Adds the mask to `whole`, and its ALiBi slopes to `plan`. Returns the float arrays under | that
/// add something, without their rows.
std::vector<ScannedArray> bind_mask(const Mask& mask, Conjunction& whole, const Planning& planning,
                                    SpanAlgebra& algebra, PlanData& plan);

}  // namespace maskwise::detail

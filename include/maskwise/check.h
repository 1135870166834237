// Checks a call's arguments without running it.
#pragma once

#include <maskwise/attention.h>

namespace maskwise {

/// Throws what `forward` would about these arguments. It reads only the shapes, dtypes and devices
/// of the inputs, so a caller can ask before it has their data, or has allocated the results.
void check(const Inputs& inputs, const Options& options = {}, const MaskOrPlan& mask = Mask());

}  // namespace maskwise

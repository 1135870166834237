// What a call would do, without doing it.
#pragma once

#include <maskwise/attention.h>

#include <string>

namespace maskwise {

struct Explanation {
  std::string kernel;   ///< Device, instruction set and path, such as "cpu avx2 tiled".
  double visible = 0;   ///< The share of all query-key pairs that the mask shows.
  double computed = 0;  ///< The share that the kernels work on.
};

Explanation explain(const Inputs& inputs, const MaskOrPlan& mask, const Options& options = {});

}  // namespace maskwise

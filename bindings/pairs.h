// The part of maskwise._core that serves PyTorch's higher derivatives.
#pragma once

#include <nanobind/nanobind.h>

namespace maskwise::python {

void bind_pairs(nanobind::module_& module);

}  // namespace maskwise::python

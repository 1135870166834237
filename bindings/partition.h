// The part of maskwise._core that serves maskwise.distributed.
#pragma once

#include <nanobind/nanobind.h>

namespace maskwise::python {

void bind_partition(nanobind::module_& module);

}  // namespace maskwise::python

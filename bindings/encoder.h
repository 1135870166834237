// Adds the fused encoder to maskwise._core.
#pragma once

#include <nanobind/nanobind.h>

namespace maskwise::python {

void bind_encoder(nanobind::module_& module);

}  // namespace maskwise::python

// The XLA FFI handlers through which JAX calls the library.
#pragma once

#include <nanobind/nanobind.h>

namespace maskwise::python {

/// Adds `xla_handlers()`, which lists the name, platform and address of each handler.
void bind_xla(nanobind::module_& module);

}  // namespace maskwise::python

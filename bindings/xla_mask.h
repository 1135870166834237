// Builds a mask from the flat code that write_flat gives, in _masks/expression.py.
#pragma once

#include <maskwise/mask.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "xla_buffers.h"

namespace maskwise::python {

/// `steps` names leaves and operators in postfix order. Each leaf takes its numbers and arrays.
Mask read_mask(std::string_view steps, std::span<const std::int64_t> numbers, BufferReader& arrays);

}  // namespace maskwise::python

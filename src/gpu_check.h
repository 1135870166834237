// Whether a GPU can be trusted with a call.
#pragma once

#include <maskwise/runtime.h>

namespace maskwise::detail::gpu {

/// Throws what `gpu_obstacle` says, if that is anything.
void require_usable(const Gpu& gpu);

}  // namespace maskwise::detail::gpu

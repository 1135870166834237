// QEMU 7.2 lets flush-to-zero reach F16C's conversions, which real processors don't.
#pragma once

#include <cstdlib>

namespace maskwise::test {

/// What each float16 number may be off by in a run under qemu-x86_64.
inline double flushed_float16() {
  return std::getenv("MASKWISE_TEST_QEMU_X86") != nullptr ? 0x1p-14 : 0;
}

}  // namespace maskwise::test

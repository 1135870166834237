// Compiled for each instruction set of which some CPUs multiply and sum bytes in one instruction.
#include "cpu/kernels/encoder/int8_linear.h"
#include "cpu/simd/byte_dots.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

constinit const Int8Unit kByteDots = int8_unit_on<ByteDots>();

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

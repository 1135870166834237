// Reads weights at any address. Those mapped from a safetensors file lie wherever its header ends.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

struct UnalignedFloat {
  std::byte bytes[sizeof(float)];

  MASKWISE_INLINE explicit operator float() const {
    float value = 0;
    std::memcpy(&value, bytes, sizeof(value));
    return value;
  }
};

/// As `load_row`.
inline void load_weights(const Row& row, float* to) {
  const Index size = row.dtype == DType::kFloat32 ? 4 : 2;
  if ((reinterpret_cast<std::uintptr_t>(row.data) & (size - 1)) == 0) {
    load_row(row, to);
    return;
  }
  constexpr Index kPiece = 256;
  alignas(float) std::byte aligned[kPiece * sizeof(float)];
  for (Index first = 0; first < row.size; first += kPiece) {
    const Row piece = row.part({first, first + kPiece < row.size ? first + kPiece : row.size});
    const Index run = row.stride == size ? piece.size : 1;
    for (Index index = 0; index < piece.size; index += run) {
      std::memcpy(aligned + (index * size), piece.data + (index * row.stride), run * size);
    }
    load_row({aligned, row.dtype, piece.size, size}, to + first);
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

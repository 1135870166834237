// A table for instruction sets that can't compress a vector.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace maskwise::detail::cpu {

/// For each byte, the numbers of its set bits.
inline constexpr auto kBitNumbers = [] {
  std::array<std::array<std::uint8_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < table.size(); ++byte) {
    for (unsigned rest = byte, count = 0; rest != 0; rest &= rest - 1) {
      table[byte][count++] = static_cast<std::uint8_t>(std::countr_zero(rest));
    }
  }
  return table;
}();

}  // namespace maskwise::detail::cpu

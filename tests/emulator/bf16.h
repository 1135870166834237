// Software models of the instructions in cpu/simd/bf16.h, after Intel's description of them.
#pragma once

#include <array>
#include <cmath>
#include <cstring>

#include "emulator/machine.h"

namespace maskwise::detail::cpu::scalar {

using Floats = Vec<float>;

inline float pair_of(float first, float second) {
  return std::bit_cast<float>(std::array{convert<BFloat16>(first), convert<BFloat16>(second)});
}

inline float add_pair_product(float a, float b, float sum) {
  const auto left = std::bit_cast<std::array<BFloat16, 2>>(a);
  const auto right = std::bit_cast<std::array<BFloat16, 2>>(b);
  // Each product is exact, so this rounds as the fused instruction does.
  for (const int half : {1, 0}) sum += convert<float>(left[half]) * convert<float>(right[half]);
  return sum;
}

inline Floats pair_neighbours(Floats first, Floats second) {
  return by_lane<Floats>([&](auto i) {
    const Floats& from = i < 2 ? first : second;
    return pair_of(from.raw[i % 2 * 2], from.raw[(i % 2 * 2) + 1]);
  });
}

inline Floats pair_lanes(Floats first, Floats second) {
  return by_lane<Floats>([&](auto i) { return pair_of(first.raw[i], second.raw[i]); });
}

inline Floats add_pair_products(Floats a, Floats b, Floats sums) {
  return by_lane<Floats>([&](auto i) { return add_pair_product(a.raw[i], b.raw[i], sums.raw[i]); });
}

/// Every instruction touches a whole tile, and crashes if no Tiles lives.
class Tiles {
 public:
  Tiles() { current = this; }
  ~Tiles() { current = nullptr; }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;

  template <int kTile>
  static void clear() {
    at(kTile) = {};
  }
  template <int kTile>
  static void load(const void* from, Index stride) {
    for (Index row = 0; row < 16; ++row)
      std::memcpy(&at(kTile)[row], static_cast<const char*>(from) + (4 * row * stride), 64);
  }
  template <int kTile>
  static void store(void* to, Index stride) {
    for (Index row = 0; row < 16; ++row)
      std::memcpy(static_cast<char*>(to) + (4 * row * stride), &at(kTile)[row], 64);
  }
  template <int kSums, int kA, int kB>
  static void add_pair_products() {
    multiply<float, kSums, kA, kB>(
        [](float sum, float a, float b) { return add_pair_product(a, b, sum); });
  }
  template <int kSums, int kA, int kB>
  static void add_byte_products() {
    multiply<std::uint32_t, kSums, kA, kB>(scalar::add_byte_products);
  }

 private:
  using Tile = std::array<std::array<std::uint32_t, 16>, 16>;

  static Tile& at(int tile) {
    if (current == nullptr) emulator::crash("AMX's tiles were used without being configured");
    return current->tiles_.at(tile);
  }

  template <class Word, int kSums, int kA, int kB, class Add>
  static void multiply(const Add& add) {
    static_assert(kSums != kA && kSums != kB && kA != kB, "The instruction would fault.");
    Tile& sums = at(kSums);
    const Tile& a = at(kA);
    const Tile& b = at(kB);
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        for (int lane = 0; lane < 16; ++lane) {
          sums[row][lane] = std::bit_cast<std::uint32_t>(add(std::bit_cast<Word>(sums[row][lane]),
                                                             std::bit_cast<Word>(a[row][k]),
                                                             std::bit_cast<Word>(b[k][lane])));
        }
      }
    }
  }

  static inline thread_local Tiles* current = nullptr;  // NOLINT(readability-identifier-naming)
  std::array<Tile, 8> tiles_{};
};

}  // namespace maskwise::detail::cpu::scalar

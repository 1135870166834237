// The instructions that multiply bfloat16 numbers: AVX-512's dot products and AMX's tiles. Both
// take them in pairs, and here a float holds a pair's bits. The tests' emulator has a twin of each.
#pragma once

#include "cpu/simd/simd.h"

#ifndef MASKWISE_FOR_AVX512
#include "emulator/bf16.h"
#else

#include <array>

namespace maskwise::detail::cpu::avx512 {

/// Rounds the 32 numbers, and pairs each with its neighbour.
inline Floats pair_neighbours(Floats first, Floats second) {
  return std::bit_cast<__m512>(_mm512_cvtne2ps_pbh(second.raw, first.raw));
}

/// Rounds the numbers, and pairs those that have the same lane.
inline Floats pair_lanes(Floats first, Floats second) {
  const __m512i order = _mm512_set_epi32(0x1f000f, 0x1e000e, 0x1d000d, 0x1c000c, 0x1b000b, 0x1a000a,
                                         0x190009, 0x180008, 0x170007, 0x160006, 0x150005, 0x140004,
                                         0x130003, 0x120002, 0x110001, 0x100000);
  const __m512i halves = _mm512_castps_si512(pair_neighbours(first, second).raw);
  return _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves));
}

inline Floats add_pair_products(Floats a, Floats b, Floats sums) {
  return _mm512_dpbf16_ps(sums.raw, std::bit_cast<__m512bh>(a.raw), std::bit_cast<__m512bh>(b.raw));
}

/// While one lives, this thread has eight tiles of 16 x 16 floats. Strides count floats.
class Tiles {
 public:
  Tiles() { configure(); }
  ~Tiles() { release(); }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;

#if defined(_MSC_VER) && !defined(__clang__)
  template <int kTile>
  static void clear() {
    _tile_zero(kTile);
  }
  template <int kTile>
  static void load(const void* from, Index stride) {
    _tile_loadd(kTile, from, static_cast<int>(4 * stride));
  }
  template <int kTile>
  static void store(void* to, Index stride) {
    _tile_stored(kTile, to, static_cast<int>(4 * stride));
  }
  template <int kSums, int kA, int kB>
  static void add_pair_products() {
    _tile_dpbf16ps(kSums, kA, kB);
  }
  template <int kSums, int kA, int kB>
  static void add_byte_products() {
    _tile_dpbssd(kSums, kA, kB);
  }

 private:
  static void configure() { _tile_loadconfig(&kShapes); }
  static void release() { _tile_release(); }
#else
  // GCC's intrinsics take no template argument, and hide from it which memory they touch.
  template <int kTile>
  static void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  static void load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  /// sums[row][lane] += a[row][k] . b[k][lane]
  template <int kSums, int kA, int kB>
  static void add_pair_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
  }
  /// The same, where a float holds four signed bytes or a 32-bit sum.
  template <int kSums, int kA, int kB>
  static void add_byte_products() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
  }

 private:
  static void configure() { asm volatile("ldtilecfg %0" ::"m"(kShapes)); }
  static void release() { asm volatile("tilerelease"); }
#endif

  struct alignas(64) Shapes {
    std::array<std::uint8_t, 16> palette;
    std::array<std::uint16_t, 16> row_bytes;
    std::array<std::uint8_t, 16> rows;
  };
  static constexpr Shapes kShapes{
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

}  // namespace maskwise::detail::cpu::avx512

#endif

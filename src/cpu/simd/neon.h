// Vectors for 64-bit Arm. simd.h lists what they offer.
#pragma once

#include <arm_neon.h>

#include <array>
#include <cstdint>

#include "base/dtype.h"
#include "base/range.h"
#include "cpu/simd/bit_lists.h"

namespace maskwise::detail::cpu::neon {

inline constexpr InstructionSet kSet = InstructionSet::kNeon;

// 6 x 4 accumulators, 4 operands and a factor use 29 of the 32 registers.
inline constexpr int kAccumulators = 24;
inline constexpr int kTileVectors = 4;
inline constexpr Index kPieceDepth = 128;

inline void prefetch(const void* address) {
#if defined(_MSC_VER) && !defined(__clang__)
  __prefetch(address);
#else
  __builtin_prefetch(address, 0, 2);
#endif
}

struct Words {
  uint32x4_t raw;

  Words() = default;
  Words(uint32x4_t value) : raw(value) {}
  explicit Words(std::uint32_t value) : raw(vdupq_n_u32(value)) {}
};

inline Words operator^(Words a, Words b) { return veorq_u32(a.raw, b.raw); }
inline Words operator*(Words a, Words b) { return vmulq_u32(a.raw, b.raw); }
inline Words operator<<(Words a, unsigned bits) {
  return vshlq_u32(a.raw, vdupq_n_s32(static_cast<int>(bits)));
}
inline Words operator>>(Words a, unsigned bits) {
  return vshlq_u32(a.raw, vdupq_n_s32(-static_cast<int>(bits)));
}

struct Bytes {
  static constexpr int kRows = 12;
  static constexpr bool kIsUnsigned = false;

  static MASKWISE_INLINE Words add_products(Words sums, Words a, Words b) {
    const int8x16_t x = vreinterpretq_s8_u32(a.raw);
    const int8x16_t y = vreinterpretq_s8_u32(b.raw);
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sums.raw), pairs));
  }
};

/// One bit for each of 32 bytes.
inline std::uint32_t nonzero_bytes(const void* bytes) {
  const uint8x16_t places = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  const auto bits_from = [&](int first) {
    const uint8x16_t values = vld1q_u8(static_cast<const std::uint8_t*>(bytes) + first);
    return vandq_u8(vtstq_u8(values, values), places);
  };
  uint8x16_t sums = vpaddq_u8(bits_from(0), bits_from(16));
  sums = vpaddq_u8(sums, sums);
  return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(sums, sums)), 0);
}

/// Writes `first + i` for each bit i that is set, and returns how many. It may write 32 entries.
inline Index list_bits(std::uint32_t word, std::int32_t first, std::int32_t* to) {
  Index count = 0;
  MASKWISE_UNROLL
  for (int turn = 0; turn < 4; ++turn, word >>= 8U) {
    const int32x4_t base = vdupq_n_s32(first + (8 * turn));
    const int16x8_t numbers =
        vreinterpretq_s16_u16(vmovl_u8(vld1_u8(kBitNumbers[word & 255U].data())));
    vst1q_s32(to + count, vaddw_s16(base, vget_low_s16(numbers)));
    vst1q_s32(to + count + 4, vaddw_high_s16(base, numbers));
    count += std::popcount(word & 255U);
  }
  return count;
}

inline uint32x4_t lanes_greater(Words a, Words b) {
  return vcgtq_s32(vreinterpretq_s32_u32(a.raw), vreinterpretq_s32_u32(b.raw));
}
inline uint32x4_t lanes_without_common_bits(Words a, Words b) {
  return vceqzq_u32(vandq_u32(a.raw, b.raw));
}

template <class T>
struct Vec;

template <>
struct Vec<float> {
  static constexpr Index kLanes = 4;
  struct Condition {
    uint32x4_t raw;
  };
  float32x4_t raw;

  Vec() = default;
  Vec(float32x4_t value) : raw(value) {}
  explicit Vec(float value) : raw(vdupq_n_f32(value)) {}

  static Vec load(const float* from) { return vld1q_f32(from); }
  static Vec load(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(halves(from))); }
  static Vec load(const BFloat16* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(halves(from), 16));
  }
  static Words load_words(const std::uint32_t* from) { return vld1q_u32(from); }
  static Condition greater(Words a, Words b) { return {lanes_greater(a, b)}; }
  static Condition disjoint(Words a, Words b) { return {lanes_without_common_bits(a, b)}; }

  void store(float* to) const { vst1q_f32(to, raw); }
  void store_where(Condition condition, float* to) const {
    vst1q_f32(to, vbslq_f32(condition.raw, raw, vld1q_f32(to)));
  }
  void store(Float16* to) const {
    vst1_u16(reinterpret_cast<std::uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(raw)));
  }
  void store(BFloat16* to) const {
    const uint32x4_t word = vreinterpretq_u32_f32(raw);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(word, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(word, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
    const uint32x4_t words = vbslq_u32(vceqq_f32(raw, raw), rounded, vdupq_n_u32(0x7fc00000));
    vst1_u16(reinterpret_cast<std::uint16_t*>(to), vshrn_n_u32(words, 16));
  }

 private:
  static uint16x4_t halves(const void* from) {
    return vld1_u16(static_cast<const std::uint16_t*>(from));
  }
};

using Floats = Vec<float>;

inline Floats to_floats(Words a) { return vcvtq_f32_s32(vreinterpretq_s32_u32(a.raw)); }
inline Floats operator+(Floats a, Floats b) { return vaddq_f32(a.raw, b.raw); }
inline Floats operator-(Floats a, Floats b) { return vsubq_f32(a.raw, b.raw); }
inline Floats operator*(Floats a, Floats b) { return vmulq_f32(a.raw, b.raw); }
inline Floats operator/(Floats a, Floats b) { return vdivq_f32(a.raw, b.raw); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c.raw, a.raw, b.raw); }
// Arm's own maximum and minimum treat both arguments' NaN alike.
inline Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a.raw, b.raw), a.raw, b.raw); }
inline Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a.raw, b.raw), a.raw, b.raw); }
inline Floats::Condition at_least(Floats a, Floats b) { return {vcgeq_f32(a.raw, b.raw)}; }
inline Floats::Condition differs(Floats a, Floats b) {
  return {vmvnq_u32(vceqq_f32(a.raw, b.raw))};
}
inline Floats select(Floats::Condition condition, Floats a, Floats b) {
  return vbslq_f32(condition.raw, a.raw, b.raw);
}
inline std::uint32_t bits_of(Floats::Condition condition) {
  static constexpr std::array<std::uint32_t, 4> kPlaces = {1, 2, 4, 8};
  return vaddvq_u32(vandq_u32(condition.raw, vld1q_u32(kPlaces.data())));
}
inline Floats exponent_from_low_bits(Floats a) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.raw), 23));
}

template <class Join>
float reduce(Floats a, Join join) {
  a = join(a, Floats(vextq_f32(a.raw, a.raw, 2)));
  return vgetq_lane_f32(join(a, Floats(vrev64q_f32(a.raw))).raw, 0);
}

/// Writes the sum of each vector's lanes.
inline void store_sums(Floats a, Floats b, Floats c, Floats d, float* to) {
  vst1q_f32(to, vpaddq_f32(vpaddq_f32(a.raw, b.raw), vpaddq_f32(c.raw, d.raw)));
}

/// Transposes a square as wide as a vector.
inline void transpose(const float* from, Index from_stride, float* to, Index to_stride) {
  const auto row = [&](Index index) { return vld1q_f32(from + (index * from_stride)); };
  const float32x4_t a = row(0), b = row(1), c = row(2), d = row(3);
  const float32x4_t ac_low = vzip1q_f32(a, c), ac_high = vzip2q_f32(a, c);
  const float32x4_t bd_low = vzip1q_f32(b, d), bd_high = vzip2q_f32(b, d);
  vst1q_f32(to, vzip1q_f32(ac_low, bd_low));
  vst1q_f32(to + to_stride, vzip2q_f32(ac_low, bd_low));
  vst1q_f32(to + (2 * to_stride), vzip1q_f32(ac_high, bd_high));
  vst1q_f32(to + (3 * to_stride), vzip2q_f32(ac_high, bd_high));
}

template <>
struct Vec<double> {
  static constexpr Index kLanes = 2;
  struct Condition {
    uint64x2_t raw;
  };
  float64x2_t raw;

  Vec() = default;
  Vec(float64x2_t value) : raw(value) {}
  explicit Vec(double value) : raw(vdupq_n_f64(value)) {}

  static Vec load(const double* from) { return vld1q_f64(from); }
  /// Each word fills both halves of its lane, so 32-bit operations keep the halves equal.
  static Words load_words(const std::uint32_t* from) {
    const uint32x4_t twice = vcombine_u32(vld1_u32(from), vld1_u32(from));
    return vzip1q_u32(twice, twice);
  }
  static Condition greater(Words a, Words b) {
    return {vreinterpretq_u64_u32(lanes_greater(a, b))};
  }
  static Condition disjoint(Words a, Words b) {
    return {vreinterpretq_u64_u32(lanes_without_common_bits(a, b))};
  }

  void store(double* to) const { vst1q_f64(to, raw); }
  void store_where(Condition condition, double* to) const {
    vst1q_f64(to, vbslq_f64(condition.raw, raw, vld1q_f64(to)));
  }
};

using Doubles = Vec<double>;

inline Doubles operator+(Doubles a, Doubles b) { return vaddq_f64(a.raw, b.raw); }
inline Doubles operator-(Doubles a, Doubles b) { return vsubq_f64(a.raw, b.raw); }
inline Doubles operator*(Doubles a, Doubles b) { return vmulq_f64(a.raw, b.raw); }
inline Doubles operator/(Doubles a, Doubles b) { return vdivq_f64(a.raw, b.raw); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c.raw, a.raw, b.raw); }
inline Doubles max(Doubles a, Doubles b) {
  return vbslq_f64(vcgtq_f64(a.raw, b.raw), a.raw, b.raw);
}
inline Doubles min(Doubles a, Doubles b) {
  return vbslq_f64(vcltq_f64(a.raw, b.raw), a.raw, b.raw);
}
inline Doubles::Condition at_least(Doubles a, Doubles b) { return {vcgeq_f64(a.raw, b.raw)}; }
inline Doubles::Condition differs(Doubles a, Doubles b) {
  return {vceqzq_u64(vceqq_f64(a.raw, b.raw))};
}
inline Doubles select(Doubles::Condition condition, Doubles a, Doubles b) {
  return vbslq_f64(condition.raw, a.raw, b.raw);
}
inline std::uint32_t bits_of(Doubles::Condition condition) {
  return static_cast<std::uint32_t>((vgetq_lane_u64(condition.raw, 0) & 1U) |
                                    (vgetq_lane_u64(condition.raw, 1) & 2U));
}
inline Doubles exponent_from_low_bits(Doubles a) {
  return vreinterpretq_f64_u64(vshlq_n_u64(vreinterpretq_u64_f64(a.raw), 52));
}

template <class Join>
double reduce(Doubles a, Join join) {
  return vgetq_lane_f64(join(a, Doubles(vextq_f64(a.raw, a.raw, 1))).raw, 0);
}

inline void store_sums(Doubles a, Doubles b, Doubles c, Doubles d, double* to) {
  vst1q_f64(to, vpaddq_f64(a.raw, b.raw));
  vst1q_f64(to + 2, vpaddq_f64(c.raw, d.raw));
}

inline void transpose(const double* from, Index from_stride, double* to, Index to_stride) {
  const float64x2_t a = vld1q_f64(from), b = vld1q_f64(from + from_stride);
  vst1q_f64(to, vzip1q_f64(a, b));
  vst1q_f64(to + to_stride, vzip2q_f64(a, b));
}

}  // namespace maskwise::detail::cpu::neon

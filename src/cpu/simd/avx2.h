// Vectors for AVX2 with FMA and F16C. simd.h lists what they offer.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>

#include "base/dtype.h"
#include "base/range.h"
#include "cpu/simd/bit_lists.h"

namespace maskwise::detail::cpu::avx2 {

inline constexpr InstructionSet kSet = InstructionSet::kAvx2;

// 6 x 2 accumulators, 2 operands and a broadcast use 15 of the 16 registers.
inline constexpr int kAccumulators = 12;
inline constexpr int kTileVectors = 2;
inline constexpr Index kPieceDepth = 128;

inline void prefetch(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
}

struct Words {
  __m256i raw;

  Words() = default;
  Words(__m256i value) : raw(value) {}
  explicit Words(std::uint32_t value) : raw(_mm256_set1_epi32(static_cast<int>(value))) {}
};

inline Words operator^(Words a, Words b) { return _mm256_xor_si256(a.raw, b.raw); }
inline Words operator*(Words a, Words b) { return _mm256_mullo_epi32(a.raw, b.raw); }
inline Words operator<<(Words a, unsigned bits) {
  return _mm256_slli_epi32(a.raw, static_cast<int>(bits));
}
inline Words operator>>(Words a, unsigned bits) {
  return _mm256_srli_epi32(a.raw, static_cast<int>(bits));
}

struct Bytes {
  static constexpr int kRows = 4;
  static constexpr bool kIsUnsigned = false;

  /// The instruction takes one unsigned operand. With the signs moved to the other, no pair of
  /// products reaches the 16 bits at which it saturates.
  static MASKWISE_INLINE Words add_products(Words sums, Words a, Words b) {
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(a.raw), _mm256_sign_epi8(b.raw, a.raw));
    return _mm256_add_epi32(sums.raw, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

inline __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

/// One bit for each of 32 bytes.
inline std::uint32_t nonzero_bytes(const void* bytes) {
  return ~static_cast<std::uint32_t>(
      _mm256_movemask_epi8(_mm256_cmpeq_epi8(load_256(bytes), _mm256_setzero_si256())));
}

/// Writes `first + i` for each bit i that is set, and returns how many. It may write 32 entries.
inline Index list_bits(std::uint32_t word, std::int32_t first, std::int32_t* to) {
  Index count = 0;
  __m256i base = _mm256_set1_epi32(first);
  MASKWISE_UNROLL
  for (int turn = 0; turn < 4; ++turn, word >>= 8U) {
    const __m256i numbers = _mm256_cvtepu8_epi32(_mm_loadu_si64(kBitNumbers[word & 255U].data()));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + count), _mm256_add_epi32(base, numbers));
    count += std::popcount(word & 255U);
    base = _mm256_add_epi32(base, _mm256_set1_epi32(8));
  }
  return count;
}

inline Words lanes_without_common_bits(Words a, Words b) {
  return _mm256_cmpeq_epi32(_mm256_and_si256(a.raw, b.raw), _mm256_setzero_si256());
}

template <class T>
struct Vec;

template <>
struct Vec<float> {
  static constexpr Index kLanes = 8;
  struct Condition {
    __m256 raw;
  };
  __m256 raw;

  Vec() = default;
  Vec(__m256 value) : raw(value) {}
  explicit Vec(float value) : raw(_mm256_set1_ps(value)) {}

  static Vec load(const float* from) { return _mm256_loadu_ps(from); }
  static Vec load(const Float16* from) { return _mm256_cvtph_ps(load_128(from)); }
  static Vec load(const BFloat16* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
  }
  static Words load_words(const std::uint32_t* from) { return load_256(from); }
  static Condition greater(Words a, Words b) {
    return {_mm256_castsi256_ps(_mm256_cmpgt_epi32(a.raw, b.raw))};
  }
  static Condition disjoint(Words a, Words b) {
    return {_mm256_castsi256_ps(lanes_without_common_bits(a, b).raw)};
  }

  void store(float* to) const { _mm256_storeu_ps(to, raw); }
  void store_where(Condition condition, float* to) const {
    _mm256_storeu_ps(to, _mm256_blendv_ps(_mm256_loadu_ps(to), raw, condition.raw));
  }
  void store(Float16* to) const {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  void store(BFloat16* to) const {
    const __m256i word = _mm256_castps_si256(raw);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(word, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(word, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(raw, raw, _CMP_UNORD_Q));
    const __m256i halves = _mm256_srli_epi32(_mm256_or_si256(rounded, is_nan), 16);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
};

using Floats = Vec<float>;

inline Floats to_floats(Words a) { return _mm256_cvtepi32_ps(a.raw); }
inline Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.raw, b.raw); }
inline Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.raw, b.raw); }
inline Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.raw, b.raw); }
inline Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.raw, b.raw); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a.raw, b.raw, c.raw); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a.raw, b.raw); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a.raw, b.raw); }
inline Floats::Condition at_least(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.raw, b.raw, _CMP_GE_OQ)};
}
inline Floats::Condition differs(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.raw, b.raw, _CMP_NEQ_UQ)};
}
inline Floats select(Floats::Condition condition, Floats a, Floats b) {
  return _mm256_blendv_ps(b.raw, a.raw, condition.raw);
}
inline std::uint32_t bits_of(Floats::Condition condition) {
  return _mm256_movemask_ps(condition.raw);
}
inline Floats exponent_from_low_bits(Floats a) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.raw), 23));
}

template <class Join>
float reduce(Floats a, Join join) {
  a = join(a, Floats(_mm256_permute2f128_ps(a.raw, a.raw, 1)));
  a = join(a, Floats(_mm256_permute_ps(a.raw, 0x4e)));
  return _mm256_cvtss_f32(join(a, Floats(_mm256_permute_ps(a.raw, 0xb1))).raw);
}

/// Writes the sum of each vector's lanes.
inline void store_sums(Floats a, Floats b, Floats c, Floats d, float* to) {
  const __m256 ab =
      _mm256_add_ps(_mm256_unpacklo_ps(a.raw, b.raw), _mm256_unpackhi_ps(a.raw, b.raw));
  const __m256 cd =
      _mm256_add_ps(_mm256_unpacklo_ps(c.raw, d.raw), _mm256_unpackhi_ps(c.raw, d.raw));
  const __m256 all =
      _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
  _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1)));
}

/// Transposes a square as wide as a vector, four columns at a time.
inline void transpose(const float* from, Index from_stride, float* to, Index to_stride) {
  for (Index column = 0; column < 8; column += 4) {
    const auto rows = [&](Index row) {
      const float* low = from + (row * from_stride) + column;
      return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)),
                                  _mm_loadu_ps(low + (4 * from_stride)), 1);
    };
    const __m256 a = rows(0), b = rows(1), c = rows(2), d = rows(3);
    const __m256 ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
    const __m256 cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
    _mm256_storeu_ps(to + (column * to_stride), _mm256_shuffle_ps(ab_low, cd_low, 0x44));
    _mm256_storeu_ps(to + ((column + 1) * to_stride), _mm256_shuffle_ps(ab_low, cd_low, 0xee));
    _mm256_storeu_ps(to + ((column + 2) * to_stride), _mm256_shuffle_ps(ab_high, cd_high, 0x44));
    _mm256_storeu_ps(to + ((column + 3) * to_stride), _mm256_shuffle_ps(ab_high, cd_high, 0xee));
  }
}

template <>
struct Vec<double> {
  static constexpr Index kLanes = 4;
  struct Condition {
    __m256d raw;
  };
  __m256d raw;

  Vec() = default;
  Vec(__m256d value) : raw(value) {}
  explicit Vec(double value) : raw(_mm256_set1_pd(value)) {}

  static Vec load(const double* from) { return _mm256_loadu_pd(from); }
  /// Each word fills both halves of its lane, so 32-bit operations keep the halves equal.
  static Words load_words(const std::uint32_t* from) {
    return _mm256_shuffle_epi32(_mm256_cvtepu32_epi64(load_128(from)), 0xa0);
  }
  static Condition greater(Words a, Words b) {
    return {_mm256_castsi256_pd(_mm256_cmpgt_epi32(a.raw, b.raw))};
  }
  static Condition disjoint(Words a, Words b) {
    return {_mm256_castsi256_pd(lanes_without_common_bits(a, b).raw)};
  }

  void store(double* to) const { _mm256_storeu_pd(to, raw); }
  void store_where(Condition condition, double* to) const {
    _mm256_storeu_pd(to, _mm256_blendv_pd(_mm256_loadu_pd(to), raw, condition.raw));
  }
};

using Doubles = Vec<double>;

inline Doubles operator+(Doubles a, Doubles b) { return _mm256_add_pd(a.raw, b.raw); }
inline Doubles operator-(Doubles a, Doubles b) { return _mm256_sub_pd(a.raw, b.raw); }
inline Doubles operator*(Doubles a, Doubles b) { return _mm256_mul_pd(a.raw, b.raw); }
inline Doubles operator/(Doubles a, Doubles b) { return _mm256_div_pd(a.raw, b.raw); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a.raw, b.raw, c.raw); }
inline Doubles max(Doubles a, Doubles b) { return _mm256_max_pd(a.raw, b.raw); }
inline Doubles min(Doubles a, Doubles b) { return _mm256_min_pd(a.raw, b.raw); }
inline Doubles::Condition at_least(Doubles a, Doubles b) {
  return {_mm256_cmp_pd(a.raw, b.raw, _CMP_GE_OQ)};
}
inline Doubles::Condition differs(Doubles a, Doubles b) {
  return {_mm256_cmp_pd(a.raw, b.raw, _CMP_NEQ_UQ)};
}
inline Doubles select(Doubles::Condition condition, Doubles a, Doubles b) {
  return _mm256_blendv_pd(b.raw, a.raw, condition.raw);
}
inline std::uint32_t bits_of(Doubles::Condition condition) {
  return _mm256_movemask_pd(condition.raw);
}
inline Doubles exponent_from_low_bits(Doubles a) {
  return _mm256_castsi256_pd(_mm256_slli_epi64(_mm256_castpd_si256(a.raw), 52));
}

template <class Join>
double reduce(Doubles a, Join join) {
  a = join(a, Doubles(_mm256_permute2f128_pd(a.raw, a.raw, 1)));
  return _mm256_cvtsd_f64(join(a, Doubles(_mm256_permute_pd(a.raw, 5))).raw);
}

inline void store_sums(Doubles a, Doubles b, Doubles c, Doubles d, double* to) {
  const __m256d ab = _mm256_hadd_pd(a.raw, b.raw);
  const __m256d cd = _mm256_hadd_pd(c.raw, d.raw);
  _mm256_storeu_pd(to, _mm256_add_pd(_mm256_permute2f128_pd(ab, cd, 0x20),
                                     _mm256_permute2f128_pd(ab, cd, 0x31)));
}

inline void transpose(const double* from, Index from_stride, double* to, Index to_stride) {
  for (Index column = 0; column < 4; column += 2) {
    const auto rows = [&](Index row) {
      const double* low = from + (row * from_stride) + column;
      return _mm256_insertf128_pd(_mm256_castpd128_pd256(_mm_loadu_pd(low)),
                                  _mm_loadu_pd(low + (2 * from_stride)), 1);
    };
    const __m256d a = rows(0), b = rows(1);
    _mm256_storeu_pd(to + (column * to_stride), _mm256_unpacklo_pd(a, b));
    _mm256_storeu_pd(to + ((column + 1) * to_stride), _mm256_unpackhi_pd(a, b));
  }
}

}  // namespace maskwise::detail::cpu::avx2

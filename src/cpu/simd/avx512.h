// Vectors for AVX-512 (F, DQ, BW and VL). simd.h lists what they offer.
#pragma once

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
// Its own header draws these wherever an intrinsic leaves lanes undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <bit>
#include <cstdint>

#include "base/dtype.h"
#include "base/range.h"

namespace maskwise::detail::cpu::avx512 {

inline constexpr InstructionSet kSet = InstructionSet::kAvx512;

// 6 x 4 accumulators, 4 operands and a broadcast use 29 of the 32 registers.
inline constexpr int kAccumulators = 24;
inline constexpr int kTileVectors = 4;
inline constexpr Index kPieceDepth = 128;

inline void prefetch(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
}

struct Words {
  __m512i raw;

  Words() = default;
  Words(__m512i value) : raw(value) {}
  explicit Words(std::uint32_t value) : raw(_mm512_set1_epi32(static_cast<int>(value))) {}
};

inline Words operator^(Words a, Words b) { return _mm512_xor_si512(a.raw, b.raw); }
inline Words operator*(Words a, Words b) { return _mm512_mullo_epi32(a.raw, b.raw); }
inline Words operator<<(Words a, unsigned bits) { return _mm512_slli_epi32(a.raw, bits); }
inline Words operator>>(Words a, unsigned bits) { return _mm512_srli_epi32(a.raw, bits); }

struct Bytes {
  static constexpr int kRows = 12;
  static constexpr bool kIsUnsigned = false;

  /// The instruction takes one unsigned operand. With the signs moved to the other, no pair of
  /// products reaches the 16 bits at which it saturates.
  static MASKWISE_INLINE Words add_products(Words sums, Words a, Words b) {
    const __m512i signed_b =
        _mm512_mask_sub_epi8(b.raw, _mm512_movepi8_mask(a.raw), _mm512_setzero_si512(), b.raw);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(a.raw), signed_b);
    return _mm512_add_epi32(sums.raw, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  }
};

inline __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
inline void store_256(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

/// One bit for each of 32 bytes.
inline std::uint32_t nonzero_bytes(const void* bytes) {
  return _mm256_test_epi8_mask(load_256(bytes), load_256(bytes));
}

/// Writes `first + i` for each bit i that is set, and returns how many. It may write 32 entries.
inline Index list_bits(std::uint32_t word, std::int32_t first, std::int32_t* to) {
  const __m512i low =
      _mm512_add_epi32(_mm512_set1_epi32(first),
                       _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(16));
  // Merging, since the form that zeroes waits for its old result on some processors.
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32(low, static_cast<__mmask16>(word), low));
  _mm512_storeu_si512(to + std::popcount(word & 0xffffU),
                      _mm512_mask_compress_epi32(high, static_cast<__mmask16>(word >> 16U), high));
  return std::popcount(word);
}

template <class T>
struct Vec;

template <>
struct Vec<float> {
  static constexpr Index kLanes = 16;
  struct Condition {
    __mmask16 raw;
  };
  __m512 raw;

  Vec() = default;
  Vec(__m512 value) : raw(value) {}
  explicit Vec(float value) : raw(_mm512_set1_ps(value)) {}

  static Vec load(const float* from) { return _mm512_loadu_ps(from); }
  static Vec load(const Float16* from) { return _mm512_cvtph_ps(load_256(from)); }
  static Vec load(const BFloat16* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16));
  }
  static Words load_words(const std::uint32_t* from) { return _mm512_loadu_si512(from); }
  static Condition greater(Words a, Words b) { return {_mm512_cmpgt_epi32_mask(a.raw, b.raw)}; }
  static Condition disjoint(Words a, Words b) { return {_mm512_testn_epi32_mask(a.raw, b.raw)}; }

  void store(float* to) const { _mm512_storeu_ps(to, raw); }
  void store_where(Condition condition, float* to) const {
    _mm512_mask_storeu_ps(to, condition.raw, raw);
  }
  void store(Float16* to) const { store_256(to, _mm512_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT)); }
  void store(BFloat16* to) const {
    const __m512i word = _mm512_castps_si512(raw);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(word, 16), _mm512_set1_epi32(1));
    const __m512i rounded =
        _mm512_add_epi32(word, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    const __mmask16 is_nan = _mm512_cmp_ps_mask(raw, raw, _CMP_UNORD_Q);
    const __m512i words = _mm512_mask_blend_epi32(is_nan, rounded, _mm512_set1_epi32(0x7fc00000));
    store_256(to, _mm512_cvtepi32_epi16(_mm512_srli_epi32(words, 16)));
  }
};

using Floats = Vec<float>;

inline Floats to_floats(Words a) { return _mm512_cvtepi32_ps(a.raw); }
inline Floats operator+(Floats a, Floats b) { return _mm512_add_ps(a.raw, b.raw); }
inline Floats operator-(Floats a, Floats b) { return _mm512_sub_ps(a.raw, b.raw); }
inline Floats operator*(Floats a, Floats b) { return _mm512_mul_ps(a.raw, b.raw); }
inline Floats operator/(Floats a, Floats b) { return _mm512_div_ps(a.raw, b.raw); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a.raw, b.raw, c.raw); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a.raw, b.raw); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a.raw, b.raw); }
inline Floats::Condition at_least(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GE_OQ)};
}
inline Floats::Condition differs(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_NEQ_UQ)};
}
inline Floats select(Floats::Condition condition, Floats a, Floats b) {
  return _mm512_mask_blend_ps(condition.raw, b.raw, a.raw);
}
inline std::uint32_t bits_of(Floats::Condition condition) { return condition.raw; }
inline Floats exponent_from_low_bits(Floats a) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.raw), 23));
}

/// x - floor(x), and 0 for an infinity.
inline Floats fraction(Floats x) {
  return _mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
/// a * 2^floor(x).
inline Floats scale_by_power(Floats a, Floats x) { return _mm512_scalef_ps(a.raw, x.raw); }

/// Leaves, in every 128-bit quarter, the join of all four.
template <class Join>
Floats join_quarters(Floats a, Join join) {
  a = join(a, Floats(_mm512_shuffle_f32x4(a.raw, a.raw, 0x4e)));
  return join(a, Floats(_mm512_shuffle_f32x4(a.raw, a.raw, 0xb1)));
}

template <class Join>
float reduce(Floats a, Join join) {
  a = join_quarters(a, join);
  a = join(a, Floats(_mm512_shuffle_ps(a.raw, a.raw, 0x4e)));
  return _mm_cvtss_f32(
      _mm512_castps512_ps128(join(a, Floats(_mm512_shuffle_ps(a.raw, a.raw, 0xb1))).raw));
}

/// Writes the sum of each vector's lanes.
inline void store_sums(Floats a, Floats b, Floats c, Floats d, float* to) {
  const __m512 ab =
      _mm512_add_ps(_mm512_unpacklo_ps(a.raw, b.raw), _mm512_unpackhi_ps(a.raw, b.raw));
  const __m512 cd =
      _mm512_add_ps(_mm512_unpacklo_ps(c.raw, d.raw), _mm512_unpackhi_ps(c.raw, d.raw));
  const Floats all =
      _mm512_add_ps(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
  _mm_storeu_ps(
      to, _mm512_castps512_ps128(join_quarters(all, [](Floats x, Floats y) { return x + y; }).raw));
}

/// Four 16-byte pieces that lie `stride` floats apart.
inline __m512 load_quarters(const float* from, Index stride) {
  __m512 all = _mm512_castps128_ps512(_mm_loadu_ps(from));
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + stride), 1);
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + (2 * stride)), 2);
  return _mm512_insertf32x4(all, _mm_loadu_ps(from + (3 * stride)), 3);
}

/// Transposes a square as wide as a vector, four columns at a time.
inline void transpose(const float* from, Index from_stride, float* to, Index to_stride) {
  for (Index column = 0; column < 16; column += 4) {
    const auto rows = [&](Index row) {
      return load_quarters(from + (row * from_stride) + column, 4 * from_stride);
    };
    const __m512 a = rows(0), b = rows(1), c = rows(2), d = rows(3);
    const __m512 ab_low = _mm512_unpacklo_ps(a, b), ab_high = _mm512_unpackhi_ps(a, b);
    const __m512 cd_low = _mm512_unpacklo_ps(c, d), cd_high = _mm512_unpackhi_ps(c, d);
    _mm512_storeu_ps(to + (column * to_stride), _mm512_shuffle_ps(ab_low, cd_low, 0x44));
    _mm512_storeu_ps(to + ((column + 1) * to_stride), _mm512_shuffle_ps(ab_low, cd_low, 0xee));
    _mm512_storeu_ps(to + ((column + 2) * to_stride), _mm512_shuffle_ps(ab_high, cd_high, 0x44));
    _mm512_storeu_ps(to + ((column + 3) * to_stride), _mm512_shuffle_ps(ab_high, cd_high, 0xee));
  }
}

template <>
struct Vec<double> {
  static constexpr Index kLanes = 8;
  struct Condition {
    __mmask8 raw;
  };
  __m512d raw;

  Vec() = default;
  Vec(__m512d value) : raw(value) {}
  explicit Vec(double value) : raw(_mm512_set1_pd(value)) {}

  static Vec load(const double* from) { return _mm512_loadu_pd(from); }
  /// Each word fills both halves of its lane, so 32-bit operations keep the halves equal, and
  /// lanes compare as their words do.
  static Words load_words(const std::uint32_t* from) {
    const __m512i low = _mm512_cvtepu32_epi64(load_256(from));
    return _mm512_xor_si512(low, _mm512_slli_epi64(low, 32));
  }
  static Condition greater(Words a, Words b) { return {_mm512_cmpgt_epi64_mask(a.raw, b.raw)}; }
  static Condition disjoint(Words a, Words b) { return {_mm512_testn_epi64_mask(a.raw, b.raw)}; }

  void store(double* to) const { _mm512_storeu_pd(to, raw); }
  void store_where(Condition condition, double* to) const {
    _mm512_mask_storeu_pd(to, condition.raw, raw);
  }
};

using Doubles = Vec<double>;

inline Doubles operator+(Doubles a, Doubles b) { return _mm512_add_pd(a.raw, b.raw); }
inline Doubles operator-(Doubles a, Doubles b) { return _mm512_sub_pd(a.raw, b.raw); }
inline Doubles operator*(Doubles a, Doubles b) { return _mm512_mul_pd(a.raw, b.raw); }
inline Doubles operator/(Doubles a, Doubles b) { return _mm512_div_pd(a.raw, b.raw); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a.raw, b.raw, c.raw); }
inline Doubles max(Doubles a, Doubles b) { return _mm512_max_pd(a.raw, b.raw); }
inline Doubles min(Doubles a, Doubles b) { return _mm512_min_pd(a.raw, b.raw); }
inline Doubles::Condition at_least(Doubles a, Doubles b) {
  return {_mm512_cmp_pd_mask(a.raw, b.raw, _CMP_GE_OQ)};
}
inline Doubles::Condition differs(Doubles a, Doubles b) {
  return {_mm512_cmp_pd_mask(a.raw, b.raw, _CMP_NEQ_UQ)};
}
inline Doubles select(Doubles::Condition condition, Doubles a, Doubles b) {
  return _mm512_mask_blend_pd(condition.raw, b.raw, a.raw);
}
inline std::uint32_t bits_of(Doubles::Condition condition) { return condition.raw; }
inline Doubles exponent_from_low_bits(Doubles a) {
  return _mm512_castsi512_pd(_mm512_slli_epi64(_mm512_castpd_si512(a.raw), 52));
}

template <class Join>
Doubles join_quarters(Doubles a, Join join) {
  a = join(a, Doubles(_mm512_shuffle_f64x2(a.raw, a.raw, 0x4e)));
  return join(a, Doubles(_mm512_shuffle_f64x2(a.raw, a.raw, 0xb1)));
}

template <class Join>
double reduce(Doubles a, Join join) {
  a = join_quarters(a, join);
  return _mm_cvtsd_f64(
      _mm512_castpd512_pd128(join(a, Doubles(_mm512_unpackhi_pd(a.raw, a.raw))).raw));
}

inline void store_sums(Doubles a, Doubles b, Doubles c, Doubles d, double* to) {
  const auto store_two = [](Doubles x, Doubles y, double* pair) {
    const Doubles both =
        _mm512_add_pd(_mm512_unpacklo_pd(x.raw, y.raw), _mm512_unpackhi_pd(x.raw, y.raw));
    _mm_storeu_pd(pair, _mm512_castpd512_pd128(
                            join_quarters(both, [](Doubles p, Doubles q) { return p + q; }).raw));
  };
  store_two(a, b, to);
  store_two(c, d, to + 2);
}

inline void transpose(const double* from, Index from_stride, double* to, Index to_stride) {
  for (Index column = 0; column < 8; column += 2) {
    const auto rows = [&](Index row) {
      const double* first = from + (row * from_stride) + column;
      return _mm512_castps_pd(
          load_quarters(reinterpret_cast<const float*>(first), 4 * from_stride));
    };
    const __m512d a = rows(0), b = rows(1);
    _mm512_storeu_pd(to + (column * to_stride), _mm512_unpacklo_pd(a, b));
    _mm512_storeu_pd(to + ((column + 1) * to_stride), _mm512_unpackhi_pd(a, b));
  }
}

}  // namespace maskwise::detail::cpu::avx512

// Vectors in plain C++, four lanes wide so that compilers can map them to any 128-bit unit.
// simd.h lists what they offer.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "base/range.h"

namespace maskwise::detail::cpu::scalar {

inline constexpr InstructionSet kSet = InstructionSet::kScalar;

// Without a fused multiply-add, products need registers of their own: 4 x 2 sums leave enough.
inline constexpr int kAccumulators = 8;
inline constexpr int kTileVectors = 2;
// And each term is rounded twice, so sums are kept shorter.
inline constexpr Index kPieceDepth = 32;

inline void prefetch(const void* /*address*/) {}

/// A Result whose lane i is `value(i)`.
template <class Result, class Value>
MASKWISE_INLINE Result by_lane(const Value& value) {
  Result result;
  MASKWISE_UNROLL
  for (std::size_t i = 0; i < result.raw.size(); ++i) result.raw[i] = value(i);
  return result;
}

struct Words {
  std::array<std::uint32_t, 4> raw;

  Words() = default;
  explicit Words(std::uint32_t value) : raw{value, value, value, value} {}
};

MASKWISE_INLINE Words operator^(Words a, Words b) {
  return by_lane<Words>([&](auto i) { return a.raw[i] ^ b.raw[i]; });
}
MASKWISE_INLINE Words operator*(Words a, Words b) {
  return by_lane<Words>([&](auto i) { return a.raw[i] * b.raw[i]; });
}
MASKWISE_INLINE Words operator<<(Words a, unsigned bits) {
  return by_lane<Words>([&](auto i) { return a.raw[i] << bits; });
}
MASKWISE_INLINE Words operator>>(Words a, unsigned bits) {
  return by_lane<Words>([&](auto i) { return a.raw[i] >> bits; });
}

constexpr std::uint32_t add_byte_products(std::uint32_t sum, std::uint32_t a, std::uint32_t b) {
  MASKWISE_UNROLL
  for (unsigned shift = 0; shift < 32; shift += 8)
    sum += static_cast<std::int8_t>(a >> shift) * static_cast<std::int8_t>(b >> shift);
  return sum;
}

struct Bytes {
  static constexpr int kRows = 2;
  static constexpr bool kIsUnsigned = false;

  static MASKWISE_INLINE Words add_products(Words sums, Words a, Words b) {
    return by_lane<Words>(
        [&](auto i) { return add_byte_products(sums.raw[i], a.raw[i], b.raw[i]); });
  }
};

constexpr std::uint32_t lane_of(bool condition) { return condition ? ~0U : 0; }

/// One bit for each of 32 bytes.
inline std::uint32_t nonzero_bytes(const void* bytes) {
  std::uint32_t bits = 0;
  for (unsigned i = 0; i < 32; ++i)
    bits |= (static_cast<const std::uint8_t*>(bytes)[i] != 0 ? 1U : 0U) << i;
  return bits;
}

/// Writes `first + i` for each bit i that is set, and returns how many.
inline Index list_bits(std::uint32_t word, std::int32_t first, std::int32_t* to) {
  Index count = 0;
  for (; word != 0; word &= word - 1) to[count++] = first + std::countr_zero(word);
  return count;
}

template <class T>
struct Vec {
  static constexpr Index kLanes = 4;
  using Condition = Words;  // All ones or all zeros.
  std::array<T, kLanes> raw;

  Vec() = default;
  explicit Vec(T value) : raw{value, value, value, value} {}

  template <class Stored>
  static MASKWISE_INLINE Vec load(const Stored* from) {
    return by_lane<Vec>([&](auto i) { return convert<T>(from[i]); });
  }
  static MASKWISE_INLINE Words load_words(const std::uint32_t* from) {
    return by_lane<Words>([&](auto i) { return from[i]; });
  }
  static MASKWISE_INLINE Condition greater(Words a, Words b) {
    return by_lane<Condition>([&](auto i) {
      return lane_of(std::bit_cast<std::int32_t>(a.raw[i]) > std::bit_cast<std::int32_t>(b.raw[i]));
    });
  }
  static MASKWISE_INLINE Condition disjoint(Words a, Words b) {
    return by_lane<Condition>([&](auto i) { return lane_of((a.raw[i] & b.raw[i]) == 0); });
  }

  MASKWISE_INLINE void store_where(Condition condition, T* to) const {
    select(condition, *this, load(to)).store(to);
  }
  template <class Stored>
  MASKWISE_INLINE void store(Stored* to) const {
    MASKWISE_UNROLL
    for (Index i = 0; i < kLanes; ++i) to[i] = convert<Stored>(raw[i]);
  }
};

MASKWISE_INLINE Vec<float> to_floats(Words a) {
  return by_lane<Vec<float>>(
      [&](auto i) { return static_cast<float>(std::bit_cast<std::int32_t>(a.raw[i])); });
}

template <class T>
MASKWISE_INLINE Vec<T> operator+(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] + b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Vec<T> operator-(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] - b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Vec<T> operator*(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] * b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Vec<T> operator/(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] / b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Vec<T> fma(Vec<T> a, Vec<T> b, Vec<T> c) {
  return (a * b) + c;
}
template <class T>
MASKWISE_INLINE Vec<T> max(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] > b.raw[i] ? a.raw[i] : b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Vec<T> min(Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) { return a.raw[i] < b.raw[i] ? a.raw[i] : b.raw[i]; });
}
template <class T>
MASKWISE_INLINE Words at_least(Vec<T> a, Vec<T> b) {
  return by_lane<Words>([&](auto i) { return lane_of(a.raw[i] >= b.raw[i]); });
}
template <class T>
MASKWISE_INLINE Words differs(Vec<T> a, Vec<T> b) {
  return by_lane<Words>([&](auto i) { return lane_of(a.raw[i] != b.raw[i]); });
}
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// Without a branch, which a random condition would mislead.
template <class T>
MASKWISE_INLINE Vec<T> select(Words condition, Vec<T> a, Vec<T> b) {
  return by_lane<Vec<T>>([&](auto i) {
    const auto bits = static_cast<BitsOf<T>>(std::bit_cast<std::int32_t>(condition.raw[i]));
    return std::bit_cast<T>((std::bit_cast<BitsOf<T>>(a.raw[i]) & bits) |
                            (std::bit_cast<BitsOf<T>>(b.raw[i]) & ~bits));
  });
}

MASKWISE_INLINE std::uint32_t bits_of(Words condition) {
  return (condition.raw[0] & 1U) | (condition.raw[1] & 2U) | (condition.raw[2] & 4U) |
         (condition.raw[3] & 8U);
}

template <class T>
MASKWISE_INLINE Vec<T> exponent_from_low_bits(Vec<T> a) {
  return by_lane<Vec<T>>([&](auto i) {
    return std::bit_cast<T>(std::bit_cast<BitsOf<T>>(a.raw[i])
                            << (std::numeric_limits<T>::digits - 1));
  });
}

template <class T, class Join>
MASKWISE_INLINE T reduce(Vec<T> a, Join join) {
  a = join(a, by_lane<Vec<T>>([&](auto i) { return a.raw[i ^ 2U]; }));
  return join(a, Vec<T>(a.raw[1])).raw[0];
}

/// Writes the sum of each vector's lanes.
template <class T>
MASKWISE_INLINE void store_sums(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d, T* to) {
  for (const Vec<T>& each : {a, b, c, d})
    *to++ = (each.raw[0] + each.raw[2]) + (each.raw[1] + each.raw[3]);
}

/// Transposes a square as wide as a vector.
template <class T>
MASKWISE_INLINE void transpose(const T* from, Index from_stride, T* to, Index to_stride) {
  for (Index column = 0; column < Vec<T>::kLanes; ++column) {
    by_lane<Vec<T>>([&](Index row) {
      return from[(row * from_stride) + column];
    }).store(to + (column * to_stride));
  }
}

}  // namespace maskwise::detail::cpu::scalar

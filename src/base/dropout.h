// The dropout pattern: a function of (seed, batch, head, query, key) and nothing else.
//
// A row and a key are each hashed well, once. Joining the two then takes only two multiplications a
// pair. `Word` is std::uint32_t or a vector of them.
#pragma once

#include <cstdint>

#include "base/range.h"

namespace maskwise::detail {

/// The output function of the SplitMix64 generator.
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

struct RowHash {
  std::uint32_t offset;
  std::uint32_t multiplier;  // Odd.
};

/// The number that dropout knows a batch row or a head by.
constexpr Index id_of(Index index, const std::int32_t* ids) {
  return ids != nullptr ? ids[index] : index;
}

constexpr RowHash hash_row(std::uint64_t seed, Index batch, Index head, Index query) {
  const std::uint64_t x = mix(mix(mix(mix(seed) + batch) + head) + query);
  return {static_cast<std::uint32_t>(x), static_cast<std::uint32_t>(x >> 32U) | 1U};
}

template <class Word>
constexpr Word hash_key(Word key) {
  key = key * Word(0x9e3779b1U);
  key = (key ^ (key >> 16U)) * Word(0x85ebca6bU);
  key = (key ^ (key >> 13U)) * Word(0xc2b2ae35U);
  return key ^ (key >> 16U);
}

template <class Word>
constexpr Word hash_pair(Word row_offset, Word row_multiplier, Word key_hash) {
  const Word x = (row_offset ^ key_hash) * row_multiplier;
  return (x ^ (x >> 16U)) * Word(0x85ebca6bU);
}

/// A pair is kept when its hash, read as a signed number, is greater than this one.
constexpr std::uint32_t dropout_threshold(double probability) {
  return static_cast<std::uint32_t>(probability * 0xffffffffU) ^ 0x80000000U;
}

}  // namespace maskwise::detail

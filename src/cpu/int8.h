// Weights and states in 8 bits, with a scale for each output and each token.
//
// A few features of a trained model are far larger than the rest, and would spoil a token's scale.
// So both sides are first multiplied by a Hadamard matrix, which spreads those features out and
// changes the product only by a constant.
#pragma once

#include <maskwise/runtime.h>

#include <array>
#include <cstdint>
#include <vector>

#include "base/scratch.h"
#include "base/tensor.h"

namespace maskwise::detail::cpu {

/// The features that one Hadamard matrix mixes. Inputs are padded with zeros to a multiple.
inline constexpr Index kMixedFeatures = 128;
/// The sum of so many products of numbers from -127 to 127 fits 32 bits.
inline constexpr Index kMostInt8Inputs = Index{1} << 17;
/// A word holds four neighbouring features, and a cache line this many words.
inline constexpr Index kLineWords = 16;

constexpr Index words_for(Index features) { return round_up(features, kMixedFeatures) / 4; }

/// Strips of 16 tokens, each with a line for every word of its tokens.
struct Int8Tokens {
  std::uint32_t* data;
  float* scales;
  Index words;

  std::uint32_t* at(Index token) const {
    return data + ((token & -kLineWords) * words) + (token & (kLineWords - 1));
  }
};

/// Groups of rows. A group has the first line of each of its rows, then the second, and so on.
struct Int8Matrix {
  static constexpr Index kGroupRows = 48;
  static constexpr Index kSamples = 8;

  Int8Matrix(const Tensor& matrix, const Runtime& runtime);

  /// The bits of some entries, spread over the rows and columns.
  static std::array<std::uint32_t, kSamples> sample(const Tensor& matrix);

  std::uint32_t* group(Index first_row) const {
    return reinterpret_cast<std::uint32_t*>(data.data()) + (first_row * words);
  }

  Index outputs;
  Index inputs;
  Index words;
  Buffer data;
  std::vector<float> scales;
  std::vector<std::uint32_t> offsets;  // -128 times each row's sum.
  std::array<std::uint32_t, kSamples> samples;
};

class LinearParts;

/// One way to multiply bytes. All give the same sums.
struct Int8Unit {
  InstructionSet set;
  bool is_unsigned;  // It takes tokens with 128 added, and starts its sums from the offsets.
  void (*project)(LinearParts&);
};

/// Those that this CPU has for the set, with the fastest last.
std::vector<const Int8Unit*> int8_units(InstructionSet set);

}  // namespace maskwise::detail::cpu

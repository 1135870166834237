// The CPU's steps of an encoder layer. They keep tokens in the vector lanes, so that weights are
// broadcast from where they lie, and a norm needs no sum across lanes.
#pragma once

#include <maskwise/encoder.h>

#include <span>

#include "base/tensor.h"
#include "cpu/int8.h"

namespace maskwise::detail::cpu {

/// Every instruction set's panel divides this many tokens.
inline constexpr Index kWidestPanel = 64;

/// Float32 states as a series of panels. A panel holds a row of neighbouring tokens for each
/// feature, with no gaps. The last panel has only as many vectors in a row as it needs.
struct TokenLanes {
  float* data;
  Index tokens;
  Index features;

  /// The floats to allocate.
  static constexpr Index size(Index tokens, Index features) {
    return round_up(tokens, 16) * features;
  }
  /// `range` begins at a multiple of kWidestPanel.
  TokenLanes part(Range range) const {
    return {data + (range.begin * features), range.size(), features};
  }
};

/// States of any float type, with a row for each token. Token t's is `first`, moved by `offsets[t]`
/// bytes.
struct TokenRows {
  Row first;
  const Index* offsets = nullptr;

  Row operator[](Index token) const {
    return {first.data + offsets[token], first.dtype, first.size, first.stride};
  }
  TokenRows from(Index token) const { return {first, offsets + token}; }
};

struct Norm {
  Row weight;  // Either may have null data.
  Row bias;
  double epsilon;
  NormKind kind;
  bool adds_one;
  Index size;  // Each run of so many features is normalised by itself.
};

/// The tables have a feature for each pair of a head.
struct Angles {
  TokenLanes sines;
  TokenLanes cosines;
  bool pairs_halves;
};

struct Weights {
  Tensor matrix;  // [1, 1, outputs, inputs]
  Row bias;       // May have null data.
  const Int8Matrix* int8 = nullptr;

  Index outputs() const { return matrix.shape[2]; }
  Index inputs() const { return matrix.shape[3]; }
};

/// `output = activation(weights * input)`, or with `adds`, `output += weights * input`.
struct Projection {
  const Weights* weights;
  TokenLanes input;
  TokenLanes output;
  bool adds = false;
  std::optional<Activation> activation{};
  TokenRows copy{};      // If it has offsets, the output also goes here. Its rows are dense.
  Int8Tokens rounded{};  // The input, for int8 weights.
};

/// Some outputs of a projection for some tokens, over some of its inputs.
struct LinearPart {
  const Projection* projection = nullptr;
  Range tokens;
  Range outputs;
  Range inputs;
};

/// Hands one thread its register tiles' rows of weights, in the order to work on them. All have one
/// input.
class LinearParts {
 public:
  virtual ~LinearParts() = default;
  /// Its projection is null at the end.
  virtual LinearPart next() = 0;
};

/// Rows are copied out in groups of this many outputs, which all tiles and vectors divide.
inline constexpr Index kCopiedOutputs = Int8Matrix::kGroupRows;

/// The inputs that a sum takes in one go. The tile's weights stay in the L1 cache meanwhile.
inline constexpr Index kLinearDepth = 1024;

/// One instruction set's kernels. Ranges of tokens are whole panels.
struct EncoderKernels {
  Index panel_tokens;
  Index tile_outputs;
  Index depth;
  Index block_bytes;  // Of states, that stay in the L2 cache while weights stream past.
  void (*read)(const TokenRows& from, const TokenLanes& to, Range tokens);
  void (*write)(const TokenLanes& from, const TokenRows& to, Range tokens, Range features);
  void (*normalize)(const Norm&, const TokenLanes& from, const TokenLanes& to, bool adds,
                    Range tokens);
  void (*multiply)(const TokenLanes& by, const TokenLanes& states, Range tokens);
  void (*turn)(const Angles&, const TokenLanes& heads, Range tokens);
  /// Takes the strip that begins at that token.
  void (*quantize)(const TokenLanes& from, const Int8Tokens& to, bool is_unsigned, Index token);
  void (*project)(LinearParts&);
};

// Each of these spreads its work over the runtime's threads.

void read_tokens(const TokenRows& from, const TokenLanes& to, const Runtime& runtime);
void write_tokens(const TokenLanes& from, const TokenRows& to, const Runtime& runtime);
/// `to` may be `from`.
void normalize(const Norm& norm, const TokenLanes& from, const TokenLanes& to, bool adds,
               const Runtime& runtime);
void multiply(const TokenLanes& by, const TokenLanes& states, const Runtime& runtime);
void turn(const Angles& angles, const TokenLanes& heads, const Runtime& runtime);
/// The projections share one input. If it `may_be_rounded` to bfloat16, it can be multiplied with
/// weights of that type as they are.
void project(std::span<const Projection> projections, bool may_be_rounded, const Runtime& runtime);
/// The same for int8 weights, on a unit of the runtime's instruction set.
void project(std::span<const Projection> projections, const Int8Unit& unit, const Runtime& runtime);

}  // namespace maskwise::detail::cpu

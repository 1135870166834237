// A call of the encoder that owns its arrays, and its result by plain float64 math.
#pragma once

#include <optional>
#include <vector>

#include "support/array.h"

namespace maskwise::test {

struct EncoderSizes {
  Index batch = 2;
  Index length = 5;
  Index width = 8;
  Index heads = 2;
  Index head_size = 4;
  Index inner = 12;
  Index layers = 2;
  Index group = 1;  ///< Query heads for each key head.
};

/// A linear layer's or a norm's.
struct Parameters {
  Array weight;
  std::optional<Array> bias;
  NormKind kind = NormKind::kStandard;
  bool adds_one = false;
};

struct LayerArrays {
  Parameters query, key, value, output, attention_norm, up, down, feed_forward_norm;
  Activation activation;
  std::optional<Parameters> gate{}, query_norm{}, key_norm{}, output_norm{}, down_norm{};
  std::optional<Index> left{}, right{};
};

struct EncoderCall {
  /// If `is_varied`, each array has a dtype and strides of its own, and some biases are missing.
  EncoderCall(const EncoderSizes& given, Random& random, bool is_varied = false);

  /// Gives each layer some of the parts that are optional, and its norms any kind.
  void add_options(Random& random);

  std::vector<EncoderLayer> layer_views() const;
  EncoderInputs inputs() const;
  /// One for each of the last `count` layers.
  std::vector<Array> run(Index count) const;
  /// The states after each layer, row-major.
  std::vector<std::vector<double>> reference() const;

  EncoderSizes sizes;
  std::vector<LayerArrays> layers;
  Array hidden;                ///< [1, B, L, width]
  std::optional<Array> real;   ///< [1, 1, B, L]
  std::optional<Array> shown;  ///< [B, 1, L, L]
  std::optional<Array> bias;
  std::optional<Array> sines;  ///< [1, 1 or B, L, head size / 2], as is `cosines`.
  std::optional<Array> cosines;
  bool turns_values = false;
  bool pairs_halves = false;
  bool is_int8 = false;
  EncoderOptions options;
};

Array random_array(Random& random, const Axes& shape, double size, bool is_varied);

}  // namespace maskwise::test

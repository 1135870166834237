// Checks the encoder's arguments, and restates them as the back end wants them.
#pragma once

#include <maskwise/encoder.h>

#include <vector>

#include "encoder/tokens.h"

namespace maskwise::detail::encoder {

struct Layer {
  cpu::Weights query;
  cpu::Weights key;
  cpu::Weights value;
  cpu::Weights output;
  cpu::Norm attention_norm;
  cpu::Weights up;
  cpu::Weights down;
  cpu::Norm feed_forward_norm;
  Activation activation;
  std::optional<cpu::Weights> gate;
  std::optional<cpu::Norm> query_norm;
  std::optional<cpu::Norm> key_norm;
  std::optional<cpu::Norm> output_norm;
  std::optional<cpu::Norm> down_norm;
  std::pair<std::optional<Index>, std::optional<Index>> window;
  const Rotary* rotary;  // May be null.
};

struct CheckedEmbeddings {
  std::vector<Row> first_rows;
  std::vector<std::vector<Index>> offsets;  // Of each table's row for each real token.
  cpu::Norm norm;
};

/// For inputs that `check_call` has passed.
std::optional<CheckedEmbeddings> check_embeddings(const EncoderInputs& inputs,
                                                  const RealTokens& tokens);

Tensor check_int8_source(const ConstView& weight);

/// All layers of the result have the same heads.
std::vector<Layer> check_call(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
                              const EncoderOptions& options, std::span<const View> outputs);

}  // namespace maskwise::detail::encoder

// Checks the encoder's arguments, and restates them as the back end wants them.
#pragma once

#include <maskwise/encoder.h>

#include <vector>

#include "cpu/encoder.h"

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
};

/// All layers of the result have one width of attention.
std::vector<Layer> check_call(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
                              const EncoderOptions& options, std::span<const View> outputs);

}  // namespace maskwise::detail::encoder

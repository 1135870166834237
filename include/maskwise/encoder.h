// A stack of Transformer encoder layers, for inference on a CPU. It works on real tokens only, and
// reads the weights where they lie. Errors are as for attention.
#pragma once

#include <maskwise/mask.h>
#include <maskwise/runtime.h>
#include <maskwise/view.h>

#include <cstdint>
#include <optional>
#include <span>

namespace maskwise {

// Weights and hidden states are float32, bfloat16 or float16, in any mixture and with any strides.
// Weights need not be aligned. All arithmetic is in float32.

struct Linear {
  ConstView weight;                 ///< [outputs, inputs]
  std::optional<ConstView> bias{};  ///< [outputs]
};

struct LayerNorm {
  std::optional<ConstView> weight{};  ///< [width]
  std::optional<ConstView> bias{};    ///< [width]
  double epsilon = 1e-5;
};

enum class Activation : std::uint8_t {
  kGelu,       ///< x Φ(x), with the normal distribution's Φ.
  kGeluTanh,   ///< Its approximation by tanh.
  kQuickGelu,  ///< x sigmoid(1.702 x)
  kSilu,       ///< x sigmoid(x)
  kRelu,
};

/// Attention, and then `down(activation(up(x)))`. Each has a residual connection and a norm.
struct EncoderLayer {
  Linear query;
  Linear key;
  Linear value;
  Linear output;
  LayerNorm attention_norm;
  Linear up;
  Linear down;
  LayerNorm feed_forward_norm;
  Activation activation = Activation::kGelu;
};

enum class NormOrder : std::uint8_t {
  kPost,  ///< norm(x + f(x)), as in BERT.
  kPre,   ///< x + f(norm(x)), as in ViT.
};

/// Turns each pair of neighbouring features of a head's queries and keys.
struct Rotary {
  ConstView sines;    ///< [L, head size / 2]
  ConstView cosines;  ///< The same.
  bool turns_values = false;
};

struct EncoderInputs {
  ConstView hidden;                 ///< [B, L, width]
  std::optional<ConstView> real{};  ///< Bool or integers, [B, L]. Zero marks padding.
  Mask mask{};                      ///< Over [B, heads, L, L]. Padding is hidden anyway.
  std::optional<ConstView> bias{};  ///< Added to every layer's scores.
  std::optional<Rotary> rotary{};
};

struct EncoderOptions {
  std::int64_t heads = 1;
  NormOrder norm_order = NormOrder::kPost;
  Runtime runtime{};
};

/// Writes the results of the last `outputs.size()` layers, each [B, L, width] with zeros at
/// padding.
void encode(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
            const EncoderOptions& options, std::span<const View> outputs);

}  // namespace maskwise

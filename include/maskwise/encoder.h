// A stack of Transformer encoder layers, for inference on a CPU. It works on real tokens only, and
// reads the weights where they lie. Errors are as for attention.
#pragma once

#include <maskwise/mask.h>
#include <maskwise/runtime.h>
#include <maskwise/view.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace maskwise {

// Weights and hidden states are float32, bfloat16 or float16, in any mixture and with any strides.
// Weights need not be aligned. Sums are in float32.

namespace detail::cpu {
struct Int8Matrix;
}

/// A linear layer's weight in a quarter of float32's memory, for every instruction set. It owns its
/// data, which copies share.
class Int8Weight {
 public:
  /// `weight` has at most 131,072 inputs.
  explicit Int8Weight(const ConstView& weight, const Runtime& runtime = {});

  /// Whether the weight has the shape that was copied, and at a few places the values too.
  bool resembles(const ConstView& weight) const;

  const detail::cpu::Int8Matrix& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::cpu::Int8Matrix> data_;
};

struct Linear {
  ConstView weight;                  ///< [outputs, inputs]
  std::optional<ConstView> bias{};   ///< [outputs]
  std::optional<Int8Weight> int8{};  ///< Is read in place of `weight`. All have one, or none.
};

enum class NormKind : std::uint8_t {
  kStandard,  ///< Takes the mean away, and divides by the standard deviation.
  kRms,       ///< Divides by the root of the mean square.
  kNone,      ///< Only the weight and the bias act.
};

struct LayerNorm {
  std::optional<ConstView> weight{};  ///< [width]
  std::optional<ConstView> bias{};    ///< [width]
  double epsilon = 1e-5;
  NormKind kind = NormKind::kStandard;
  bool adds_one = false;  ///< To the weight.
};

enum class Activation : std::uint8_t {
  kGelu,       ///< x Φ(x), with the normal distribution's Φ.
  kGeluTanh,   ///< Its approximation by tanh.
  kQuickGelu,  ///< x sigmoid(1.702 x)
  kSilu,       ///< x sigmoid(x)
  kRelu,
};

/// Turns the features of a head's queries and keys in pairs.
struct Rotary {
  ConstView sines;    ///< [L, head size / 2], or [B, L, head size / 2]
  ConstView cosines;  ///< The same.
  bool turns_values = false;
  bool pairs_halves = false;  ///< A feature's partner is half a head away, and not its neighbour.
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
  std::optional<Linear> gate{};  ///< Its outputs multiply the activation's.
  /// Over each head's features, before they are turned.
  std::optional<LayerNorm> query_norm{};
  std::optional<LayerNorm> key_norm{};
  /// Over the results of `output` and of `down`, before those are added to the states.
  std::optional<LayerNorm> output_norm{};
  std::optional<LayerNorm> down_norm{};
  /// How many real tokens before and after itself a token sees. Missing is all.
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
  std::optional<Rotary> rotary{};  ///< In place of the inputs'.
};

enum class NormOrder : std::uint8_t {
  kPost,  ///< norm(x + f(x)), as in BERT.
  kPre,   ///< x + f(norm(x)), as in ViT.
};

/// Adds a row of a table to each real token's states.
struct Lookup {
  ConstView table;  ///< [rows, width]
  ConstView ids;    ///< Integers that broadcast to [B, L].
};

/// Makes the first layer's states from the lookups' sum, so that padding costs nothing there too.
struct Embeddings {
  std::vector<Lookup> lookups;  ///< One or more.
  LayerNorm norm;
};

struct EncoderInputs {
  ConstView hidden;                 ///< [B, L, width]
  std::optional<ConstView> real{};  ///< Bool or integers, [B, L]. Zero marks padding.
  Mask mask{};                      ///< Over [B, heads, L, L]. Padding is hidden anyway.
  std::optional<ConstView> bias{};  ///< Added to every layer's scores.
  std::optional<Rotary> rotary{};
  /// `bias` is a table by the distance between real tokens, as for `relative_bias`.
  bool bias_is_relative = false;
  std::optional<Embeddings> embeddings{};  ///< With these, `hidden` gives only a shape and a dtype.
};

struct EncoderOptions {
  std::int64_t heads = 1;
  NormOrder norm_order = NormOrder::kPost;
  Runtime runtime{};
  std::optional<std::int64_t> key_heads{};  ///< They divide `heads`, and are as many if missing.
  std::optional<double> scale{};            ///< 1 / sqrt(head size) if missing.
};

/// Writes the results of the last `outputs.size()` layers, each [B, L, width] with zeros at
/// padding.
void encode(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
            const EncoderOptions& options, std::span<const View> outputs);

}  // namespace maskwise

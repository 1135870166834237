// The fused encoder's layer loop.
#include <maskwise/encoder.h>

#include "encoder/check.h"
#include "encoder/self_attention.h"

namespace maskwise {
namespace detail::encoder {
namespace {

/// Only attention needs all tokens at once. The other steps take a chunk of them at a time, which
/// bounds their memory and keeps it in the caches.
Index chunk_size(Index tokens, Index threads) {
  const Index most = std::max<Index>(1024, 128 * threads);
  return round_up(divide_up(tokens, std::max<Index>(divide_up(tokens, most), 1)),
                  cpu::kWidestPanel);
}

class LayerLoop {
 public:
  LayerLoop(std::span<const Layer> layers, const EncoderInputs& inputs,
            const EncoderOptions& options)
      : runtime_(options.runtime),
        norms_first_(options.norm_order == NormOrder::kPre),
        is_bfloat16_(inputs.hidden.dtype == DType::kBFloat16),
        width_(inputs.hidden.shape[2]),
        attention_width_(layers[0].query.outputs()),
        tokens_(inputs),
        chunk_(chunk_size(tokens_.count(), runtime_.threads)),
        attention_(scratch_, tokens_, inputs, options, attention_width_),
        states_{take(tokens_.count(), width_), tokens_.count(), width_},
        normed_(take(chunk_, norms_first_ ? width_ : 0)),
        inner_(take(chunk_, widest_inner(layers))) {
    tokens_.read(inputs.hidden, states_, runtime_);
  }

  void run(const Layer& layer) const {
    for_each_chunk([&](Range tokens) { prepare_attention(layer, tokens); });
    attention_.attend();
    for_each_chunk([&](Range tokens) {
      add_attention(layer, tokens);
      add_feed_forward(layer, tokens);
    });
  }

  void write(const View& output) const { tokens_.write(states_, output, runtime_); }

 private:
  float* take(Index tokens, Index features) {
    return scratch_.take<float>(cpu::TokenLanes::size(tokens, features));
  }

  Index widest_inner(std::span<const Layer> layers) const {
    Index widest = 3 * attention_width_;
    for (const Layer& layer : layers) widest = std::max(widest, layer.up.outputs());
    return widest;
  }

  template <class Step>
  void for_each_chunk(const Step& step) const {
    for (Index first = 0; first < tokens_.count(); first += chunk_) {
      step(Range{first, std::min(first + chunk_, tokens_.count())});
    }
  }

  void prepare_attention(const Layer& layer, Range tokens) const {
    const cpu::TokenLanes input = norm_before(layer.attention_norm, states_.part(tokens));
    const auto projection = [&](const cpu::Weights& weights, SelfAttention::Array array) {
      float* lanes = inner_ + (array * cpu::TokenLanes::size(tokens.size(), attention_width_));
      return cpu::Projection{.weights = &weights,
                             .input = input,
                             .output = {lanes, tokens.size(), attention_width_},
                             .copy = attention_.rows(array).from(tokens.begin)};
    };
    cpu::project(std::array{projection(layer.query, SelfAttention::kQueries),
                            projection(layer.key, SelfAttention::kKeys),
                            projection(layer.value, SelfAttention::kValues)},
                 is_bfloat16_, runtime_);
  }

  void add_attention(const Layer& layer, Range tokens) const {
    const cpu::TokenLanes results{inner_, tokens.size(), attention_width_};
    cpu::read_tokens(attention_.rows(SelfAttention::kResults).from(tokens.begin), results,
                     runtime_);
    add_and_norm(layer.output, results, layer.attention_norm, states_.part(tokens));
  }

  void add_feed_forward(const Layer& layer, Range tokens) const {
    const cpu::TokenLanes states = states_.part(tokens);
    const cpu::Projection up{.weights = &layer.up,
                             .input = norm_before(layer.feed_forward_norm, states),
                             .output = {inner_, tokens.size(), layer.up.outputs()},
                             .activation = layer.activation};
    cpu::project({&up, 1}, is_bfloat16_, runtime_);
    add_and_norm(layer.down, up.output, layer.feed_forward_norm, states);
  }

  cpu::TokenLanes norm_before(const cpu::Norm& norm, const cpu::TokenLanes& states) const {
    if (!norms_first_) return states;
    const cpu::TokenLanes normed{normed_, states.tokens, width_};
    cpu::normalize(norm, states, normed, runtime_);
    return normed;
  }

  void add_and_norm(const cpu::Weights& weights, const cpu::TokenLanes& input,
                    const cpu::Norm& norm, const cpu::TokenLanes& states) const {
    const cpu::Projection sum{.weights = &weights, .input = input, .output = states, .adds = true};
    cpu::project({&sum, 1}, is_bfloat16_, runtime_);
    if (!norms_first_) cpu::normalize(norm, states, states, runtime_);
  }

  const Runtime& runtime_;
  bool norms_first_;
  bool is_bfloat16_;
  Index width_;
  Index attention_width_;
  Scratch scratch_;
  RealTokens tokens_;
  Index chunk_;
  SelfAttention attention_;
  cpu::TokenLanes states_;
  float* normed_;  // For a chunk, as is `inner_`.
  float* inner_;
};

}  // namespace
}  // namespace detail::encoder

void encode(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
            const EncoderOptions& options, std::span<const View> outputs) {
  using namespace detail::encoder;
  const std::vector<Layer> checked = check_call(layers, inputs, options, outputs);
  const LayerLoop loop(checked, inputs, options);
  const std::size_t unwritten = layers.size() - outputs.size();
  for (std::size_t index = 0; index < checked.size(); ++index) {
    loop.run(checked[index]);
    if (index >= unwritten) loop.write(outputs[index - unwritten]);
  }
}

}  // namespace maskwise

// Puts a layer together from the CPU's steps.
#include "encoder/chunk.h"

namespace maskwise::detail::encoder {
namespace {

float* take(Scratch& scratch, Index tokens, Index features) {
  return scratch.take<float>(cpu::TokenLanes::size(tokens, features));
}

Index widest_inner(std::span<const Layer> layers) {
  Index widest = layers[0].query.outputs() + (2 * layers[0].key.outputs());
  for (const Layer& layer : layers) {
    widest = std::max(widest, layer.up.outputs() * (layer.gate ? 2 : 1));
  }
  return widest;
}

}  // namespace

Stack::Stack(Scratch& scratch, std::span<const Layer> layers, const EncoderInputs& inputs,
             const EncoderOptions& options)
    : norms_first(options.norm_order == NormOrder::kPre),
      is_bfloat16(inputs.hidden.dtype == DType::kBFloat16),
      int8(layers[0].query.int8 == nullptr
               ? nullptr
               : cpu::int8_units(options.runtime.instruction_set).back()),
      inner_features(widest_inner(layers)),
      tokens(inputs),
      embeddings(check_embeddings(inputs, tokens)),
      attention(scratch, tokens, layers, inputs, options),
      states{take(scratch, tokens.count(), inputs.hidden.shape[2]), tokens.count(),
             inputs.hidden.shape[2]} {}

Workspace::Workspace(Scratch& scratch, const Stack& stack, Index tokens)
    : normed(take(scratch, tokens, stack.states.features)),
      inner(take(scratch, tokens, stack.inner_features)) {}

Chunk::Chunk(const Stack& stack, Range tokens, const Workspace& workspace, const Runtime& runtime)
    : stack_(stack),
      tokens_(tokens),
      states_(stack.states.part(tokens)),
      normed_{workspace.normed, states_.tokens, states_.features},
      inner_(workspace.inner),
      runtime_(runtime) {}

void Chunk::embed(const CheckedEmbeddings& embeddings) const {
  const cpu::Norm as_is{{}, {}, 0, NormKind::kNone, false, states_.features};
  for (std::size_t index = 0; index < embeddings.offsets.size(); ++index) {
    const cpu::TokenRows rows{embeddings.first_rows[index], embeddings.offsets[index].data()};
    cpu::read_tokens(rows.from(tokens_.begin), index == 0 ? states_ : normed_, runtime_);
    if (index > 0) cpu::normalize(as_is, normed_, states_, true, runtime_);
  }
  cpu::normalize(embeddings.norm, states_, states_, false, runtime_);
}

void Chunk::prepare(const Layer& layer) const {
  const cpu::TokenLanes input = norm_before(layer.attention_norm);
  const Rotary* rotary = layer.rotary;
  const std::array weights{&layer.query, &layer.key, &layer.value};
  const std::array norms{layer.query_norm, layer.key_norm, std::optional<cpu::Norm>()};
  const std::array turns{rotary != nullptr, rotary != nullptr,
                         rotary != nullptr && rotary->turns_values};
  const auto rows = [&](int array) { return stack_.attention.rows(array).from(tokens_.begin); };
  std::array<cpu::Projection, 3> projections{};
  for (int array = 0, first = 0; array < 3; ++array) {
    projections[array] = {weights[array], input, inner(first, weights[array]->outputs())};
    if (!norms[array] && !turns[array]) projections[array].copy = rows(array);
    first += static_cast<int>(weights[array]->outputs());
  }
  project(projections);

  Scratch scratch;
  const cpu::Angles angles = rotary != nullptr ? read_angles(scratch, *rotary) : cpu::Angles{};
  for (int array = 0; array < 3; ++array) {
    const cpu::TokenLanes& heads = projections[array].output;
    if (const auto& norm = norms[array]) cpu::normalize(*norm, heads, heads, false, runtime_);
    if (turns[array]) cpu::turn(angles, heads, runtime_);
    if (projections[array].copy.offsets == nullptr) cpu::write_tokens(heads, rows(array), runtime_);
  }
}

void Chunk::finish(const Layer& layer) const {
  const cpu::TokenLanes results = inner(0, layer.output.inputs());
  cpu::read_tokens(stack_.attention.rows(SelfAttention::kResults).from(tokens_.begin), results,
                   runtime_);
  add(layer.output, results, layer.output_norm, layer.attention_norm);

  const cpu::TokenLanes input = norm_before(layer.feed_forward_norm);
  const Index size = layer.up.outputs();
  const cpu::Projection up{&layer.up, input, inner(0, size), false, layer.activation};
  if (layer.gate) {
    project(std::array{up, cpu::Projection{&*layer.gate, input, inner(size, size)}});
    cpu::multiply(inner(size, size), up.output, runtime_);
  } else {
    project({&up, 1});
  }
  add(layer.down, up.output, layer.down_norm, layer.feed_forward_norm);
}

cpu::TokenLanes Chunk::inner(Index first_feature, Index features) const {
  return {inner_ + cpu::TokenLanes::size(tokens_.size(), first_feature), tokens_.size(), features};
}

cpu::Angles Chunk::read_angles(Scratch& scratch, const Rotary& rotary) const {
  const auto read = [&](const ConstView& table) {
    const Index pairs = table.shape[table.rank - 1];
    const cpu::TokenLanes lanes{take(scratch, tokens_.size(), pairs), tokens_.size(), pairs};
    stack_.tokens.read(table, lanes, runtime_, tokens_.begin);
    return lanes;
  };
  return {read(rotary.sines), read(rotary.cosines), rotary.pairs_halves};
}

cpu::TokenLanes Chunk::norm_before(const cpu::Norm& norm) const {
  if (!stack_.norms_first) return states_;
  cpu::normalize(norm, states_, normed_, false, runtime_);
  return normed_;
}

void Chunk::add(const cpu::Weights& weights, const cpu::TokenLanes& input,
                const std::optional<cpu::Norm>& own_norm, const cpu::Norm& norm) const {
  const cpu::Projection sum{&weights, input, own_norm ? normed_ : states_, !own_norm};
  project({&sum, 1});
  if (own_norm) cpu::normalize(*own_norm, normed_, states_, true, runtime_);
  if (!stack_.norms_first) cpu::normalize(norm, states_, states_, false, runtime_);
}

void Chunk::project(std::span<const cpu::Projection> projections) const {
  stack_.int8 != nullptr ? cpu::project(projections, *stack_.int8, runtime_)
                         : cpu::project(projections, stack_.is_bfloat16, runtime_);
}

}  // namespace maskwise::detail::encoder

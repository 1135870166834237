// The steps of a layer before and after attention, for some of the tokens.
#pragma once

#include "encoder/self_attention.h"

namespace maskwise::detail::encoder {

/// What all chunks of a call share.
struct Stack {
  Stack(Scratch& scratch, std::span<const Layer> layers, const EncoderInputs& inputs,
        const EncoderOptions& options);

  bool norms_first;
  bool is_bfloat16;
  const cpu::Int8Unit* int8;  // Null for float weights.
  Index inner_features;       // The most that a step needs beside the states.
  RealTokens tokens;
  std::optional<CheckedEmbeddings> embeddings;
  SelfAttention attention;
  cpu::TokenLanes states;
};

struct Workspace {
  Workspace(Scratch& scratch, const Stack& stack, Index tokens);

  float* normed;
  float* inner;
};

class Chunk {
 public:
  Chunk(const Stack& stack, Range tokens, const Workspace& workspace, const Runtime& runtime);

  void embed(const CheckedEmbeddings& embeddings) const;
  /// Writes the tokens' queries, keys and values.
  void prepare(const Layer& layer) const;
  /// Takes the results of attention, and brings the states to the end of the layer.
  void finish(const Layer& layer) const;

 private:
  cpu::TokenLanes inner(Index first_feature, Index features) const;
  cpu::Angles read_angles(Scratch& scratch, const Rotary& rotary) const;
  cpu::TokenLanes norm_before(const cpu::Norm& norm) const;
  void add(const cpu::Weights& weights, const cpu::TokenLanes& input,
           const std::optional<cpu::Norm>& own_norm, const cpu::Norm& norm) const;
  void project(std::span<const cpu::Projection> projections) const;

  const Stack& stack_;
  Range tokens_;
  cpu::TokenLanes states_;
  cpu::TokenLanes normed_;
  float* inner_;
  const Runtime& runtime_;
};

}  // namespace maskwise::detail::encoder

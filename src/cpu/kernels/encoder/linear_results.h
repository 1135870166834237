// What becomes of a linear layer's outputs once they have all their terms.
#pragma once

#include "cpu/kernels/encoder/activations.h"
#include "cpu/kernels/encoder/token_lanes.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

inline bool is_finished(const LinearPart& part) {
  return part.inputs.end == part.projection->weights->inputs();
}

/// `output` has the part's outputs for one panel.
inline void activate(const LinearPart& part, Matrix<float> output) {
  if (!is_finished(part) || !part.projection->activation) return;
  activate(*part.projection->activation, output.data, part.outputs.size() * output.stride);
}

/// The rows that a group is copied to lie far apart. Each of its parts asks for a few of them.
inline void prefetch_copy(const LinearPart& part, Index first_token) {
  const Projection& projection = *part.projection;
  if (!is_finished(part) || projection.copy.offsets == nullptr) return;
  const Index within = part.outputs.begin % kCopiedOutputs;
  const Index first = part.outputs.begin - within;
  const Index end = std::min(first + kCopiedOutputs, projection.output.features);
  const Index last_token = std::min(first_token + kPanelTokens, part.tokens.end);
  const Index size = part.outputs.size();
  for (Index token = first_token + (within / size); token < last_token;
       token += kCopiedOutputs / size) {
    prefetch_row(projection.copy[token].part({first, end}), 0);
  }
}

inline void copy_finished_group(const LinearPart& part) {
  const Projection& projection = *part.projection;
  if (!is_finished(part) || projection.copy.offsets == nullptr) return;
  const Index end = part.outputs.end;
  if (end % kCopiedOutputs != 0 && end != projection.output.features) return;
  const Range group{(end - 1) / kCopiedOutputs * kCopiedOutputs, end};
  write_lanes(projection.output, projection.copy, part.tokens, group);
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA

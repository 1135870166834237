// The fused encoder's layer loop.
#include <maskwise/encoder.h>

#include "../check.h"
#include "base/error.h"
#include "base/parallel.h"
#include "encoder/chunk.h"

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

/// With int8 weights, moving states between cores would take a good part of the time. So each
/// thread takes panels through all steps by itself, and they share only what is left over.
Index lone_panels(const Stack& stack, Index threads) {
  return stack.int8 == nullptr ? 0 : stack.tokens.count() / cpu::kWidestPanel / threads * threads;
}

void run(std::span<const Layer> layers, const EncoderInputs& inputs, const EncoderOptions& options,
         std::span<const View> outputs) {
  const Runtime& runtime = options.runtime;
  const Runtime alone = on_one_thread(runtime);
  Scratch scratch;
  const Stack stack(scratch, layers, inputs, options);
  const Index panels = lone_panels(stack, runtime.threads);
  const Range rest{panels * cpu::kWidestPanel, stack.tokens.count()};
  const Index size = chunk_size(rest.size(), runtime.threads);
  const Workspace shared(scratch, stack, size);

  // What lies between the attention of the layer before that one, and its own.
  const auto approach = [&](Index next) {
    const auto step = [&](const Chunk& chunk) {
      if (next == 0 && stack.embeddings) chunk.embed(*stack.embeddings);
      if (next > 0) chunk.finish(layers[next - 1]);
      if (next < std::ssize(layers)) chunk.prepare(layers[next]);
    };
    parallel_for(runtime, panels, [&](Index panel) {
      Scratch own;
      const Range tokens{panel * cpu::kWidestPanel, (panel + 1) * cpu::kWidestPanel};
      step({stack, tokens, {own, stack, tokens.size()}, alone});
    });
    for (Index first = rest.begin; first < rest.end; first += size) {
      step({stack, overlap(rest, {first, first + size}), shared, runtime});
    }
  };
  if (!stack.embeddings) stack.tokens.read(inputs.hidden, stack.states, runtime);
  approach(0);
  for (Index index = 0; index < std::ssize(layers); ++index) {
    stack.attention.attend(layers[index]);
    approach(index + 1);
    const Index output = index - std::ssize(layers) + std::ssize(outputs);
    if (output >= 0) stack.tokens.write(stack.states, outputs[output], runtime);
  }
}

}  // namespace
}  // namespace detail::encoder

Int8Weight::Int8Weight(const ConstView& weight, const Runtime& runtime) {
  detail::check_runtime(runtime);
  if (runtime.gpu) detail::fail("Int8Weight: runtime names a GPU; expected the CPU.");
  data_ = std::make_shared<detail::cpu::Int8Matrix>(detail::encoder::check_int8_source(weight),
                                                    runtime);
}

bool Int8Weight::resembles(const ConstView& weight) const {
  const detail::Tensor matrix = detail::encoder::check_int8_source(weight);
  return matrix.shape[2] == data_->outputs && matrix.shape[3] == data_->inputs &&
         detail::cpu::Int8Matrix::sample(matrix) == data_->samples;
}

void encode(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
            const EncoderOptions& options, std::span<const View> outputs) {
  using namespace detail::encoder;
  run(check_call(layers, inputs, options, outputs), inputs, options, outputs);
}

}  // namespace maskwise

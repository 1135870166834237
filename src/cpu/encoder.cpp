// Divides the encoder's steps into tasks and runs them.
#include "cpu/encoder.h"

#include <atomic>
#include <vector>

#include "base/parallel.h"
#include "base/platform.h"
#include "base/scratch.h"
#include "cpu/kernels.h"

namespace maskwise::detail::cpu {
namespace {

// Rough costs, which only decide how many threads are worth waking.
constexpr double kNanosecondsPerState = 0.2;
constexpr double kNanosecondsToQuantize = 1;
constexpr double kNanosecondsPerMultiplyAdd = 0.01;

const EncoderKernels& kernels_of(const Runtime& runtime) {
  return kernels_for(runtime.instruction_set).encoder;
}

template <class Step>
void for_each_panel(const TokenLanes& states, const Runtime& runtime, const Step& step) {
  const Index panel = kernels_of(runtime).panel_tokens;
  const auto count = static_cast<double>(states.tokens * states.features);
  parallel_for(sized_for(runtime, count * kNanosecondsPerState), divide_up(states.tokens, panel),
               [&](Index index) {
                 const FlushDenormals flush;
                 step(Range{index * panel, std::min(states.tokens, (index + 1) * panel)});
               });
}

/// Equal pieces of at most the kernels' depth, in whole cache lines.
Index piece_depth(Index inputs, const EncoderKernels& kernels) {
  return round_up(divide_up(inputs, divide_up(inputs, kernels.depth)), 32);
}

/// The tasks have all of their projection's inputs. Each takes a share of the work that is left, so
/// that the short last ones let the threads finish together.
std::vector<LinearPart> make_tasks(std::span<const Projection> projections, Index outputs,
                                   const EncoderKernels& kernels, Index threads) {
  const TokenLanes& input = projections[0].input;
  const Index inputs = projections[0].weights->inputs();
  const Index panel_bytes = kernels.panel_tokens * piece_depth(inputs, kernels) *
                            Index{sizeof(float)} * input.features / inputs;
  const Index panels = divide_up(input.tokens, kernels.panel_tokens);
  const Index blocks = divide_up(panels, std::max<Index>(kernels.block_bytes / panel_bytes, 1));
  const auto start_of = [&](Index block) {
    return std::min(input.tokens, block * panels / blocks * kernels.panel_tokens);
  };

  std::vector<LinearPart> tasks;
  Index left = input.tokens * outputs;
  for (Index block = 0; block < blocks; ++block) {
    const Range tokens{start_of(block), start_of(block + 1)};
    for (const Projection& projection : projections) {
      const Index grain = projection.copy.offsets != nullptr
                              ? kCopiedOutputs
                              : std::min(2 * kernels.tile_outputs, kCopiedOutputs);
      const Index all = projection.weights->outputs();
      for (Index first = 0; first < all;) {
        const Index share = threads == 1 ? all : divide_up(left, 2 * threads * tokens.size());
        const Range range{first, std::min(all, first + round_up(share, grain))};
        tasks.push_back({&projection, tokens, range, {0, inputs}});
        left -= tokens.size() * range.size();
        first = range.end;
      }
    }
  }
  return tasks;
}

/// Goes through a task's outputs once for each piece of its inputs, and then takes another task.
class SharedTasks final : public LinearParts {
 public:
  SharedTasks(std::span<const LinearPart> tasks, std::atomic<Index>& taken,
              const EncoderKernels& kernels)
      : tasks_(tasks),
        taken_(taken),
        tile_outputs_(kernels.tile_outputs),
        depth_(piece_depth(tasks[0].inputs.end, kernels)) {}

  LinearPart next() override {
    if (output_ == task_.outputs.end) {
      task_.inputs.begin += depth_;
      if (task_.inputs.empty()) {
        allow_interruption();
        const Index index = taken_++;
        if (index >= std::ssize(tasks_)) return {};
        task_ = tasks_[index];
      }
      output_ = task_.outputs.begin;
    }
    const Range outputs{output_, std::min(output_ + tile_outputs_, task_.outputs.end)};
    output_ = outputs.end;
    const Index first_input = task_.inputs.begin;
    return {task_.projection, task_.tokens, outputs,
            overlap(task_.inputs, {first_input, first_input + depth_})};
  }

 private:
  std::span<const LinearPart> tasks_;
  std::atomic<Index>& taken_;
  Index tile_outputs_;
  Index depth_;
  LinearPart task_;
  Index output_ = 0;
};

void project_with(const EncoderKernels& kernels, std::span<const Projection> projections,
                  const Runtime& runtime) {
  const TokenLanes& input = projections[0].input;
  Index outputs = 0;
  for (const Projection& projection : projections) outputs += projection.weights->outputs();
  // However few the tokens, the weights have to come from memory.
  const Index multiply_adds = std::max<Index>(input.tokens, 32) * input.features * outputs;
  const Runtime sized =
      sized_for(runtime, static_cast<double>(multiply_adds) * kNanosecondsPerMultiplyAdd);
  const std::vector<LinearPart> tasks = make_tasks(projections, outputs, kernels, sized.threads);
  std::atomic<Index> taken = 0;
  parallel_for(sized, std::min<Index>(sized.threads, std::ssize(tasks)), [&](Index) {
    const FlushDenormals flush;
    SharedTasks parts(tasks, taken, kernels);
    kernels.project(parts);
  });
}

}  // namespace

void read_tokens(const TokenRows& from, const TokenLanes& to, const Runtime& runtime) {
  for_each_panel(to, runtime, [&](Range tokens) { kernels_of(runtime).read(from, to, tokens); });
}

void write_tokens(const TokenLanes& from, const TokenRows& to, const Runtime& runtime) {
  for_each_panel(from, runtime, [&](Range tokens) {
    kernels_of(runtime).write(from, to, tokens, {0, from.features});
  });
}

void normalize(const Norm& norm, const TokenLanes& from, const TokenLanes& to, bool adds,
               const Runtime& runtime) {
  for_each_panel(from, runtime, [&](Range tokens) {
    kernels_of(runtime).normalize(norm, from, to, adds, tokens);
  });
}

void multiply(const TokenLanes& by, const TokenLanes& states, const Runtime& runtime) {
  for_each_panel(by, runtime,
                 [&](Range tokens) { kernels_of(runtime).multiply(by, states, tokens); });
}

void turn(const Angles& angles, const TokenLanes& heads, const Runtime& runtime) {
  for_each_panel(heads, runtime,
                 [&](Range tokens) { kernels_of(runtime).turn(angles, heads, tokens); });
}

void project(std::span<const Projection> projections, const Int8Unit& unit,
             const Runtime& runtime) {
  EncoderKernels kernels = kernels_of(runtime);
  const TokenLanes& states = projections[0].input;
  const Index strips = divide_up(states.tokens, kLineWords);
  const Index words = words_for(states.features);
  Scratch scratch;
  const Int8Tokens rounded{scratch.take<std::uint32_t>(strips * kLineWords * words),
                           scratch.take<float>(strips * kLineWords), words};
  const auto count = static_cast<double>(states.tokens * states.features);
  parallel_for(sized_for(runtime, count * kNanosecondsToQuantize), strips, [&](Index strip) {
    const FlushDenormals flush;
    kernels.quantize(states, rounded, unit.is_unsigned, strip * kLineWords);
  });
  std::vector<Projection> copies(projections.begin(), projections.end());
  for (Projection& projection : copies) projection.rounded = rounded;
  kernels.panel_tokens = kWidestPanel;
  kernels.tile_outputs = kCopiedOutputs;
  kernels.depth = kMostInt8Inputs;
  kernels.block_bytes *= sizeof(float);
  kernels.project = unit.project;
  project_with(kernels, copies, runtime);
}

void project(std::span<const Projection> projections, bool may_be_rounded, const Runtime& runtime) {
  const Bf16Kernels* bf16 = bf16_kernels_for(runtime.instruction_set);
  const auto is_bfloat16 = [](const Projection& projection) {
    return projection.weights->matrix.dtype == DType::kBFloat16;
  };
  EncoderKernels kernels = kernels_of(runtime);
  if (bf16 == nullptr || !may_be_rounded || !std::ranges::all_of(projections, is_bfloat16)) {
    project_with(kernels, projections, runtime);
    return;
  }
  const TokenLanes& states = projections[0].input;
  const Index features = round_up(divide_up(states.features, 2), 16);
  Scratch scratch;
  // A product may read one vector's lanes past a narrow panel.
  const TokenLanes input{scratch.take<float>(TokenLanes::size(states.tokens, features) + 16),
                         states.tokens, features};
  for_each_panel(states, runtime,
                 [&](Range tokens) { bf16->pair_features(states, input, tokens); });
  std::vector<Projection> paired(projections.begin(), projections.end());
  for (Projection& projection : paired) projection.input = input;
  kernels.tile_outputs = kCopiedOutputs;
  kernels.project = bf16->project;
  project_with(kernels, paired, runtime);
}

}  // namespace maskwise::detail::cpu

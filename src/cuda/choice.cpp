// The thresholds here are estimates from the units' peak rates. None has been measured on a GPU.
#include "cuda/choice.h"

namespace maskwise::detail::gpu {
namespace {

constexpr float kSparseBesideTensorCores = 0.01F;
constexpr float kSparseBesidePlainTiles = 0.08F;
/// With fewer keys, all tiles together cost less than one more launch.
constexpr Index kFewestSparseKeys = 512;

}  // namespace

bool uses_tensor_cores(const Problem& problem) {
  const auto fits = [](Index size) { return size > 0 && size <= kWidestTensorHead; };
  return size_of(problem.q.dtype) == 2 && fits(problem.head_size()) && fits(problem.value_size()) &&
         problem.plan->gpu->view.listed_biases.count == 0;
}

float sparse_below(const Problem& problem) {
  if (!problem.plan->gpu->may_be_scattered || problem.shape.keys < kFewestSparseKeys) return 0;
  return uses_tensor_cores(problem) ? kSparseBesideTensorCores : kSparseBesidePlainTiles;
}

Tensor aligned(const Tensor& tensor, Stream& stream) {
  const auto bits = static_cast<Index>(reinterpret_cast<std::uintptr_t>(tensor.data)) |
                    tensor.strides[0] | tensor.strides[1] | tensor.strides[2];
  const bool is_compact = tensor.shape[3] == 1 || tensor.strides[3] == size_of(tensor.dtype);
  if (tensor.elements() == 0 || (is_compact && bits % kCopyBytes == 0)) return tensor;
  // Axes that only repeat are copied once.
  Tensor distinct = tensor;
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  Tensor copy = stream.copy_of(distinct, kCopyBytes);
  copy.shape = tensor.shape;
  return copy;
}

Call make_call(const Problem& problem, Stream& stream) {
  stream.use(problem.plan->gpu->memory);
  const auto input = [&](const Tensor& tensor) {
    return uses_tensor_cores(problem) ? aligned(tensor, stream) : tensor;
  };
  Call call{.shape = problem.shape,
            .key_heads = problem.key_heads,
            .group = static_cast<int>(problem.group()),
            .q = input(problem.q),
            .k = input(problem.k),
            .v = input(problem.v),
            .sinks = problem.sinks,
            .scale = problem.scale,
            .softcap = problem.softcap,
            .keep_scale = problem.keep_scale(),
            .drops = problem.dropout > 0,
            .dropout_threshold = dropout_threshold(problem.dropout),
            .seed = problem.seed,
            .seed_halves = problem.seed_halves,
            .batch_ids = problem.batch_ids,
            .head_ids = problem.head_ids,
            .sparse_below = sparse_below(problem),
            .plan = problem.plan->gpu->view};
  // The bias that was planned may since have moved, as saved activations do.
  if (problem.plan->covers_call_bias && !problem.biases.empty()) {
    call.plan.formula.floats.items[0] = problem.biases.front();
  }
  return call;
}

}  // namespace maskwise::detail::gpu

// The thresholds here are estimates from the units' peak rates. None has been measured on a GPU.
#include "cuda/choice.h"

namespace maskwise::detail::gpu {
namespace {

constexpr float kSparseBesideTensorCores = 0.01F;
constexpr float kSparseBesidePlainTiles = 0.08F;
/// With fewer keys, all tiles together cost less than one more launch.
constexpr Index kFewestSparseKeys = 512;
/// A multiprocessor needs about this many thread blocks at once to keep the memory busy.
constexpr Index kBlocksForBandwidth = 3;
/// With fewer keys each, the splits save less than the launch that joins them costs.
constexpr Index kFewestSplitKeys = 256;
constexpr Index kMostSplits = 128;

bool only_scales(const Problem& problem) {
  const PlanView& plan = problem.plan->gpu->view;
  // The scale must stay a normal float.
  return problem.scale > 1e-30 && problem.scale < 1e30 && problem.softcap == 0 &&
         plan.anchors == nullptr && plan.biases.count + plan.listed_biases.count == 0;
}

}  // namespace

bool uses_tensor_cores(const Problem& problem, const Gpu& gpu) {
  return (problem.q.dtype != DType::kFloat32 || gpu.tf32) && problem.head_size() > 0 &&
         problem.value_size() > 0 && tile_width(problem.q, problem.v, Widths::kFew) > 0 &&
         problem.plan->gpu->view.listed_biases.count == 0;
}

float sparse_below(const Problem& problem, const Gpu& gpu) {
  if (!problem.plan->gpu->may_be_scattered || problem.shape.keys < kFewestSparseKeys) return 0;
  return uses_tensor_cores(problem, gpu) ? kSparseBesideTensorCores : kSparseBesidePlainTiles;
}

int packed_heads(const Problem& problem) {
  // Heads that see different keys would each pay for the others', and a tile reads one table.
  if (!has_pairs(problem.shape) || problem.table || problem.plan->gpu->view.grid.shape[1] > 1)
    return 1;
  int heads = 1;
  while (heads < problem.group() && problem.shape.queries * heads * 2 <= kBlockRows) heads *= 2;
  return heads;
}

int splits(const Problem& problem, const Gpu& gpu) {
  const Shape& shape = problem.shape;
  if (!has_pairs(shape) || shape.queries > kBlockRows) return 1;
  const Range seen = problem.plan->gpu->view.formula.band.keys_of_any({0, shape.queries});
  const Index most =
      std::min(overlap(seen, {0, shape.keys}).size() / kFewestSplitKeys, kMostSplits);
  if (most < 2) return 1;
  const Index blocks =
      shape.batch * problem.key_heads * divide_up(problem.group(), packed_heads(problem));
  const Index wanted = kBlocksForBandwidth * driver::multiprocessors(gpu.device) / blocks;
  return static_cast<int>(std::clamp<Index>(wanted, 1, most));
}

Tensor aligned(const Tensor& tensor, Stream& stream) {
  const Index element = size_of(tensor.dtype);
  const auto bits = static_cast<Index>(reinterpret_cast<std::uintptr_t>(tensor.data)) |
                    tensor.strides[0] | tensor.strides[1] | tensor.strides[2] |
                    (tensor.shape[3] * element);
  if (tensor.elements() == 0 || (tensor.strides[3] == element && bits % kCopyBytes == 0))
    return tensor;
  // Axes that only repeat are copied once.
  std::array<Index, 4> distinct = tensor.shape;
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.strides[axis] == 0) distinct[axis] = 1;
  }
  distinct[3] = round_up(distinct[3], kCopyBytes / element);
  Tensor copy = stream.take(tensor.dtype, distinct);
  stream.copy(tensor, copy);
  copy.shape = tensor.shape;
  return copy;
}

Call make_call(const Problem& problem, const Gpu& gpu, Stream& stream) {
  stream.use(problem.plan->gpu->memory);
  const auto input = [&](const Tensor& tensor) {
    return uses_tensor_cores(problem, gpu) ? aligned(tensor, stream) : tensor;
  };
  Call call{.shape = problem.shape,
            .key_heads = problem.key_heads,
            .group = static_cast<int>(problem.group()),
            .q = input(problem.q),
            .k = input(problem.k),
            .v = input(problem.v),
            .sinks = problem.sinks,
            .table = problem.table ? stream.take(sum_type(problem.q.dtype), problem.table.shape)
                                   : Tensor{},
            .scale = {problem.scale},
            .softcap = {problem.softcap},
            .inverse_softcap = {problem.softcap > 0 ? 1 / problem.softcap : 0},
            .keep_scale = {problem.keep_scale()},
            .only_scales = only_scales(problem),
            .caps = problem.softcap > 0,
            .drops = problem.dropout > 0,
            .dropout_threshold = dropout_threshold(problem.dropout),
            .seed = problem.seed,
            .seed_halves = problem.seed_halves,
            .batch_ids = problem.batch_ids,
            .head_ids = problem.head_ids,
            .sparse_below = sparse_below(problem, gpu),
            .plan = problem.plan->gpu->view};
  if (call.table) stream.copy(problem.table, call.table);
  // The bias that was planned may since have moved, as saved activations do.
  if (problem.plan->covers_call_bias && !problem.biases.empty()) {
    call.plan.formula.floats.items[0] = problem.biases.front();
  }
  return call;
}

}  // namespace maskwise::detail::gpu

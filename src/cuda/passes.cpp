// Gives each pass its working memory, and starts its kernels in order.
#include "cuda/backend.h"
#include "cuda/choice.h"

namespace maskwise::detail::gpu {
namespace {

/// With fewer blocks of queries, a block of keys may as well look at each.
constexpr Index kMostUnlistedBlocks = 8;

/// Where sums of a result are kept: in the result itself if it has their type.
Tensor sums_for(const Tensor& result, Stream& stream) {
  const DType dtype = sum_type(result.dtype);
  return result.dtype == dtype ? result : stream.take(dtype, result.shape, kCopyBytes);
}

Tensor zeros_for(const Tensor& result, Stream& stream) {
  const Tensor sums = sums_for(result, stream);
  stream.copy({}, sums);
  return sums;
}

/// Returns the rows' states. Sinks, and a bias that is the same for all keys, get their gradients.
const void* prepare(const Call& call, const BackwardTensors& tensors, Stream& stream) {
  const DType dtype = sum_type(call.q.dtype);
  const Index rows = call.state_grid().rows();
  const auto for_each_row = [&](bool is_needed) {
    return is_needed
               ? stream.take(dtype, {call.shape.batch, call.shape.heads, call.shape.queries, 1})
               : Tensor{};
  };
  const bool has_row_bias = tensors.bias_gradient && tensors.bias_gradient.shape[3] == 1;
  const Preparation preparation{
      .call = call,
      .out = tensors.out,
      .out_gradient = tensors.out_gradient,
      .statistics = tensors.statistics,
      .lse_gradient = tensors.lse_gradient,
      .states = dtype == DType::kFloat64 ? static_cast<void*>(stream.take<RowState<double>>(rows))
                                         : stream.take<RowState<float>>(rows),
      .row_gradients = for_each_row(has_row_bias),
      .sink_gradients = for_each_row(static_cast<bool>(tensors.sinks_gradient))};
  prepare_rows(stream, preparation);
  if (has_row_bias) sum_rows(stream, preparation.row_gradients, tensors.bias_gradient);
  if (tensors.sinks_gradient) {
    sum_rows(stream, preparation.sink_gradients,
             row_major(tensors.sinks_gradient.data, dtype, {1, call.shape.heads, 1, 1}));
  }
  return preparation.states;
}

const Viewers* viewers_of(const PlanView& plan, Stream& stream) {
  if (plan.cells == nullptr || plan.block_grid().shape[2] <= kMostUnlistedBlocks) return nullptr;
  auto* viewers = stream.take<Viewers>(plan.grid.shape[0] * plan.grid.shape[1] * plan.cell_count());
  find_viewers(stream, plan, viewers);
  return viewers;
}

}  // namespace

void forward(const Problem& problem, const ForwardTensors& tensors, const Gpu& gpu) {
  Stream stream(gpu);
  Forward pass{make_call(problem, stream), tensors.out, tensors.lse, tensors.statistics, {}};
  if (uses_tensor_cores(problem)) {
    forward_on_tensor_cores(stream, pass);
  } else {
    pass.sums = sums_for(tensors.out, stream);
    forward_plainly(stream, pass);
  }
  if (pass.call.sparse_below > 0) forward_by_rows(stream, pass);
}

void backward(const Problem& problem, const BackwardTensors& tensors, const Gpu& gpu) {
  Stream stream(gpu);
  const bool on_tensor_cores = uses_tensor_cores(problem);
  Backward pass{.call = make_call(problem, stream),
                .out_gradient =
                    on_tensor_cores ? aligned(tensors.out_gradient, stream) : tensors.out_gradient,
                .q_gradient = tensors.q_gradient,
                .k_gradient = tensors.k_gradient,
                .v_gradient = tensors.v_gradient};
  // The row kernel adds to the keys' gradients in any order, so tiles then do its work too.
  if (gpu.deterministic) pass.call.sparse_below = 0;
  const bool has_rows = pass.call.sparse_below > 0;
  pass.states = prepare(pass.call, tensors, stream);
  pass.viewers = viewers_of(pass.call.plan, stream);

  if (tensors.bias_gradient && tensors.bias_gradient.shape[3] > 1) {
    pass.bias_gradient = tensors.bias_gradient;
    if (gpu.deterministic) {
      sum_bias_gradient(stream, pass);
      pass.bias_gradient = {};
    } else {
      stream.copy({}, pass.bias_gradient);
    }
  }
  const bool keys_add_to_queries = on_tensor_cores && !gpu.deterministic;
  if (!on_tensor_cores || keys_add_to_queries) pass.q_sums = zeros_for(tensors.q_gradient, stream);
  if (!on_tensor_cores || has_rows) {
    pass.k_sums = zeros_for(tensors.k_gradient, stream);
    pass.v_sums = zeros_for(tensors.v_gradient, stream);
  }

  if (has_rows) backward_by_rows(stream, pass);
  const auto start = on_tensor_cores ? backward_on_tensor_cores : backward_plainly;
  start(stream, pass, Owner::kKeys);
  if (!keys_add_to_queries) start(stream, pass, Owner::kQueries);

  const auto round = [&](const Tensor& sums, const Tensor& gradient) {
    if (sums && sums.data != gradient.data) stream.copy(sums, gradient);
  };
  round(pass.q_sums, tensors.q_gradient);
  if (on_tensor_cores) return;
  round(pass.k_sums, tensors.k_gradient);
  round(pass.v_sums, tensors.v_gradient);
}

}  // namespace maskwise::detail::gpu

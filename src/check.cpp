// Every message names the argument, what came and what was expected.
#include "check.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "mask/inventory.h"
#include "mask/node.h"
#include "plan/gpu/plan_view.h"

namespace maskwise::detail {
namespace {

constexpr Index kMaxTokens = Index{1} << 30;
constexpr Index kMaxRows = Index{1} << 32;
constexpr Index kMaxHeadSize = 4096;

using Sizes = std::array<Index, 4>;

struct LayoutInfo {
  const char* name;
  const char* axis_names;
  int rank;
  std::array<int, 4> axes;  // Where batch, heads, tokens and head size are.
};

const LayoutInfo& info(Layout layout) {
  static constexpr std::array<LayoutInfo, 4> kLayouts = {{
      {"bhsd", "(batch, heads, tokens, head size)", 4, {0, 1, 2, 3}},
      {"bshd", "(batch, tokens, heads, head size)", 4, {0, 2, 1, 3}},
      {"sbhd", "(tokens, batch, heads, head size)", 4, {1, 2, 0, 3}},
      {"thd", "(tokens, heads, head size)", 3, {-1, 1, 0, 2}},
  }};
  return kLayouts.at(static_cast<std::size_t>(layout));
}

int device_of(const Runtime& runtime) { return runtime.gpu ? runtime.gpu->device : kHost; }

void expect_device(int device, int expected, const char* argument) {
  if (device == expected) return;
  fail("attention: ", argument, " is on ", device_text(device), ", but the call runs on ",
       device_text(expected), "; expected one device.");
}

using Named = std::pair<const char*, std::optional<ConstView>>;

void expect_devices(int expected, std::initializer_list<Named> views) {
  for (const auto& [argument, view] : views) {
    if (view) expect_device(view->device, expected, argument);
  }
}

Tensor in_layout(const ConstView& view, Layout layout, const char* argument) {
  check_view(view, argument);
  const LayoutInfo& expected = info(layout);
  if (view.rank != expected.rank) {
    fail("attention: ", argument, " has shape ", shape_text(view), "; layout '", expected.name,
         "' expects ", expected.rank, " axes, ", expected.axis_names, ".");
  }
  return arrange(view, expected.axes);
}

void expect_float(const ConstView& view, const char* argument, const char* advice = "") {
  if (is_float(view.dtype)) return;
  fail("attention: ", argument, " has dtype ", name(view.dtype),
       "; expected float32, bfloat16, float16 or float64.", advice);
}

/// Checks an array that the call writes, or that an earlier call wrote.
Tensor expect(const Tensor& tensor, const ConstView& view, DType dtype, const Sizes& sizes,
              const char* argument) {
  if (tensor.dtype != dtype) {
    fail("attention: ", argument, " has dtype ", name(tensor.dtype), "; expected ", name(dtype),
         ".");
  }
  if (tensor.shape != sizes) {
    fail("attention: ", argument, " has shape ", shape_text(view), "; expected batch size ",
         sizes[0], ", ", sizes[1], " heads, ", sizes[2], " tokens and ", sizes[3],
         " numbers for each.");
  }
  return tensor;
}

Tensor writable(const Tensor& tensor, const char* argument) {
  for (int axis = 0; axis < 4 && tensor.elements() > 0; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) {
      fail("attention: ", argument,
           " has an axis of stride 0, but every element is to be written.");
    }
  }
  return tensor;
}

void check_agreement(const Inputs& inputs, const Problem& problem, Layout layout) {
  const auto reject = [&](const auto&... cause) {
    fail("attention: ", cause..., ". q has shape ", shape_text(inputs.q), ", k ",
         shape_text(inputs.k), " and v ", shape_text(inputs.v), ", read in layout '",
         info(layout).name, "' as ", info(layout).axis_names, ".");
  };
  const Sizes& q = problem.q.shape;
  const Sizes& k = problem.k.shape;
  const Sizes& v = problem.v.shape;
  if (k[3] != q[3]) reject("k has head size ", k[3], " but q has ", q[3]);
  if (v[2] != k[2]) reject("v has ", v[2], " tokens but k has ", k[2]);
  if (v[1] != k[1]) reject("v has ", v[1], " heads but k has ", k[1]);
  if (k[1] == 0 ? q[1] != 0 : q[1] % k[1] != 0)
    reject("k has ", k[1], " heads, which does not divide q's ", q[1]);
  if (k[0] != q[0] && k[0] != 1) reject("k has batch size ", k[0], " but q has ", q[0]);
  if (v[0] != q[0] && v[0] != 1) reject("v has batch size ", v[0], " but q has ", q[0]);
  if (std::max(q[3], v[3]) > kMaxHeadSize)
    reject("head size ", std::max(q[3], v[3]), " is past the limit of ", kMaxHeadSize);
}

void read_seed(const ConstView& view, Problem& problem) {
  check_view(view, "seed");
  const Tensor seed = align_right(view);
  if (is_float(seed.dtype) || seed.elements() * size_of(seed.dtype) != 8 ||
      size_of(seed.dtype) < 4 || (seed.elements() == 2 && seed.strides[3] != 4)) {
    fail("attention: seed has dtype ", name(seed.dtype), " and shape ", shape_text(view),
         "; expected one 64-bit integer, or two neighbouring 32-bit ones.");
  }
  if (view.device == kHost) {
    std::memcpy(&problem.seed, view.data, sizeof problem.seed);
  } else {
    expect_device(view.device, problem.device, "seed");
    problem.seed_halves = static_cast<const std::uint32_t*>(view.data);
  }
}

const std::int32_t* read_ids(const std::optional<ConstView>& ids, Index count, const ConstView& q,
                             const char* argument) {
  if (!ids) return nullptr;
  check_view(*ids, argument);
  if (ids->dtype != DType::kInt32 || ids->rank != 1 || ids->shape[0] != count ||
      (count > 1 && ids->strides[0] != 1) || ids->device != q.device) {
    fail("attention: ", argument, " has dtype ", name(ids->dtype), " and shape ", shape_text(*ids),
         "; expected ", count, " neighbouring int32 numbers, on q's device.");
  }
  return static_cast<const std::int32_t*>(ids->data);
}

void read_options(const Options& options, Problem& problem) {
  const double largest = problem.q.dtype == DType::kFloat64 ? std::numeric_limits<double>::max()
                                                            : std::numeric_limits<float>::max();
  problem.scale = options.scale.value_or(
      1 / std::sqrt(static_cast<double>(std::max<Index>(problem.head_size(), 1))));
  if (!(std::abs(problem.scale) <= largest))
    fail("attention: scale is ", problem.scale, "; expected a finite number.");
  problem.softcap = options.softcap.value_or(0);
  if (options.softcap && !(problem.softcap >= 1e-30 && problem.softcap <= 1e30)) {
    fail("attention: softcap is ", problem.softcap,
         "; expected a positive number from 1e-30 to 1e30, or None.");
  }
  problem.dropout = options.dropout;
  if (!(options.dropout >= 0 && options.dropout <= 1)) {
    fail("attention: dropout is ", options.dropout, "; expected a probability from 0 to 1.");
  }
  problem.seed = options.seed;
  if (options.seed_array) read_seed(*options.seed_array, problem);
  check_runtime(options.runtime);
}

Tensor check_per_token(const ConstView& view, const Problem& problem, Layout layout,
                       const Sizes& sizes, const char* argument) {
  return expect(in_layout(view, layout, argument), view, problem.q.dtype, sizes, argument);
}

Sizes rows_with(const Problem& problem, Index last) {
  return {problem.shape.batch, problem.shape.heads, problem.shape.queries, last};
}

Tensor check_lse(const ConstView& view, const Problem& problem, const char* argument) {
  check_view(view, argument);
  if (view.rank > 3)
    fail("attention: ", argument, " has shape ", shape_text(view),
         "; expected (batch, heads, queries).");
  return expect(arrange(view, {view.rank - 3, view.rank - 2, view.rank - 1, -1}), view,
                sum_type(problem.q.dtype), rows_with(problem, 1), argument);
}

Tensor check_sums(const ConstView& view, const Problem& problem, const Sizes& sizes,
                  const char* argument) {
  check_view(view, argument);
  return expect(align_right(view), view, sum_type(problem.q.dtype), sizes, argument);
}

}  // namespace

Tensor check_table(const std::optional<ConstView>& given, const Shape& shape) {
  if (!given) fail("relative_bias: the call has no bias; expected the table there.");
  check_view(*given, "table");
  expect_float(*given, "table");
  const Tensor table = align_right(*given);
  const auto [batch, heads, queries, entries] = table.shape;
  if ((batch != 1 && batch != shape.batch) || (heads != 1 && heads != shape.heads) ||
      queries != 1 || entries % 2 == 0 || entries > std::numeric_limits<Key>::max()) {
    fail("relative_bias: table is for (batch, heads, queries, distances) = (", batch, ", ", heads,
         ", ", queries, ", ", entries, "); expected sizes that broadcast to (", shape.batch, ", ",
         shape.heads, ", 1), and an odd number of distances.");
  }
  return table;
}

void check_shape(const Shape& shape) {
  if (std::min({shape.batch, shape.heads, shape.queries, shape.keys}) < 0) {
    fail("attention: (batch, heads, queries, keys) is ", shape_text(shape),
         "; sizes can't be negative.");
  }
  const auto at_least_one = [](Index size) {
    return static_cast<double>(std::max<Index>(size, 1));
  };
  const Index tokens = std::max(shape.queries, shape.keys);
  if (tokens > kMaxTokens ||
      at_least_one(shape.batch) * at_least_one(shape.heads) * at_least_one(shape.queries) >
          kMaxRows) {
    fail("attention: (batch, heads, queries, keys) is ", shape_text(shape), ", past the limit of ",
         kMaxTokens, " tokens in a row, or of ", kMaxRows, " for batch * heads * queries.");
  }
}

void check_runtime(const Runtime& runtime) {
  if (runtime.threads < 1) fail("runtime: threads is ", runtime.threads, "; expected 1 or more.");
}

void check_mask(const MaskOrPlan& mask, const Shape& shape, const Runtime& runtime) {
  const auto* given = std::get_if<Plan>(&mask);
  if (given != nullptr && given->shape() != shape) {
    fail("attention: the plan was built for (batch, heads, queries, keys) = ",
         shape_text(given->shape()), ", but this call has ", shape_text(shape),
         ". Build a plan for these inputs, or pass the mask itself.");
  }
  std::optional<int> gpu;
  if (given == nullptr) {
    gpu = inventory_of(std::get<Mask>(mask)).gpu;
  } else if (given->data().gpu) {
    gpu = given->data().gpu->device;
  }
  if (gpu) expect_device(*gpu, device_of(runtime), given != nullptr ? "the plan" : "the mask");
}

Problem check_inputs(const Inputs& inputs, const Options& options, const MaskOrPlan& mask) {
  Problem problem;
  problem.device = device_of(options.runtime);
  expect_devices(problem.device, {{"q", inputs.q},
                                  {"k", inputs.k},
                                  {"v", inputs.v},
                                  {"bias", inputs.bias},
                                  {"sinks", inputs.sinks}});
  expect_float(inputs.q, "q");
  if (inputs.k.dtype != inputs.q.dtype || inputs.v.dtype != inputs.q.dtype) {
    fail("attention: q, k and v have dtypes ", name(inputs.q.dtype), ", ", name(inputs.k.dtype),
         " and ", name(inputs.v.dtype), "; expected one dtype for all three.");
  }
  problem.q = in_layout(inputs.q, options.layout, "q");
  problem.k = in_layout(inputs.k, options.layout, "k");
  problem.v = in_layout(inputs.v, options.layout, "v");
  check_agreement(inputs, problem, options.layout);
  problem.shape = {problem.q.shape[0], problem.q.shape[1], problem.q.shape[2], problem.k.shape[2]};
  problem.key_heads = problem.k.shape[1];
  check_shape(problem.shape);
  read_options(options, problem);
  problem.batch_ids =
      read_ids(options.dropout_batch_ids, problem.shape.batch, inputs.q, "dropout_batch_ids");
  problem.head_ids =
      read_ids(options.dropout_head_ids, problem.shape.heads, inputs.q, "dropout_head_ids");

  if (takes_table(mask)) {
    problem.table = check_table(inputs.bias, problem.shape);
  } else if (inputs.bias) {
    expect_float(*inputs.bias, "bias", " An array that says which pairs are visible goes in mask.");
    problem.biases.push_back(over_scores(*inputs.bias, problem.shape, "bias"));
  }
  if (inputs.sinks) {
    check_view(*inputs.sinks, "sinks");
    expect_float(*inputs.sinks, "sinks");
    if (inputs.sinks->rank != 1 || inputs.sinks->shape[0] != problem.shape.heads) {
      fail("attention: sinks has shape ", shape_text(*inputs.sinks), "; expected (",
           problem.shape.heads, ",), one for each query head.");
    }
    problem.sinks = align_right(*inputs.sinks);
  }
  return problem;
}

ForwardTensors check_outputs(const Problem& problem, Layout layout, const Outputs& outputs) {
  expect_devices(problem.device,
                 {{"out", outputs.out}, {"lse", outputs.lse}, {"statistics", outputs.statistics}});
  ForwardTensors tensors;
  tensors.out = writable(check_per_token(outputs.out, problem, layout,
                                         rows_with(problem, problem.value_size()), "out"),
                         "out");
  if (outputs.lse) tensors.lse = writable(check_lse(*outputs.lse, problem, "lse"), "lse");
  if (outputs.statistics) {
    tensors.statistics =
        writable(check_sums(*outputs.statistics, problem, rows_with(problem, 2), "statistics"),
                 "statistics");
  }
  return tensors;
}

BackwardTensors check_gradients(const Problem& problem, const Inputs& inputs, Layout layout,
                                const Upstream& upstream, const Gradients& gradients) {
  expect_devices(problem.device, {{"out", upstream.out},
                                  {"statistics", upstream.statistics},
                                  {"out's gradient", upstream.out_gradient},
                                  {"lse's gradient", upstream.lse_gradient},
                                  {"q's gradient", gradients.q},
                                  {"k's gradient", gradients.k},
                                  {"v's gradient", gradients.v},
                                  {"the gradient of bias", gradients.bias},
                                  {"the gradient of sinks", gradients.sinks}});
  BackwardTensors tensors;
  const Sizes out = rows_with(problem, problem.value_size());
  tensors.out = check_per_token(upstream.out, problem, layout, out, "out");
  tensors.out_gradient =
      check_per_token(upstream.out_gradient, problem, layout, out, "out's gradient");
  tensors.statistics =
      check_sums(upstream.statistics, problem, rows_with(problem, 2), "statistics");
  if (upstream.lse_gradient)
    tensors.lse_gradient = check_lse(*upstream.lse_gradient, problem, "lse's gradient");

  const auto gradient_of = [&](const Tensor& input, const View& gradient, const char* argument) {
    const Sizes sizes{problem.shape.batch, input.shape[1], input.shape[2], input.shape[3]};
    return writable(check_per_token(gradient, problem, layout, sizes, argument), argument);
  };
  tensors.q_gradient = gradient_of(problem.q, gradients.q, "q's gradient");
  tensors.k_gradient = gradient_of(problem.k, gradients.k, "k's gradient");
  tensors.v_gradient = gradient_of(problem.v, gradients.v, "v's gradient");

  const auto compact_gradient_of = [&](const std::optional<ConstView>& input,
                                       const std::optional<View>& gradient, const char* argument) {
    if (!gradient) return Tensor{};
    if (!input) fail("attention: ", argument, " is asked for, but the input was not given.");
    const Tensor tensor = check_sums(*gradient, problem, align_right(*input).shape, argument);
    if (tensor.strides != row_major(tensor.data, tensor.dtype, tensor.shape).strides) {
      fail("attention: ", argument, " is not row-major.");
    }
    return tensor.elements() > 0 ? tensor : Tensor{};
  };
  tensors.bias_gradient = compact_gradient_of(inputs.bias, gradients.bias, "the gradient of bias");
  tensors.sinks_gradient =
      compact_gradient_of(inputs.sinks, gradients.sinks, "the gradient of sinks");
  return tensors;
}

}  // namespace maskwise::detail

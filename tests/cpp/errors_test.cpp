// Bad arguments throw std::invalid_argument, name what is wrong, and leave the outputs alone.
#include <gtest/gtest.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "support/call.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

void expect_refusal(const std::string& words, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "Nothing was thrown; expected: " << words;
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find(words), std::string::npos) << message << "\nexpected: " << words;
  }
}

void expect_untouched(const Results& results, const std::string& words) {
  for (const Array& array : results.arrays()) EXPECT_TRUE(array.is_untouched()) << words;
}

struct Arguments {
  Inputs inputs;
  MaskOrPlan mask;
  Options options;
  Outputs outputs;
  Upstream upstream;
  Gradients gradients;
};

using Spoil = std::function<void(Arguments&)>;

/// Each check spoils one thing in a valid call of shape (2, 4, 5, 6).
class Errors : public testing::Test {
 protected:
  Errors() {
    call_.bias = zeros({1, 1, 5, 6});
    call_.sinks = zeros({1, 1, 1, 4});
  }

  static Array zeros(const Axes& shape, DType dtype = DType::kFloat32) {
    Array array(dtype, shape);
    array.fill([](const Axes&) { return 0; });
    return array;
  }

  void forward_refuses(const std::string& words, const Spoil& spoil) const {
    refuses(words, spoil, [](const Arguments& given) {
      forward(given.inputs, given.mask, given.options, given.outputs);
    });
  }

  void backward_refuses(const std::string& words, const Spoil& spoil) const {
    refuses(words, spoil, [](const Arguments& given) {
      backward(given.inputs, given.mask, given.options, given.upstream, given.gradients);
    });
  }

  void all_refuse(const std::string& words, const Spoil& spoil) const {
    forward_refuses(words, spoil);
    backward_refuses(words, spoil);
    refuses(words, spoil,
            [](const Arguments& given) { explain(given.inputs, given.mask, given.options); });
  }

  void mask_is_refused(const std::string& words, const Mask& mask) const {
    all_refuse(words, [&](Arguments& given) { given.mask = mask; });
    expect_refusal(words, [&] { plan(mask, call_.shape); });
  }

 private:
  void refuses(const std::string& words, const Spoil& spoil,
               const std::function<void(const Arguments&)>& action) const {
    const Results earlier = run(call_);
    const Results results(call_);
    Arguments arguments{.inputs = call_.inputs(),
                        .mask = Mask(),
                        .options = call_.options,
                        .outputs = results.outputs(call_),
                        .upstream = earlier.upstream(call_),
                        .gradients = results.gradients(call_)};
    spoil(arguments);
    expect_refusal(words, [&] { action(arguments); });
    expect_untouched(results, words);
  }

  Call call_{{.shape = {2, 4, 5, 6}, .key_heads = 2}};
};

TEST_F(Errors, BadViews) {
  all_refuse("q has elements but a null", [](Arguments& given) { given.inputs.q.data = nullptr; });
  all_refuse("k has 5 axes", [](Arguments& given) { given.inputs.k.rank = 5; });
  all_refuse("v has shape (2, 2, 6)", [](Arguments& given) { given.inputs.v.rank = 3; });
  all_refuse("q has shape (2, 4, -5, 8)", [](Arguments& given) { given.inputs.q.shape[2] = -5; });
  all_refuse("k is not aligned", [](Arguments& given) {
    given.inputs.k.data = static_cast<const char*>(given.inputs.k.data) + 1;
  });
  all_refuse("layout 'thd'", [](Arguments& given) { given.options.layout = Layout::kThd; });
  expect_refusal("at most 4 axes", [] {
    const float number = 0;
    view(&number, DType::kFloat32, {1, 1, 1, 1, 1});
  });
}

TEST_F(Errors, InputsThatDisagree) {
  all_refuse("q has dtype int32", [](Arguments& given) { given.inputs.q.dtype = DType::kInt32; });
  all_refuse("float16", [](Arguments& given) { given.inputs.v.dtype = DType::kFloat16; });
  all_refuse("k has head size 7", [](Arguments& given) { given.inputs.k.shape[3] = 7; });
  all_refuse("v has 5 tokens", [](Arguments& given) { given.inputs.v.shape[2] = 5; });
  all_refuse("v has 1 heads", [](Arguments& given) { given.inputs.v.shape[1] = 1; });
  all_refuse("k has 2 heads", [](Arguments& given) { given.inputs.q.shape[1] = 3; });
  all_refuse("k has batch size 2", [](Arguments& given) { given.inputs.q.shape[0] = 1; });
  all_refuse("head size 4097", [](Arguments& given) { given.inputs.v.shape[3] = 4097; });
}

TEST_F(Errors, BadOptions) {
  for (const double value : {-0.5, 1.5, kNaN}) {
    all_refuse("dropout is", [=](Arguments& given) { given.options.dropout = value; });
  }
  for (const double value : {kInfinity, 1e300, kNaN}) {
    all_refuse("scale is", [=](Arguments& given) { given.options.scale = value; });
  }
  for (const double value : {0.0, -1.0, kInfinity, kNaN}) {
    all_refuse("softcap is", [=](Arguments& given) { given.options.softcap = value; });
  }
  all_refuse("threads is 0", [](Arguments& given) { given.options.runtime.threads = 0; });
}

TEST_F(Errors, BadBiasOrSinks) {
  const Array wrong_shape = zeros({1, 1, 1, 3});
  const Array flags = zeros({1, 1, 5, 6}, DType::kBool);
  forward_refuses("bias has shape (3,)",
                  [&](Arguments& given) { given.inputs.bias = wrong_shape.short_view(); });
  forward_refuses("bias has dtype bool",
                  [&](Arguments& given) { given.inputs.bias = flags.view(); });
  all_refuse("sinks has shape (3,)",
             [&](Arguments& given) { given.inputs.sinks = wrong_shape.short_view(); });
}

TEST_F(Errors, BadOutputs) {
  const Array small = zeros({1, 1, 1, 3});
  forward_refuses("out has shape", [](Arguments& given) { given.outputs.out.shape[2] = 4; });
  forward_refuses("out has dtype float16",
                  [](Arguments& given) { given.outputs.out.dtype = DType::kFloat16; });
  forward_refuses("out has an axis of stride 0",
                  [](Arguments& given) { given.outputs.out.strides[1] = 0; });
  forward_refuses("lse has shape",
                  [&](Arguments& given) { given.outputs.lse = small.short_view(); });
  forward_refuses("statistics has shape",
                  [&](Arguments& given) { given.outputs.statistics = small.view(); });
}

TEST_F(Errors, BadGradients) {
  const Array small = zeros({1, 1, 1, 3});
  const Array transposed(DType::kFloat32, {1, 1, 5, 6}, {.order = {0, 1, 3, 2}});
  backward_refuses("out has shape", [](Arguments& given) { given.upstream.out.shape[3] = 7; });
  backward_refuses("out's gradient has shape",
                   [](Arguments& given) { given.upstream.out_gradient.shape[0] = 1; });
  backward_refuses("statistics has shape",
                   [&](Arguments& given) { given.upstream.statistics = small.view(); });
  backward_refuses("lse's gradient has shape",
                   [&](Arguments& given) { given.upstream.lse_gradient = small.short_view(); });
  backward_refuses("q's gradient has dtype",
                   [](Arguments& given) { given.gradients.q.dtype = DType::kBFloat16; });
  backward_refuses("k's gradient has shape",
                   [](Arguments& given) { given.gradients.k.shape[0] = 1; });
  backward_refuses("v's gradient has an axis of stride 0",
                   [](Arguments& given) { given.gradients.v.strides[2] = 0; });
  backward_refuses("bias is not row-major",
                   [&](Arguments& given) { given.gradients.bias = transposed.view(); });
  backward_refuses("sinks is asked for", [](Arguments& given) { given.inputs.sinks.reset(); });
}

TEST_F(Errors, BadMasks) {
  mask_is_refused("key_lengths[1] is 7", padding({6, 7}));
  mask_is_refused("query_lengths[0] is -1", padding({6, 6}, Indices{-1, 5}));
  mask_is_refused("key_lengths has shape (3,)", padding({1, 2, 3}));
  mask_is_refused("lengths[0] is -2", prefix({-2}));
  mask_is_refused("ids has shape (2,)", documents({0, 1}));
  mask_is_refused("key_ids", documents({0, 0, 1, 1, 1}));
  mask_is_refused("offsets[2] is 2", ragged({0, 3, 2}));
  mask_is_refused("offsets[1] is 6", ragged({0, 6}));
  mask_is_refused("key_offsets has shape (2,)", ragged({0, 2, 5}, Indices{0, 6}));
  mask_is_refused("lengths[1] is 4", ragged({0, 2, 5}, {}, Indices{2, 4}));
  mask_is_refused("offsets[1] is 9", causal() | ~(causal() & ragged({0, 9})));
  const Array floats = zeros({1, 1, 1, 2});
  mask_is_refused("key_lengths has dtype float32", padding(floats.short_view()));
  const Array keys_by_batch = zeros({1, 1, 2, 6}, DType::kBool);
  mask_is_refused("mask has shape (2, 6)", dense(keys_by_batch.short_view()));
  expect_refusal("left is -1", [] { window(-1, 0); });
  expect_refusal("right is -3", [] { window(0, -3); });
}

TEST_F(Errors, BadListsOfKeys) {
  Array indices = zeros({1, 1, 5, 2}, DType::kInt32);
  indices.set({0, 0, 3, 1}, 6);
  const Array too_few_rows = zeros({1, 1, 4, 2}, DType::kInt32);
  const Array floats = zeros({1, 1, 5, 2});
  mask_is_refused("indices[3, 1] is 6", select(indices.short_view()));
  mask_is_refused("indices has shape (4, 2)", select(too_few_rows.short_view()));
  mask_is_refused("indices has dtype float32", select(floats.short_view()));

  const std::array<std::int32_t, 2> numbers = {1, 5};
  const ConstView two = view(numbers.data(), DType::kInt32, {2});
  const ConstView one = view(numbers.data(), DType::kInt32, {1});
  const auto stored = [&](std::vector<Index> shape, std::vector<ConstView> coordinates) {
    return sparse(
        {.shape = std::move(shape), .coordinates = std::move(coordinates), .values = two});
  };
  mask_is_refused("entry 1 of the sparse mask has index 5", stored({5, 6}, {two, two}));
  mask_is_refused("one number for each entry", stored({5, 6}, {one, two}));
  mask_is_refused("coordinates for 1", stored({5, 6}, {two}));
  mask_is_refused("shape (5, 7)", stored({5, 7}, {two, two}));
}

TEST_F(Errors, BadPredicates) {
  const auto answering = [](const Array& answer, int times) {
    return predicate_by_region([=](const Region&, const RegionReader& read) {
      for (int time = 0; time < times; ++time) read(answer.view());
    });
  };
  mask_is_refused("0 answers", answering(zeros({1, 1, 1, 1}, DType::kBool), 0));
  mask_is_refused("2 answers", answering(zeros({1, 1, 1, 1}, DType::kBool), 2));
  mask_is_refused("the answer has shape", answering(zeros({1, 1, 1, 7}, DType::kBool), 1));
  mask_is_refused("the answer has dtype float32", answering(zeros({1, 1, 1, 1}), 1));
  mask_is_refused("the caller's own", predicate([](Index, Index, Index, Index) -> bool {
                    throw std::invalid_argument("the caller's own");
                  }));
}

TEST_F(Errors, BadPlans) {
  for (const Shape& shape : {Shape{1, 4, 5, 6}, {2, 2, 5, 6}, {2, 4, 6, 6}, {2, 4, 5, 5}}) {
    all_refuse("the plan was built for",
               [&](Arguments& given) { given.mask = plan(causal(), shape); });
  }
  expect_refusal("negative", [] { plan(causal(), {1, 1, -1, 1}); });
  expect_refusal("past the limit", [] { plan(causal(), {1, 1, 1, Index{1} << 40}); });
  expect_refusal("nested", [] {
    Mask mask;
    for (int level = 0; level < 1000; ++level) mask = ~(mask & causal());
  });
  expect_refusal("parts", [] {
    Mask mask = causal();
    for (int level = 0; level < 64; ++level) mask = mask | Mask(mask);
  });
}

TEST(ABuildWithoutCuda, SaysHowToGetIt) {
  if (!cuda_architectures().empty()) GTEST_SKIP() << "This build has GPU kernels.";
  try {
    plan(causal(), {1, 1, 8, 8}, {.gpu = Gpu{}});
    ADD_FAILURE() << "No error.";
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string(error.what()).find("MASKWISE_CUDA=ON"), std::string::npos);
  }
}

}  // namespace
}  // namespace maskwise::test

// The GPU's kernels, under emulation, at sizes that span several of their tiles.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "emulator/machine.h"
#include "support/effort.h"
#include "support/gpu_calls.h"
#include "support/random_calls.h"
#include "support/random_masks.h"
#include "support/reference.h"

namespace maskwise::test {
namespace {

class GpuKernels : public testing::TestWithParam<int> {
 protected:
  void check(const Dimensions& dimensions, const MaskSpec& spec, const char* kernel,
             bool tf32 = false) {
    Call call = random_call(random_, dimensions, spec);
    call.options.runtime.gpu = Gpu{.deterministic = GetParam() % 3 == 0, .tf32 = tf32};
    if (tf32) {
      for (Array* input : {&call.q, &call.k, &call.v, &call.out_gradient}) {
        input->fill([&](const Axes& at) {
          const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(input->get(at)));
          return std::bit_cast<float>(bits & ~0x1fffU);
        });
      }
    }
    const std::string name = explain(call.inputs(), call.mask(), call.options).kernel;
    EXPECT_NE(name.find(kernel), std::string::npos) << name;
    EXPECT_EQ(Reference(call).mistakes(run(call)), "") << describe(call);
  }

  DType half() { return random_.pick({DType::kBFloat16, DType::kFloat16}); }

  Random random_{static_cast<std::uint64_t>(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Seeds, GpuKernels, seeds(12));

TEST_P(GpuKernels, TensorCoresMatchReferenceAtEachWidth) {
  for (const Index width : {32, 64, 96, 128, 256}) {
    const Dimensions dimensions{.shape = {1, 2, random_.between(60, 200), random_.between(60, 200)},
                                .key_heads = random_.between(1, 2),
                                .head_size = random_.pick({width, width, width - 8, width - 27}),
                                .value_size = random_.pick<Index>({width, width, 24}),
                                .dtype = half()};
    check(dimensions, random_mask(random_, dimensions.shape, GetParam() % 2), "cuda emulated");
  }
}

TEST_P(GpuKernels, Tf32MatchesReferenceAtEachWidth) {
  for (const Index width : {32, 64, 128}) {
    const Dimensions dimensions{.shape = {1, 2, random_.between(30, 150), random_.between(60, 150)},
                                .key_heads = random_.between(1, 2),
                                .head_size = random_.pick({width, width - 4, width - 27}),
                                .value_size = random_.pick<Index>({width, 24})};
    check(dimensions, random_mask(random_, dimensions.shape, GetParam() % 2), " tf32 ", true);
  }
}

TEST_P(GpuKernels, FewQueriesShareAndSplitTheirKeys) {
  emulator::facts.multiprocessors = 108;
  const Index key_heads = random_.between(1, 2);
  const auto queries = random_.pick<Index>({1, 1, 2, 5, 17});
  const Index group = queries > 2 ? random_.between(1, 3) : random_.pick<Index>({1, 3, 8});
  const Dimensions dimensions{
      .shape = {random_.between(1, 2), key_heads * group, queries, random_.between(520, 1100)},
      .key_heads = key_heads,
      .head_size = random_.pick<Index>({8, 20, 72}),
      .dtype = GetParam() % 2 == 0 ? half() : random_float_type(random_)};
  check(dimensions, window_spec(515, 0, Align::kBottomRight), " split ");
  check(dimensions, random_mask(random_, dimensions.shape, GetParam() % 2), "cuda emulated");
  emulator::facts = {};
}

TEST_P(GpuKernels, BandsMatchReferenceWithoutAPlanner) {
  const Dimensions dimensions{.shape = {1, 1, random_.between(1, 300), random_.between(1, 300)},
                              .dtype = half()};
  const auto band = [&] {
    return window_spec(random_.between(0, 250), random_.between(0, 150),
                       random_.pick({Align::kTopLeft, Align::kBottomRight}));
  };
  const MaskSpec spec = band() & band();
  check(dimensions, spec, "cuda emulated");
  emulator::launches = 0;
  const Plan made = plan(spec.mask(), dimensions.shape, {.gpu = Gpu{}});
  EXPECT_EQ(emulator::launches, 0);
  Call call = gpu_call(dimensions, spec);
  call.bias = Array(DType::kFloat32, {1, 1, 1, dimensions.shape.keys});
  call.bias->fill([](const Axes& pair) { return std::sin(pair[3]); });
  EXPECT_EQ(Reference(call).mistakes(run(call, made)), "");
}

TEST(GpuResults, MoreHeadsThanABlockHoldsShareAKeyHead) {
  const Call call = gpu_call({.shape = {1, 71, 1, 20}, .key_heads = 1, .dtype = DType::kFloat16});
  EXPECT_EQ(Reference(call).mistakes(run(call)), "");
}

TEST(GpuResults, KeysFindTheirQueriesAmongVeryMany) {
  const Call call =
      gpu_call({.shape = {1, 1, 4300, 200}, .dtype = DType::kBFloat16},
               window_spec(9, 0, Align::kBottomRight) | window_spec(0, 70, Align::kTopLeft));
  EXPECT_EQ(Reference(call).mistakes(run(call)), "");
}

TEST_P(GpuKernels, LongWindowsMatchReference) {
  const Dimensions dimensions{.shape = {1, 1, 700, 650}, .dtype = random_float_type(random_)};
  check(dimensions,
        window_spec(random_.between(0, 200), random_.between(0, 9), Align::kBottomRight), "tiled");
}

TEST_P(GpuKernels, TilesAndRowsShareACall) {
  const Dimensions dimensions{.shape = {1, 2, 130, 900},
                              .key_heads = 1,
                              .head_size = random_.between(1, 70),
                              .dtype = GetParam() % 2 == 0 ? half() : random_float_type(random_)};
  Array first_rows(DType::kBool, {1, 1, 130, 1});
  first_rows.fill([](const Axes& pair) { return pair[2] < 40; });
  Call call = gpu_call(dimensions,
                       dense_spec(first_rows) | scattered_mask(random_, dimensions.shape, 0.002));
  call.options.dropout = 0.3;
  EXPECT_TRUE(explain(call.inputs(), call.mask(), call.options).kernel.ends_with("tiled+sparse"));
  EXPECT_EQ(Reference(call).mistakes(run(call)), "");
}

TEST(GpuResults, DeterministicGradientsDoNotDependOnTheOrderOfBlocks) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    Call call = gpu_call({.shape = {3, 2, 70, 200}, .key_heads = 1, .dtype = dtype});
    call.bias = Array(DType::kFloat32, {1, 1, 70, 200});
    call.bias->fill([](const Axes& pair) { return std::sin(pair[2] * pair[3]); });
    for (const bool deterministic : {false, true}) {
      call.options.runtime.gpu = Gpu{.deterministic = deterministic};
      const std::vector<std::uint64_t> in_order = run(call).bits();
      emulator::reverses_blocks = true;
      EXPECT_EQ(run(call).bits() == in_order, deterministic);
      emulator::reverses_blocks = false;
    }
  }
}

TEST(GpuResults, ANaNStaysInItsDocument) {
  for (const auto& [width, dtype] :
       {std::pair(Index{16}, DType::kFloat16), std::pair(Index{256}, DType::kFloat16),
        std::pair(Index{16}, DType::kFloat32)}) {
    for (const auto input : {&Call::q, &Call::k, &Call::v, &Call::out_gradient}) {
      Call call = gpu_call({.shape = {1, 1, 40, 40}, .head_size = width, .dtype = dtype});
      call.options.runtime.gpu = Gpu{.tf32 = true};
      const Mask mask = ragged({0, 10, 40});
      const Results clean = run(call, mask);
      (call.*input).set({0, 0, 3, 5}, std::nan(""));
      const Results spoilt = run(call, mask);
      for (const auto result :
           {&Results::out, &Results::q_gradient, &Results::k_gradient, &Results::v_gradient}) {
        const std::vector<double> before = (clean.*result).values();
        const std::vector<double> after = (spoilt.*result).values();
        EXPECT_TRUE(
            std::equal(before.begin() + (10 * width), before.end(), after.begin() + (10 * width)));
      }
      EXPECT_TRUE(std::isnan(spoilt.q_gradient.get({0, 0, 3, 5})));
    }
  }
}

}  // namespace
}  // namespace maskwise::test

// The emulator notices the faults that it is there for, when they are planted in the real kernels.
#include <gtest/gtest.h>

#include "emulator/instructions.h"
#include "support/gpu_calls.h"
#include "support/reference.h"

namespace maskwise::test {
namespace {

/// Leaves out each barrier and each wait of a file in turn, and counts those whose lack shows.
std::pair<int, int> noticed_of_all(const std::string& file) {
  const Call call = gpu_call({.shape = {1, 1, 150, 150}, .dtype = DType::kBFloat16}, causal_spec());
  const Reference reference(call);
  emulator::Faults faults;
  emulator::faults = &faults;
  EXPECT_EQ(reference.mistakes(run(call)), "");
  std::pair<int, int> counts;
  for (const std::string& site : std::set(faults.met)) {
    if (!site.starts_with(file)) continue;
    faults.skipped = site;
    counts.first += reference.mistakes(run(call)).empty() ? 0 : 1;
    ++counts.second;
  }
  emulator::faults = nullptr;
  return counts;
}

TEST(Emulator, NoticesEachMissingBarrierAndWaitOfTheForwardKernel) {
  EXPECT_EQ(noticed_of_all("tensor_forward.cu"), std::pair(4, 4));
}

// The other two, before its main loop, only serve the search for NaN.
TEST(Emulator, NoticesEachMissingBarrierAndWaitOfTheBackwardKernelsLoop) {
  EXPECT_EQ(noticed_of_all("tensor_backward.cu"), std::pair(3, 5));
}

TEST(EmulatorDeathTest, NoticesAReadPastSharedMemory) {
  const auto read = [] {
    std::uint32_t matrices[4];
    detail::gpu::load_matrices<false>(matrices, 16 * (detail::gpu::thread_index() + 1));
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(emulator::launch({nullptr, 1, 32, 16 * 32}, read), "out of bounds");
}

TEST(EmulatorDeathTest, NoticesAReadPastAnArray) {
#ifndef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "It takes AddressSanitizer: make test-sanitized.";
#endif
  const Call call = gpu_call({.shape = {1, 1, 20, 20}, .dtype = DType::kFloat16});
  const Results results(call);
  Inputs inputs = call.inputs();
  inputs.k.shape[2] = inputs.v.shape[2] = 21;
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(forward(inputs, Mask(), call.options, results.outputs(call)),
               "heap-buffer-overflow");
}

}  // namespace
}  // namespace maskwise::test

// A GPU that can't be trusted is found out on first use. A verdict lasts, so each test takes
// devices of its own.
#include <gtest/gtest.h>

#include "emulator/machine.h"
#include "support/gpu_calls.h"

namespace maskwise::test {
namespace {

class GpuCheck : public testing::Test {
 protected:
  void TearDown() override {
    emulator::facts = {};
    emulator::faults = nullptr;
  }

  static Gpu new_gpu() {
    static int device = 50;  // Other tests use the first few.
    return {.device = ++device};
  }

  static void expect_obstacle(const Gpu& gpu, const std::string& words) {
    const std::string obstacle = gpu_obstacle(gpu);
    EXPECT_NE(obstacle.find(words), std::string::npos) << obstacle;
    Call call = gpu_call({.shape = {1, 1, 4, 4}});
    call.options.runtime.gpu = gpu;
    const Results results(call);
    try {
      forward(call.inputs(), Mask(), call.options, results.outputs(call));
      ADD_FAILURE() << "The call ran.";
    } catch (const std::runtime_error& error) {
      EXPECT_EQ(error.what(), "attention: " + obstacle);
    }
    EXPECT_TRUE(results.out.is_untouched());
  }
};

TEST_F(GpuCheck, RunsOnceAndNeverInACapture) {
  Gpu gpu = new_gpu();
  const auto launches = [&](void* stream) {
    gpu.stream = stream;
    emulator::launches = 0;
    EXPECT_EQ(gpu_obstacle(gpu), "");
    return emulator::launches;
  };
  emulator::Graph graph;
  EXPECT_EQ(launches(&graph), 0);
  EXPECT_GT(launches(nullptr), 0);
  EXPECT_EQ(launches(nullptr), 0);
}

TEST_F(GpuCheck, CatchesAWrongKernelOfEitherPass) {
  emulator::Faults faults;
  emulator::faults = &faults;
  ASSERT_EQ(gpu_obstacle(new_gpu()), "");
  for (const auto& [file, words] : {std::pair("tensor_forward.cu", "the output of a small"),
                                    std::pair("tensor_backward.cu", "the gradient of")}) {
    faults.skipped = *std::prev(faults.met.lower_bound(std::string(file) + ";"));
    const Gpu gpu = new_gpu();
    expect_obstacle(gpu, words);
    faults.skipped = "";
    expect_obstacle(gpu, "where the CPU has");
  }
}

TEST_F(GpuCheck, NamesADriverThatIsTooOldOrMissing) {
  emulator::facts.versions = {.toolkit = 13000, .driver = 12040};
  expect_obstacle(new_gpu(), "built with CUDA 13.0, but the driver serves only CUDA 12.4");
  emulator::facts.versions.driver = 0;
  expect_obstacle(new_gpu(), "no NVIDIA driver");
}

TEST_F(GpuCheck, AcceptsAnOlderDriverOfTheSameMajorVersion) {
  emulator::facts.versions.toolkit = 12090;
  EXPECT_EQ(gpu_obstacle(new_gpu()), "");
}

TEST_F(GpuCheck, NamesAnArchitectureThatDoesNotFit) {
  emulator::facts = {.capability = 75};
  expect_obstacle(new_gpu(), "it is sm_75; expected sm_80");
  emulator::facts = {.has_kernels = false};
  expect_obstacle(new_gpu(), "CUDAARCHS");
}

TEST_F(GpuCheck, ALackOfMemoryIsNoVerdict) {
  Gpu gpu = new_gpu();
  gpu.allocate = [](std::size_t) -> std::shared_ptr<void> { throw std::bad_alloc(); };
  EXPECT_THROW(gpu_obstacle(gpu), std::bad_alloc);
  gpu.allocate = {};
  EXPECT_EQ(gpu_obstacle(gpu), "");
}

}  // namespace
}  // namespace maskwise::test

// A fixture whose tests run once for each instruction set that this machine has, and on the
// emulated GPU.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/call.h"

namespace maskwise::test {

/// Builds for other platforms, and with ThreadSanitizer, have no emulator.
inline bool has_gpu() { return cuda_architectures() == "emulated"; }

class EachSet : public testing::TestWithParam<Runtime> {
 public:
  static auto cpu_sets() { return testing::ValuesIn(cpu_runtimes()); }
  static auto sets() {
    std::vector<Runtime> runtimes = cpu_runtimes();
    if (has_gpu()) runtimes.push_back({.gpu = Gpu{}});
    return testing::ValuesIn(runtimes);
  }
  static std::string set_name(const testing::TestParamInfo<Runtime>& info) {
    return std::string(info.param.gpu ? "gpu" : name(info.param.instruction_set));
  }

 protected:
  static Call make_call(const Dimensions& dimensions) {
    Call call(dimensions);
    call.options.runtime = GetParam();
    return call;
  }

 private:
  static std::vector<Runtime> cpu_runtimes() {
    std::vector<Runtime> runtimes;
    for (const InstructionSet set : available_instruction_sets())
      runtimes.push_back({.threads = 3, .instruction_set = set});
    return runtimes;
  }
};

}  // namespace maskwise::test

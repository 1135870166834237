// A fixture whose tests run once for each instruction set that this machine has.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/call.h"

namespace maskwise::test {

class EachSet : public testing::TestWithParam<InstructionSet> {
 public:
  static auto sets() { return testing::ValuesIn(available_instruction_sets()); }
  static std::string set_name(const testing::TestParamInfo<InstructionSet>& info) {
    return std::string(name(info.param));
  }

 protected:
  static Call make_call(const Dimensions& dimensions) {
    Call call(dimensions);
    call.options.runtime.instruction_set = GetParam();
    return call;
  }
};

}  // namespace maskwise::test

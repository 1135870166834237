// Calls that run on the emulated GPU.
#pragma once

#include "support/call.h"

namespace maskwise::test {

inline Call gpu_call(const Dimensions& dimensions, const MaskSpec& spec = {}) {
  Call call(dimensions);
  call.spec = spec;
  call.options.runtime.gpu = Gpu{};
  return call;
}

/// A list of integers in the GPU's memory.
inline ConstView on_gpu(const std::vector<Index>& numbers) {
  ConstView list = view(numbers.data(), DType::kInt64, {std::ssize(numbers)});
  list.device = 0;
  return list;
}

}  // namespace maskwise::test

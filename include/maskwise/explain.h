// What a call would do, without doing it.
#pragma once

#include <maskwise/attention.h>

#include <cstdint>
#include <string>
#include <vector>

namespace maskwise {

/// What the kernels do with some pairs.
enum class Treatment : std::uint8_t {
  kSkipped,
  kSparse,   ///< The row kernel visits the visible pairs.
  kPartial,  ///< The tile kernel computes all, and discards the hidden ones.
  kFull,     ///< The tile kernel computes all, and all are visible.
};

/// One head of one batch row, shrunk to a few hundred cells each way. A cell stands for one sampled
/// query and a range of keys.
struct Picture {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<Treatment> treatment;   ///< For each cell, row-major.
  std::vector<std::uint8_t> visible;  ///< For each cell, the share that is visible: 0 to 255.
};

struct Explanation {
  std::string kernel;       ///< Device, instruction set and path, such as "cpu avx2 tiled".
  double visible = 0;       ///< The share of all query-key pairs that the mask shows.
  double computed = 0;      ///< The share that the kernels work on.
  std::string description;  ///< A few lines: the structure found, and why that kernel.
  Shape shape;
  std::vector<Picture> pictures;  ///< Up to four, if batch rows or heads differ.
};

Explanation explain(const Inputs& inputs, const MaskOrPlan& mask, const Options& options = {});

}  // namespace maskwise

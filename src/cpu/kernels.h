// What each instruction set's build of the kernels offers.
#pragma once

#include <maskwise/runtime.h>

#include <cstddef>
#include <span>

#include "cpu/block.h"
#include "plan/scanner.h"

namespace maskwise::detail::cpu {

/// Rows of sums are padded to a multiple of this many elements, which every vector width divides.
inline constexpr Index kRowPadding = 16;

/// One block, over some or all of its keys.
struct ForwardTask {
  Section section;
  Range keys;
  std::byte* part;  // If not null, the unfinished sums go here and no result is written.
  double nanoseconds;
};

/// The elements of a `ForwardTask::part`.
constexpr Index forward_part_size(Index strips, Index value_size) {
  return strips * kStripRows * (round_up(value_size, kRowPadding) + 2);
}

/// Any number of strips, which add to the gradients of `keys` only.
struct BackwardTask {
  Section section;
  Range keys;
  Range owned_keys;      // The keys whose gradients it writes, if `part` is null.
  std::byte* part;       // If not null, the sums for `keys` go here instead.
  double* sinks_part;    // Null, or a sum for each head of the group.
  Tensor bias_gradient;  // Null, or where to add; its heads count within the group.
  double nanoseconds;
};

/// The elements of a `BackwardTask::part`.
constexpr Index backward_part_size(Index keys, Index head_size, Index value_size) {
  return keys * (round_up(head_size, kRowPadding) + round_up(value_size, kRowPadding));
}

/// The kernels for one sum type.
struct Passes {
  Index vector_lanes;
  Index panel_strips;  // Forward blocks are best made of a multiple of this many strips.
  void (*forward)(const Problem&, const ForwardTensors&, const ForwardTask&);
  /// Joins the parts of one block, and writes its results.
  void (*join_forward)(const Problem&, const ForwardTensors&, std::span<const ForwardTask>);
  void (*backward)(const Problem&, const BackwardTensors&, const BackwardTask&);
  /// Adds up the parts of one slice, and writes the gradients of `keys`.
  void (*join_backward)(const Problem&, const BackwardTensors&, std::span<const BackwardTask>,
                        Range keys);
};

struct Kernels {
  Passes for_float;
  Passes for_double;
  Scanner scanner;
  /// Does `rounds` rounds of independent multiply-adds, and returns their FLOP.
  double (*spin_fma)(Index rounds);

  const Passes& passes(DType dtype) const {
    return dtype == DType::kFloat64 ? for_double : for_float;
  }
};

/// Throws if the set is not available.
const Kernels& kernels_for(InstructionSet set);

/// How many strips a block may have, for its rows to stay in the L2 cache.
constexpr Index block_strips(Index features) {
  constexpr Index kElements = 32768;
  return std::clamp<Index>(kElements / (kMaxTileLanes * std::max<Index>(features, 1)) * 4, 4,
                           kMaxBlockStrips);
}

/// Whether the row kernel can load vectors straight from a tensor's rows.
constexpr bool is_read_in_place(const Tensor& tensor, Index element_bytes, Index vector_lanes) {
  return tensor.strides[3] == element_bytes && tensor.shape[3] % vector_lanes == 0;
}

namespace scalar {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace maskwise::detail::cpu

// What each instruction set's build of the kernels offers.
#pragma once

#include <maskwise/runtime.h>

#include <cstddef>
#include <span>

#include "cpu/block.h"
#include "cpu/encoder.h"
#include "plan/scanner.h"

namespace maskwise::detail::cpu {

/// Rows of sums are padded to a multiple of this many elements, which every vector width divides.
inline constexpr Index kRowPadding = 16;

/// Any number of strips over all their keys, or one block over some of them.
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

/// The distance between rows of sums for keys. Wide rows are worked on a part at a time, and are
/// set apart so that those parts fall on all sets of the caches.
constexpr Index key_sum_stride(Index size) {
  return (divide_up(size, kRowPadding) | (size > 128 ? 1 : 0)) * kRowPadding;
}

/// The elements of a `BackwardTask::part`.
constexpr Index backward_part_size(Index keys, Index head_size, Index value_size) {
  return keys * (key_sum_stride(head_size) + key_sum_stride(value_size));
}

/// The kernels for one arithmetic.
struct Passes {
  InstructionSet set;
  Index vector_lanes;
  Index panel_strips;        // Forward blocks are best made of a multiple of this many strips.
  double multiply_add_cost;  // Of the tile kernel, as a share of that in the sum type.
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
  EncoderKernels encoder;
  Int8Unit bytes;
  /// Does `rounds` rounds of independent multiply-adds, and returns their FLOP.
  double (*spin_fma)(Index rounds);
};

/// Native bfloat16 arithmetic.
struct Bf16Kernels {
  Passes passes;
  InstructionSet vector_set;  // Whose kernels do all else.
  void (*pair_features)(const TokenLanes& from, const TokenLanes& to, Range tokens);
  /// Its parts have kCopiedOutputs outputs, and an input that `pair_features` wrote.
  void (*project)(LinearParts&);
};

// These throw if the set is not available.
const Kernels& kernels_for(InstructionSet set);
/// Null unless the set multiplies bfloat16 numbers.
const Bf16Kernels* bf16_kernels_for(InstructionSet set);
/// Depends only on shapes and dtype, so that both passes round each score alike.
const Passes& passes_for(const Problem& problem, InstructionSet set);

extern const Bf16Kernels kDotKernels;
extern const Bf16Kernels kTileKernels;
extern const Int8Unit kByteTiles;
namespace scalar {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
extern const Int8Unit kByteDots;
}  // namespace neon
namespace avx2 {
extern const Kernels kKernels;
extern const Int8Unit kByteDots;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
extern const Int8Unit kByteDots;
}  // namespace avx512

}  // namespace maskwise::detail::cpu

// A plan in a GPU's memory. Its size follows from shapes alone, so the host never waits to learn
// it.
//
// A row's keys are a formula of & and | over a few tables, each of which is linear in the size of
// the array that it came from. Most rows turn out to be one interval, and most tiles to be empty or
// full; kernels work the formula out only for the rest.
#pragma once

#include <array>
#include <cstdint>

#include "base/gpu/stream.h"
#include "plan/plan_data.h"

namespace maskwise::detail {
namespace gpu {

inline constexpr int kMostTables = 16;
inline constexpr int kMostFloatArrays = 4;  // Of each of the kinds below.

inline constexpr int kBlockRows = 64;
inline constexpr int kLeastCellShift = 6;
inline constexpr int kMostCells = 2048;  // Cells widen past 64 keys to stay so few.

/// A list with its storage inside it, so that it can be a kernel's argument.
template <class T, int kCapacity>
struct Few {
  T items[kCapacity];
  int count;

  constexpr const T* begin() const { return items; }
  constexpr const T* end() const { return items + count; }
  constexpr bool is_full() const { return count == kCapacity; }
  constexpr T& add(const T& item) { return items[count++] = item; }
};

/// The keys from `begin` to `end`, thinned by a list or by bits if it has either.
struct Stretch {
  Key begin;
  Key end;
  const Key* list;   // Sorted, with `count` entries, which may repeat.
  const Word* bits;  // `count` words, from word `first_word` of all keys.
  Key count;
  Key first_word;
  bool is_inverted;  // The list or the bits name the keys that are left out.
};

struct Table {
  RowGrid grid;
  const Index* starts;  // Of each row's stretches, which are in order. Null if each row has one.
  const Stretch* stretches;
};

/// A step of the formula, which has one current value and a stack.
struct Step {
  enum class Action : std::uint8_t {
    kPush,  // Stacks the current value, and takes the table's.
    kAnd,
    kOr,
  };
  static constexpr std::uint8_t kStacked = 0xff;

  Action action;
  std::uint8_t table;  // Or kStacked, for the value that it takes off the stack.
  bool is_negated;
};

/// ListedEntries, on the device.
struct Listed {
  RowGrid grid;
  const Index* starts;
  const Key* keys;
  const double* values;
};

struct RowSummary;

/// The floats that a plan had before a call's bias was joined to it, and what it found of them.
struct Judged {
  int count;  // They are the last of the formula's.
  RowGrid grid;
  const RowSummary* rows;
};

/// The pairs whose key, less their query, is from `low` to `high`.
struct Diagonals {
  static constexpr Key kFar = 1 << 30;  // No length is greater.

  Key low = -kFar;
  Key high = kFar;

  constexpr Range keys_of_any(Range queries) const {
    return {queries.begin + low, queries.end + high};
  }
  constexpr Range keys_of_all(Range queries) const {
    return {queries.end - 1 + low, queries.begin + high + 1};
  }
  constexpr Range queries_of_any(Range keys) const { return {keys.begin - high, keys.end - low}; }
};

/// What the rows of a plan are made from.
struct Formula {
  Diagonals band;  // Nothing outside it is shown.
  Few<Table, kMostTables> tables;
  Few<Step, 2 * kMostTables> steps;  // None for a formula that shows everything.
  /// Their sum hides the keys where it lies far below the row's largest, and is added to the rest.
  Few<Tensor, kMostFloatArrays> floats;
  Judged judged;

  /// The floats whose sum the plan's own rows judge.
  constexpr int unjudged() const { return floats.count - judged.count; }
};

struct RowSummary {
  Key begin;  // The hull of its keys.
  Key end;
  double lowest;  // The least sum of the unjudged floats that is shown.
  bool is_solid;
};

/// Of kBlockRows queries.
struct BlockSummary {
  Key begin;
  Key end;
  float density;   // The visible share of the cells that have any visible pair.
  bool is_biased;  // Whether `floats` add anything.
};

/// One bit for each of 32 cells. A cell is the pairs of a block and of 2^cell_shift keys.
struct Cells {
  Word seen;
  Word full;
};

struct PlanView {
  Key queries;
  Key keys;
  Formula formula;

  RowGrid grid;
  RowSummary* rows;  // Null, as the next three are, for a plan that is only a band.
  BlockSummary* blocks;
  Cells* cells;
  Word* bits;  // Each row's keys, if `floats` are so large that this is small beside them.
  int cell_shift = kLeastCellShift;

  Few<Tensor, kMostFloatArrays> biases;  // Added wherever a pair is visible.
  Few<Listed, kMostFloatArrays> listed_biases;
  Tensor slopes;  // These are PlannedDistances. There are none without anchors.
  RowGrid anchor_grid;
  const Index* anchors;
  const Key* ranks;
  Key ranks_step;              // From one batch row's to the next.
  const Key* query_positions;  // As in PlanData.
  const Key* key_positions;

  constexpr Index words() const { return divide_up(keys, kWordBits); }
  constexpr int cell_count() const { return ((keys - 1) >> cell_shift) + 1; }
  constexpr int cell_words() const { return (cell_count() + 31) / 32; }

  /// Numbers the blocks as `grid` numbers the rows.
  constexpr RowGrid block_grid() const {
    return {{grid.shape[0], grid.shape[1], divide_up(grid.shape[2], kBlockRows)}};
  }
  constexpr Index block_of(RowId row) const {
    return block_grid().index({row.batch, row.head, row.query / kBlockRows});
  }
};

}  // namespace gpu

struct GpuPlan {
  int device;
  gpu::PlanView view;
  bool may_be_scattered;  // Whether it has an array with a row for each query.
  std::shared_ptr<const gpu::Lasting> memory;
};

}  // namespace maskwise::detail

// Makes a mask from the names of its nodes. Python and XLA's handlers both come through here.
#pragma once

#include <maskwise/mask.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace maskwise::python {

using LeafNumbers = std::vector<std::int64_t>;
using LeafArrays = std::vector<std::optional<ConstView>>;

/// python/maskwise/_masks/leaves.py says what each kind's numbers and arrays are.
struct LeafKind {
  std::string_view name;
  std::size_t numbers;  ///< How many it takes from a flat code.
  std::size_t arrays;
  Mask (*make)(const LeafNumbers& numbers, const LeafArrays& arrays);
};

const LeafKind& leaf_kind(std::string_view name);

/// Takes an expression node by node, each operator after its operands.
class MaskBuilder {
 public:
  /// Applies the operator of that name, and returns whether there is one.
  bool join(std::string_view name);
  void push(Mask leaf) { stack_.push_back(std::move(leaf)); }
  /// With no nodes at all, the mask that shows everything.
  Mask result() { return stack_.empty() ? Mask() : pop(); }

 private:
  Mask pop();

  std::vector<Mask> stack_;
};

}  // namespace maskwise::python

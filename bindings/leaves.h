// Makes a mask's leaves from their names. Python and XLA's handlers both come through here.
#pragma once

#include <maskwise/mask.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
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

}  // namespace maskwise::python

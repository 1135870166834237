// Deals a flat code's numbers and arrays out to its leaves.
#include "xla_mask.h"

#include <sstream>
#include <string>

#include "leaves.h"

namespace maskwise::python {

Mask read_mask(std::string_view steps, std::span<const std::int64_t> numbers,
               BufferReader& arrays) {
  MaskBuilder builder;
  std::istringstream words{std::string(steps)};
  for (std::string step; words >> step;) {
    if (builder.join(step)) continue;
    const LeafKind& kind = leaf_kind(step);
    if (kind.numbers > numbers.size()) throw std::invalid_argument("mask: a number is missing.");
    const auto own_numbers = numbers.first(kind.numbers);
    numbers = numbers.subspan(kind.numbers);
    LeafArrays own_arrays(kind.arrays);
    for (auto& array : own_arrays) array = arrays.next_optional();
    builder.push(kind.make({own_numbers.begin(), own_numbers.end()}, own_arrays));
  }
  return builder.result();
}

}  // namespace maskwise::python

// Replays a mask's flat code on a stack.
#include "xla_mask.h"

#include <sstream>
#include <string>

#include "leaves.h"

namespace maskwise::python {

Mask read_mask(std::string_view steps, std::span<const std::int64_t> numbers,
               BufferReader& arrays) {
  std::vector<Mask> stack;
  const auto pop = [&] {
    Mask top = stack.at(stack.size() - 1);
    stack.pop_back();
    return top;
  };
  const auto read_leaf = [&](const LeafKind& kind) {
    if (kind.numbers > numbers.size()) throw std::invalid_argument("mask: a number is missing.");
    const auto own_numbers = numbers.first(kind.numbers);
    numbers = numbers.subspan(kind.numbers);
    LeafArrays own_arrays(kind.arrays);
    for (auto& array : own_arrays) array = arrays.next_optional();
    return kind.make({own_numbers.begin(), own_numbers.end()}, own_arrays);
  };
  std::istringstream words{std::string(steps)};
  for (std::string step; words >> step;) {
    if (step == "~") {
      stack.push_back(~pop());
    } else if (step == "&" || step == "|") {
      const Mask second = pop();
      stack.push_back(step == "&" ? pop() & second : pop() | second);
    } else {
      stack.push_back(read_leaf(leaf_kind(step)));
    }
  }
  return stack.empty() ? Mask() : pop();
}

}  // namespace maskwise::python

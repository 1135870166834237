// The table of leaves has a row for each kind, which calls its public constructor.
#include "leaves.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace maskwise::python {
namespace {

const ConstView& required(const LeafArrays& arrays, std::size_t index) {
  const std::optional<ConstView>& array = arrays.at(index);
  if (!array) throw std::invalid_argument("mask: a required array is missing.");
  return *array;
}

Align align(std::int64_t number) { return number != 0 ? Align::kBottomRight : Align::kTopLeft; }

std::optional<std::int64_t> reach(std::int64_t distance) {
  return distance < 0 ? std::nullopt : std::optional(distance);
}

/// The coordinates along each axis, and then the values.
Mask from_entries(const LeafNumbers& shape, const LeafArrays& arrays) {
  SparseArray array{.shape = shape, .coordinates = {}, .values = required(arrays, shape.size())};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    array.coordinates.push_back(required(arrays, axis));
  }
  return sparse(std::move(array));
}

/// A predicate's answers, [B, H, Lq, bytes], with key j in bit j % 8 of byte j / 8.
Mask from_bits(const ConstView& bits) {
  if (bits.device != kHost) {
    throw std::invalid_argument(
        "predicate: with JAX it runs on the CPU only. On a GPU, pass its answers as a bool array.");
  }
  return predicate_by_region([bits](const Region& region, const RegionReader& read) {
    auto [first, size] = region;
    for (int axis = 0; axis < 3; ++axis) {
      if (bits.shape[axis] > 1) continue;
      first[axis] = 0;
      size[axis] = 1;
    }
    const std::int64_t rows = size[0] * size[1] * size[2];
    std::vector<std::uint8_t> answers(rows * size[3]);
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto* bytes = static_cast<const std::uint8_t*>(bits.data) +
                          ((first[0] + (row / (size[1] * size[2]))) * bits.strides[0]) +
                          ((first[1] + (row / size[2] % size[1])) * bits.strides[1]) +
                          ((first[2] + (row % size[2])) * bits.strides[2]);
      std::uint8_t* answer = answers.data() + (row * size[3]);
      for (std::int64_t key = first[3], end = key + size[3]; key < end; ++key) {
        *answer++ = (bytes[key >> 3] >> (key & 7)) & 1;
      }
    }
    read(view(answers.data(), DType::kBool, {size[0], size[1], size[2], size[3]}));
  });
}

Mask from_grid(const LeafNumbers& numbers, const LeafArrays& /*arrays*/) {
  const auto axes = [&](std::size_t at) {
    return std::vector{numbers.at(at), numbers.at(at + 1), numbers.at(at + 2)};
  };
  return neighborhood(axes(0), axes(3), axes(6), numbers.at(9) != 0 ? Edges::kClip : Edges::kShift,
                      numbers.at(10));
}

constexpr auto kLeafKinds = std::to_array<LeafKind>({
    {"window", 3, 0,
     [](auto& n, auto&) { return window(reach(n.at(0)), reach(n.at(1)), align(n.at(2))); }},
    {"prefix", 0, 1, [](auto&, auto& a) { return prefix(required(a, 0)); }},
    {"padding", 0, 2, [](auto&, auto& a) { return padding(required(a, 0), a.at(1)); }},
    {"documents", 0, 2, [](auto&, auto& a) { return documents(required(a, 0), a.at(1)); }},
    {"ragged", 0, 4,
     [](auto&, auto& a) { return ragged(required(a, 0), a.at(1), a.at(2), a.at(3)); }},
    {"tree", 0, 1, [](auto&, auto& a) { return tree(required(a, 0)); }},
    {"dense", 0, 1, [](auto&, auto& a) { return dense(required(a, 0)); }},
    {"select", 0, 1, [](auto&, auto& a) { return select(required(a, 0)); }},
    {"dense_blocks", 2, 1,
     [](auto& n, auto& a) { return dense(required(a, 0), {n.at(0), n.at(1)}); }},
    {"select_blocks", 2, 1,
     [](auto& n, auto& a) { return select(required(a, 0), {n.at(0), n.at(1)}); }},
    {"neighborhood", 11, 0, from_grid},
    {"distances", 1, 0, [](auto& n, auto&) { return relative_bias(align(n.at(0))); }},
    {"sparse", 2, 3, from_entries},  // XLA brings only matrices.
    {"predicate", 0, 1, [](auto&, auto& a) { return from_bits(required(a, 0)); }},
    {"alibi", 1, 1, [](auto& n, auto& a) { return alibi(required(a, 0), align(n.at(0))); }},
});

}  // namespace

const LeafKind& leaf_kind(std::string_view name) {
  const auto found = std::ranges::find(kLeafKinds, name, &LeafKind::name) - kLeafKinds.begin();
  if (found == std::ssize(kLeafKinds)) {
    throw std::invalid_argument("mask: this version has no leaf '" + std::string(name) + "'.");
  }
  return kLeafKinds[found];
}

bool MaskBuilder::join(std::string_view name) {
  if (name != "&" && name != "|" && name != "~") return false;
  const Mask last = pop();
  if (name == "~") {
    push(~last);
  } else {
    push(name == "&" ? pop() & last : pop() | last);
  }
  return true;
}

Mask MaskBuilder::pop() {
  Mask top = std::move(stack_.at(stack_.size() - 1));
  stack_.pop_back();
  return top;
}

}  // namespace maskwise::python

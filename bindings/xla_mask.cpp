// Replays a mask's steps on a stack.
#include "xla_mask.h"

#include <sstream>
#include <string>

namespace maskwise::python {
namespace {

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

class MaskReader {
 public:
  MaskReader(std::span<const std::int64_t> numbers, BufferReader& arrays)
      : numbers_(numbers.begin(), numbers.end()), arrays_(arrays) {}

  Mask read(std::string_view steps) {
    std::istringstream words{std::string(steps)};
    for (std::string step; words >> step;) stack_.push_back(apply(step));
    return stack_.empty() ? Mask() : pop();
  }

 private:
  // Arguments are evaluated in no fixed order, so all but one are read before each call.
  Mask apply(const std::string& step) {
    if (step == "~") return ~pop();
    if (step == "&" || step == "|") {
      const Mask second = pop();
      return step == "&" ? pop() & second : pop() | second;
    }
    if (step == "window") {
      const auto left = reach();
      const auto right = reach();
      return window(left, right, number() != 0 ? Align::kBottomRight : Align::kTopLeft);
    }
    const ConstView first = arrays_.next();
    if (step == "prefix") return prefix(first);
    if (step == "dense") return dense(first);
    if (step == "select") return select(first);
    if (step == "predicate") return from_bits(first);
    if (step == "padding") return padding(first, indices());
    if (step == "documents") return documents(first, indices());
    if (step == "sparse") {
      return sparse({{number(), number()}, {first, arrays_.next()}, arrays_.next()});
    }
    if (step == "ragged") {
      const auto key_offsets = indices();
      const auto lengths = indices();
      return ragged(first, key_offsets, lengths, indices());
    }
    throw std::invalid_argument("mask: JAX inputs can't have a step '" + step + "'.");
  }

  Mask pop() {
    Mask top = stack_.at(stack_.size() - 1);
    stack_.pop_back();
    return top;
  }

  std::int64_t number() { return numbers_.at(numbers_read_++); }

  std::optional<std::int64_t> reach() {
    const std::int64_t distance = number();
    return distance < 0 ? std::nullopt : std::optional(distance);
  }

  std::optional<Indices> indices() {
    const std::optional<View> array = arrays_.next_optional();
    return array ? std::optional<Indices>(*array) : std::nullopt;
  }

  std::vector<std::int64_t> numbers_;
  std::size_t numbers_read_ = 0;
  BufferReader& arrays_;
  std::vector<Mask> stack_;
};

}  // namespace

Mask read_mask(std::string_view steps, std::span<const std::int64_t> numbers,
               BufferReader& arrays) {
  return MaskReader(numbers, arrays).read(steps);
}

}  // namespace maskwise::python

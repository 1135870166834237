// The mask constructors and operators. What needs the call's shape is checked when planning.
#include <maskwise/mask.h>

#include "base/dtype.h"
#include "base/error.h"
#include "mask/node.h"

namespace maskwise {
namespace detail {
namespace {

constexpr int kMaxDepth = 200;  // Planning recurses over the expression.

template <class Kind>
Mask make(Kind kind, int depth = 1) {
  if (depth > kMaxDepth) {
    fail("mask: &, | and ~ are nested more than ", kMaxDepth, " deep. Pass it as an array.");
  }
  return Mask(std::make_shared<const MaskNode>(MaskNode{std::move(kind), depth}));
}

int depth(const Mask& mask) { return mask.node() != nullptr ? mask.node()->depth : 1; }

template <class Chain>
Mask join(const Mask& a, const Mask& b) {
  Chain joined;
  int deepest = 0;
  for (const Mask* side : {&a, &b}) {
    if (const auto* chain = as<Chain>(*side)) {
      joined.operands.insert(joined.operands.end(), chain->operands.begin(), chain->operands.end());
      deepest = std::max(deepest, depth(*side) - 1);
    } else {
      joined.operands.push_back(*side);
      deepest = std::max(deepest, depth(*side));
    }
  }
  return make(std::move(joined), deepest + 1);
}

Index reach(std::optional<Index> distance, const char* side) {
  if (distance && *distance < 0) {
    fail("window: ", side, " is ", *distance, "; expected 0 or more, or None for no bound.");
  }
  return std::min(distance.value_or(kUnbounded), kUnbounded);
}

}  // namespace

std::vector<Mask> conjuncts(const Mask& mask) {
  if (const auto* all = as<All>(mask)) return all->operands;
  return mask.node() != nullptr ? std::vector{mask} : std::vector<Mask>{};
}

SplitMask split_floats(const Mask& mask) {
  SplitMask split;
  for (const Mask& conjunct : conjuncts(mask)) {
    const auto* dense = as<Dense>(conjunct);
    const auto* sparse = as<SparseArray>(conjunct);
    if ((dense != nullptr && is_float(dense->array.dtype)) ||
        (sparse != nullptr && is_float(sparse->values.dtype))) {
      split.floats.push_back(conjunct);
    } else {
      split.rest = split.rest.node() == nullptr ? conjunct : split.rest & conjunct;
    }
  }
  return split;
}

}  // namespace detail

using detail::Division;
using detail::make;

Mask causal(Align align) { return window(std::nullopt, 0, align); }

Mask window(std::optional<std::int64_t> left, std::optional<std::int64_t> right, Align align) {
  return make(detail::Band{detail::reach(left, "left"), detail::reach(right, "right"), align});
}

Mask prefix(Indices lengths) { return make(detail::Prefix{std::move(lengths)}); }

Mask alibi(const ConstView& slopes, Align align) { return make(detail::Alibi{slopes, align}); }

Mask padding(Indices key_lengths, std::optional<Indices> query_lengths) {
  return make<Division>(detail::Padding{std::move(key_lengths), std::move(query_lengths)});
}

Mask documents(Indices ids, std::optional<Indices> key_ids) {
  return make<Division>(detail::Documents{std::move(ids), std::move(key_ids)});
}

Mask ragged(Indices offsets, std::optional<Indices> key_offsets, std::optional<Indices> lengths,
            std::optional<Indices> key_lengths) {
  return make<Division>(detail::Ragged{std::move(offsets), std::move(key_offsets),
                                       std::move(lengths), std::move(key_lengths)});
}

Mask dense(const ConstView& array) { return make(detail::Dense{array}); }

Mask sparse(SparseArray array) { return make(std::move(array)); }

Mask select(const ConstView& indices) { return make(detail::Select{indices}); }

Mask predicate_by_region(std::function<void(const Region&, const RegionReader&)> answer) {
  if (!answer) detail::fail("predicate: the function is empty.");
  return make(detail::Predicate{std::move(answer)});
}

Mask predicate(std::function<bool(std::int64_t, std::int64_t, std::int64_t, std::int64_t)> shows) {
  if (!shows) detail::fail("predicate: the function is empty.");
  return predicate_by_region(
      [shows = std::move(shows)](const Region& region, const RegionReader& read) {
        const auto& [first, size] = region;
        std::vector<std::uint8_t> answers;
        answers.reserve(size[0] * size[1] * size[2] * size[3]);
        for (std::int64_t row = 0; row < size[0] * size[1] * size[2]; ++row) {
          const std::int64_t batch = first[0] + (row / (size[1] * size[2]));
          const std::int64_t head = first[1] + (row / size[2] % size[1]);
          const std::int64_t query = first[2] + (row % size[2]);
          for (std::int64_t key = first[3]; key < first[3] + size[3]; ++key) {
            answers.push_back(shows(batch, head, query, key) ? 1 : 0);
          }
        }
        read(view(answers.data(), DType::kBool, {size[0], size[1], size[2], size[3]}));
      });
}

Mask operator&(const Mask& a, const Mask& b) { return detail::join<detail::All>(a, b); }

Mask operator|(const Mask& a, const Mask& b) { return detail::join<detail::Any>(a, b); }

Mask operator~(const Mask& a) {
  if (const auto* negation = detail::as<detail::Not>(a)) return negation->operand;
  return make(detail::Not{a}, detail::depth(a) + 1);
}

}  // namespace maskwise

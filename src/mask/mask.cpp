// The mask constructors and operators. What needs the call's shape is checked when planning.
#include <maskwise/mask.h>
#include <maskwise/pairs.h>

#include <limits>

#include "base/dtype.h"
#include "base/error.h"
#include "mask/grid.h"
#include "mask/node.h"

namespace maskwise {
namespace detail {
namespace {

constexpr int kMaxDepth = 200;       // Evaluating a row recurses over the expression.
constexpr int kMaxLeaves = 1 << 24;  // `m = m | m` doubles them, at no cost until planning.

template <class Kind>
Mask make(Kind kind, Index entries = 0, int depth = 1, int leaves = 1) {
  if (depth > kMaxDepth) {
    fail("mask: &, | and ~ are nested more than ", kMaxDepth, " deep. Pass it as an array.");
  }
  if (leaves > kMaxLeaves) {
    fail("mask: it has more than ", kMaxLeaves, " parts. Pass it as an array.");
  }
  auto node = std::make_shared<MaskNode>();
  node->value = std::move(kind);
  node->depth = depth;
  node->leaves = leaves;
  node->entries = entries;
  return Mask(std::move(node));
}

int depth(const Mask& mask) { return mask.node() != nullptr ? mask.node()->depth : 1; }

int leaves(const Mask& mask) { return mask.node() != nullptr ? mask.node()->leaves : 1; }

template <class Chain>
Mask join(const Mask& a, const Mask& b) {
  const auto depth_in_chain = [](const Mask& mask) {
    return depth(mask) + (is_one_of<Chain>(mask) ? 0 : 1);
  };
  return make(Chain{{a, b}}, std::max(entries_of(a), entries_of(b)),
              std::max(depth_in_chain(a), depth_in_chain(b)), leaves(a) + leaves(b));
}

/// The view has not been checked yet.
Index stored_entries(const ConstView& view) {
  double entries = 1;
  for (int axis = 0; axis < std::min(view.rank, kMaxRank); ++axis) {
    if (view.strides[axis] != 0) entries *= static_cast<double>(view.shape[axis]);
  }
  return static_cast<Index>(std::clamp(entries, 1.0, 0x1p62));
}

Index reach(std::optional<Index> distance, const char* side) {
  if (distance && *distance < 0) {
    fail("window: ", side, " is ", *distance, "; expected 0 or more, or None for no bound.");
  }
  return std::min(distance.value_or(kUnbounded), kUnbounded);
}

template <class Picks>
Mask in_blocks(const Picks& picks, BlockSize size, const char* name) {
  if (std::min(size.queries, size.keys) < 1) {
    fail(name, ": block_size is (", size.queries, ", ", size.keys, "); expected 1 or more.");
  }
  return make(Blocks{picks, {std::min(size.queries, kUnbounded), std::min(size.keys, kUnbounded)}});
}

}  // namespace

MaskNode::~MaskNode() {
  if (leaves <= 8) return;
  // A tall tree would overflow the stack, so the outermost destructor lets all nodes go in turn.
  thread_local std::vector<Mask>* waiting = nullptr;
  std::vector<Mask> own;
  if (waiting == nullptr) waiting = &own;
  for (const Mask& child : children_of(*this)) waiting->push_back(child);
  value = Band{};
  if (waiting != &own) return;
  while (!own.empty()) {
    const Mask last = std::move(own.back());
    own.pop_back();
  }
  waiting = nullptr;
}

std::span<const Mask> children_of(const MaskNode& node) {
  if (const auto* negation = std::get_if<Not>(&node.value)) return {&negation->operand, 1};
  if (const auto* all = std::get_if<All>(&node.value)) return all->halves;
  if (const auto* any = std::get_if<Any>(&node.value)) return any->halves;
  return {};
}

std::vector<Mask> conjuncts(const Mask& mask) {
  if (const auto* all = as<All>(mask)) return operands_of(*all);
  return mask.node() != nullptr ? std::vector{mask} : std::vector<Mask>{};
}

bool takes_table(const MaskOrPlan& mask) {
  if (const auto* plan = std::get_if<Plan>(&mask)) return takes_table(*plan);
  bool found = false;
  for_each_part({&std::get<Mask>(mask), 1}, is_one_of<All>, [&](const Mask& part) {
    found = found || (is_one_of<Distances>(part) && !as<Distances>(part)->slopes);
  });
  return found;
}

SplitMask split_floats(const Mask& mask) {
  const auto is_float_array = [](const Mask& part) {
    const auto* dense = as<Dense>(part);
    const auto* sparse = as<SparseArray>(part);
    return (dense != nullptr && is_float(dense->array.dtype)) ||
           (sparse != nullptr && is_float(sparse->values.dtype));
  };
  SplitMask split;
  for_each_part({&mask, 1}, is_one_of<All>, [&](const Mask& part) {
    if (is_float_array(part)) split.floats.push_back(part);
  });
  if (split.floats.empty()) return {{}, mask};
  for_each_part({&mask, 1}, is_one_of<All>, [&](const Mask& part) {
    if (!is_float_array(part)) split.rest = split.rest.node() == nullptr ? part : split.rest & part;
  });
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

Mask alibi(const ConstView& slopes, Align align) { return make(detail::Distances{slopes, align}); }

Mask relative_bias(Align align) { return make(detail::Distances{std::nullopt, align}); }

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

Mask tree(Indices parents) { return make(detail::Tree{std::move(parents)}); }

Mask dense(const ConstView& array) {
  return make(detail::Dense{array}, detail::stored_entries(array));
}

Mask sparse(SparseArray array) { return make(std::move(array)); }

Mask select(const ConstView& indices) { return make(detail::Select{indices}); }

Mask dense(const ConstView& array, BlockSize size) {
  if (size.queries == 1 && size.keys == 1) return dense(array);
  if (detail::is_float(array.dtype)) {
    detail::fail("dense: mask has dtype ", detail::name(array.dtype),
                 "; with a block_size, expected bool or integers.");
  }
  return detail::in_blocks(detail::Dense{array}, size, "dense");
}

Mask select(const ConstView& indices, BlockSize size) {
  return detail::in_blocks(detail::Select{indices}, size, "select");
}

Mask neighborhood(const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& size,
                  const std::vector<std::int64_t>& dilation, Edges edges, std::int64_t start) {
  return make(detail::make_grid(shape, size, dilation, edges, start));
}

Mask predicate_by_region(std::function<void(const Region&, const RegionReader&)> answer,
                         std::function<void(const PairList&, const RegionReader&)> answer_list) {
  if (!answer) detail::fail("predicate: the function is empty.");
  return make(detail::Predicate{std::move(answer), std::move(answer_list)},
              std::numeric_limits<std::int64_t>::max());
}

Mask predicate(std::function<bool(std::int64_t, std::int64_t, std::int64_t, std::int64_t)> shows) {
  if (!shows) detail::fail("predicate: the function is empty.");
  // Both ways of asking go to one function, which may have state.
  const auto shared = std::make_shared<decltype(shows)>(std::move(shows));
  return predicate_by_region(
      [shared](const Region& region, const RegionReader& read) {
        const auto& [first, size] = region;
        std::vector<std::uint8_t> answers;
        answers.reserve(size[0] * size[1] * size[2] * size[3]);
        for (std::int64_t row = 0; row < size[0] * size[1] * size[2]; ++row) {
          const std::int64_t batch = first[0] + (row / (size[1] * size[2]));
          const std::int64_t head = first[1] + (row / size[2] % size[1]);
          const std::int64_t query = first[2] + (row % size[2]);
          for (std::int64_t key = first[3]; key < first[3] + size[3]; ++key) {
            answers.push_back((*shared)(batch, head, query, key) ? 1 : 0);
          }
        }
        read(view(answers.data(), DType::kBool, {size[0], size[1], size[2], size[3]}));
      },
      [shared](const PairList& pairs, const RegionReader& read) {
        const auto& [batches, heads, queries, keys] = pairs;
        std::vector<std::uint8_t> answers(keys.size());
        for (std::size_t pair = 0; pair < keys.size(); ++pair) {
          answers[pair] = (*shared)(batches[pair], heads[pair], queries[pair], keys[pair]) ? 1 : 0;
        }
        read(view(answers.data(), DType::kBool, {std::ssize(answers)}));
      });
}

Mask operator&(const Mask& a, const Mask& b) { return detail::join<detail::All>(a, b); }

Mask operator|(const Mask& a, const Mask& b) { return detail::join<detail::Any>(a, b); }

Mask operator~(const Mask& a) {
  if (const auto* negation = detail::as<detail::Not>(a)) return negation->operand;
  return make(detail::Not{a}, detail::entries_of(a), detail::depth(a) + 1, detail::leaves(a));
}

}  // namespace maskwise

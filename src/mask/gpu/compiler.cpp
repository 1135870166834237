// Mirrors the host's binder.cpp, with a kernel's work in place of each term.
#include "mask/gpu/compiler.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "mask/arguments.h"
#include "mask/blocks.h"
#include "mask/division.h"
#include "mask/grid.h"
#include "plan/gpu/transfer.h"

namespace maskwise::detail::gpu {
namespace {

using enum Step::Action;

/// Steps that leave one value, and the stack that they need beside it.
struct Code {
  std::vector<Step> steps;
  int stack = 0;
};

/// The operand that needs most stack goes first, while the stack is empty.
Code chain(std::vector<Code> operands, Step::Action action) {
  std::ranges::stable_sort(operands, std::greater{}, [](const Code& code) {
    return std::pair(code.stack, code.steps.size());
  });
  Code all = operands.front();
  for (const Code& code : std::span(operands).subspan(1)) {
    all.steps.insert(all.steps.end(), code.steps.begin(), code.steps.end());
    if (code.steps.size() == 1) {
      all.steps.back().action = action;
    } else {
      all.steps.push_back({action, Step::kStacked, false});
      all.stack = std::max(all.stack, code.stack + 1);
    }
  }
  return all;
}

/// What a node inherits from the nodes around it. Negations sink to the tables.
struct Context {
  std::uint8_t scope = 0;
  bool negated = false;
  bool is_nested = false;
  Mask tree{};  // If it is one, positions are its depths. The host can read its parents.
};

class Compiler {
 public:
  Compiler(const PlanRequest& request, Stream& stream, PlanView& plan)
      : request_(request), shape_(request.shape), stream_(stream), plan_(plan) {
    result.structure.scopes.add({});
  }

  Compiled result;

  /// The & of the masks. It has no steps if it shows everything.
  Code all_of(std::span<const Mask> masks, Context context) {
    std::vector<Code> operands;
    if (std::ranges::any_of(masks, as<Division>)) {
      context.scope = add_scope(masks, context.scope);
      operands.push_back(add_rule({.kind = Rule::Kind::kSequence}, context));
    }
    for (const Mask& mask : masks) {
      const auto* found = as<Tree>(mask);
      if (found == nullptr) continue;
      context.tree = tree(on_host(found->parents, parents_of(*found, shape_)));
      operands.push_back(add_host_table(context.tree, context));
    }
    for (const Mask& mask : masks) {
      if (mask.node() == nullptr) continue;
      Code code =
          std::visit([&](const auto& node) { return compile(node, context); }, mask.node()->value);
      if (!code.steps.empty()) operands.push_back(std::move(code));
    }
    if (!operands.empty()) return chain(std::move(operands), context.negated ? kOr : kAnd);
    if (!context.is_nested) return {};
    return add_rule({.kind = Rule::Kind::kBand, .band = {kUnbounded, kUnbounded, Align::kTopLeft}},
                    context);
  }

 private:
  bool checks(int device) const { return device == kHost && !request_.runtime.clamps_indices; }

  Numbers numbers_of(const std::optional<IndexArray>& array) {
    if (!array || array->size() == 0) return {};
    const Tensor tensor = stream_.resident(array->tensor(), array->device());
    return {tensor.data, tensor.strides[0], tensor.strides[3], static_cast<Key>(tensor.shape[3]),
            tensor.dtype};
  }

  TokenLabels labels_of(const Side& side) {
    const auto is_checked = [&](const auto& array) { return !array || checks(array->device()); };
    if (is_checked(side.ids) && is_checked(side.offsets) && is_checked(side.lengths)) {
      for (Index batch = 0; batch < (side.varies_by_batch() ? shape_.batch : 1); ++batch) {
        label_tokens(side, batch, false);
      }
    }
    return {static_cast<Key>(side.tokens), numbers_of(side.ids), numbers_of(side.offsets),
            numbers_of(side.lengths)};
  }

  std::uint8_t add_scope(std::span<const Mask> masks, std::uint8_t outer) {
    Structure& structure = result.structure;
    Scope scope = structure.scopes.items[outer];
    bool has_ids = false;
    for (const Mask& mask : masks) {
      const auto* division = as<Division>(mask);
      if (division == nullptr) continue;
      const Sides sides = sides_of(*division, shape_);
      const bool are_alike = sides.are_alike && shape_.queries == shape_.keys;
      const int index = structure.divisions.count++;
      auto& labels = structure.divisions.sides[index];
      labels[kQueries] = labels_of(sides.queries);
      labels[kKeys] = are_alike ? labels[kQueries] : labels_of(sides.keys);
      unlike_divisions_ |= are_alike ? 0 : 1U << index;
      scope.divisions |= 1U << index;
      scope.varies_by_batch = scope.varies_by_batch || sides.varies_by_batch();
      has_ids = has_ids || sides.keys.ids;
      vary({sides.varies_by_batch(), false, sides.varies_by_query()});
    }
    if (has_ids || std::popcount(scope.divisions) > 1) {
      const Index batches = scope.varies_by_batch ? shape_.batch : 1;
      scope.sorted[kQueries] = stream_.take<Key>(batches * (shape_.queries + 1));
      scope.sorted[kKeys] = (scope.divisions & unlike_divisions_) == 0
                                ? scope.sorted[kQueries]
                                : stream_.take<Key>(batches * (shape_.keys + 1));
      sort_tokens(stream_, structure.divisions, scope, batches);
    }
    structure.scopes.add(scope);
    return static_cast<std::uint8_t>(structure.scopes.count - 1);
  }

  void vary(std::array<bool, 3> axes) { result.axes = result.axes | Axes{axes}; }

  Code add_table(const Table& table, const Context& context) {
    plan_.formula.tables.add(table);
    return {{{kPush, static_cast<std::uint8_t>(plan_.formula.tables.count - 1), context.negated}}};
  }

  Code add_rule(Rule rule, const Context& context) {
    rule.scope = context.scope;
    result.structure.rules.add(rule);
    return rule.kind == Rule::Kind::kAnchor ? Code{} : add_table({}, context);
  }

  Plan plan_on_host(const Mask& mask) const {
    return detail::make_plan(mask, {shape_, {}, false, request_.runtime, request_.scanner});
  }

  /// For a tree, whose spans depend on its parents, and a grid, which has no array to read.
  Code add_host_table(const Mask& mask, const Context& context) {
    const Plan planned = plan_on_host(mask);
    result.may_be_scattered = result.may_be_scattered || shape_.queries > 1;
    return add_table(upload_rows(planned.data(), stream_), context);
  }

  /// `array` is what the indices were checked as.
  Indices on_host(const Indices& indices, const IndexArray& array) {
    if (array.device() == kHost) return indices;
    if (stream_.is_capturing()) {
      fail("tree: it is planned on the CPU, and a CUDA graph can't wait for arrays on the GPU. ",
           "Make a Plan before the capture, or keep its arrays on the CPU.");
    }
    ConstView view = view_of(indices);
    view.data = stream_.fetch(array.tensor(), fetched_.emplace_back());
    view.device = kHost;
    return view;
  }

  /// An array that the kernels of attention will read.
  Tensor lasting(const Tensor& array, int device) {
    return request_.owns_biases && device != kHost ? stream_.copy_of(array)
                                                   : stream_.resident(array, device);
  }

  Code compile(const Band& band, const Context& context) {
    if (is_one_of<Tree>(context.tree)) {
      return add_host_table(context.tree & window(band.left, band.right), context);
    }
    vary({false, false, true});
    if (context.is_nested || context.scope != 0)
      return add_rule({.kind = Rule::Kind::kBand, .band = band}, context);
    Diagonals& all = plan_.formula.band;
    const Range of_first = band.positions({0, 0, shape_.queries, shape_.keys});
    all.low = static_cast<Key>(std::clamp<Index>(of_first.begin, all.low, Diagonals::kFar));
    all.high = static_cast<Key>(std::clamp<Index>(of_first.end - 1, -Diagonals::kFar, all.high));
    return {};
  }

  Code compile(const Prefix& prefix, const Context& context) {
    const IndexArray lengths = lengths_of(prefix, shape_);
    if (is_one_of<Tree>(context.tree)) {
      return add_host_table(context.tree & maskwise::prefix(on_host(prefix.lengths, lengths)),
                            context);
    }
    if (checks(lengths.device())) check_prefix_entries(lengths);
    vary({lengths.varies_by_batch(), false, false});
    return add_rule({.kind = Rule::Kind::kPrefix, .lengths = numbers_of(lengths)}, context);
  }

  Code compile(const Distances& distances, const Context& context) {
    const bool is_alone = !context.is_nested && !std::exchange(has_distances_, true);
    const Tensor slopes = slopes_of(distances, shape_, is_alone);
    if (distances.slopes) plan_.slopes = lasting(slopes, distances.slopes->device);
    vary({false, false, true});
    if (is_one_of<Tree>(context.tree)) {
      const Plan planned = plan_on_host(context.tree & relative_bias());
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a relative bias has them.
      upload(planned.data().distances.value(), stream_, plan_);
      return {};
    }
    if (const Scope& scope = result.structure.scopes.items[context.scope];
        scope.sorted[kKeys] != nullptr) {
      plan_.ranks_step = scope.varies_by_batch ? plan_.keys : 0;
      plan_.ranks = rank_keys(stream_, result.structure.divisions, scope,
                              scope.varies_by_batch ? shape_.batch : 1, plan_.keys);
    }
    return add_rule({.kind = Rule::Kind::kAnchor, .band = {0, 0, distances.align}}, context);
  }

  Code compile(const detail::Grid& grid, const Context& context) {
    check_fit(grid, shape_, !context.is_nested && context.scope == 0);
    const auto node = std::make_shared<MaskNode>();
    node->value = grid;
    // Joined to nothing, so that the host doesn't take it to stand alone.
    return add_host_table(Mask(node) | maskwise::prefix({0}), context);
  }

  Code compile(const Blocks& blocks, const Context& context) {
    const auto* select = std::get_if<Select>(&blocks.picks);
    const int device =
        (select != nullptr ? select->indices : std::get<Dense>(blocks.picks).array).device;
    const Tensor picks = stream_.resident(picks_of(blocks, shape_, checks(device)), device);
    const auto keys = static_cast<Key>(shape_in(blocks.size, shape_).keys);
    result.may_be_scattered = true;
    const Table small = select != nullptr ? scan_selection(stream_, picks, keys)
                                          : scan_array(stream_, picks, keys, {});
    return add_table(
        widen_blocks(stream_, small, select != nullptr ? std::max<Index>(picks.shape[3], 1) : 0,
                     blocks.size, shape_),
        context);
  }

  Code compile(const Dense& dense, const Context& context) {
    const Tensor array = over_scores(dense.array, shape_, "mask");
    result.may_be_scattered = result.may_be_scattered || (array.shape[2] > 1 && array.shape[3] > 1);
    if (is_float(array.dtype) && !context.is_nested) {
      plan_.formula.floats.add(lasting(array, dense.array.device));
      return {};
    }
    // Another branch may show a pair that this array hides, and there it must add nothing.
    const bool adds = is_float(array.dtype) && !context.negated;
    const Tensor shown = adds ? plan_.biases.add(stream_.take(array.dtype, array.shape)) : Tensor{};
    return add_table(
        scan_array(stream_, stream_.resident(array, dense.array.device), plan_.keys, shown),
        context);
  }

  Code compile(const Select& select, const Context& context) {
    const Tensor indices = indices_of(select, shape_);
    if (checks(select.indices.device)) check_index_entries(select, indices, shape_.keys);
    result.may_be_scattered = true;
    return add_table(
        scan_selection(stream_, stream_.resident(indices, select.indices.device), plan_.keys),
        context);
  }

  Code compile(const Not& negation, const Context& context) {
    return all_of(conjuncts(negation.operand),
                  {context.scope, !context.negated, true, context.tree});
  }

  Code compile(const Any& any, const Context& context) {
    std::vector<Code> operands;
    for (const Mask& mask : operands_of(any)) {
      operands.push_back(
          all_of(conjuncts(mask), {context.scope, context.negated, true, context.tree}));
    }
    return chain(std::move(operands), context.negated ? kAnd : kOr);
  }

  /// `all_of` takes chains, divisions and trees itself, and the host plans the other two.
  template <class Kind>
    requires std::is_same_v<Kind, All> || std::is_same_v<Kind, Division> ||
             std::is_same_v<Kind, Tree> || std::is_same_v<Kind, Predicate> ||
             std::is_same_v<Kind, SparseArray>
  static Code compile(const Kind& /*node*/, const Context& /*context*/) {
    return {};
  }

  const PlanRequest& request_;
  Shape shape_;
  Stream& stream_;
  PlanView& plan_;
  unsigned unlike_divisions_ = 0;  // Those that label queries and keys differently.
  bool has_distances_ = false;
  std::deque<std::vector<std::byte>> fetched_;
};

}  // namespace

Compiled compile(const Mask& mask, const PlanRequest& request, Stream& stream, PlanView& plan) {
  Compiler compiler(request, stream, plan);
  for (const Step& step : compiler.all_of(conjuncts(mask), {}).steps) plan.formula.steps.add(step);
  return compiler.result;
}

}  // namespace maskwise::detail::gpu

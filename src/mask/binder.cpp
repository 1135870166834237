// What each kind of mask node means for one row.
#include "mask/binder.h"

#include <functional>

#include "base/parallel.h"
#include "mask/arguments.h"
#include "mask/bias_copy.h"
#include "mask/blocks.h"
#include "mask/forest.h"
#include "mask/grid.h"
#include "mask/predicate.h"
#include "mask/select.h"
#include "mask/sequences.h"
#include "mask/sparse_array.h"

namespace maskwise::detail {
namespace {

using SharedSequences = std::shared_ptr<Sequences>;
using SharedForest = std::shared_ptr<Forest>;

/// A mask that depends only on where a query stands in its sequence. `append(row, place, spans)`
/// states it.
template <class Append>
class PlaceTerm final : public Term {
 public:
  PlaceTerm(SharedSequences sequences, Axes axes, Append append)
      : Term(axes | Axes{sequences->varies_by_batch(), false, sequences->varies_by_query()}),
        sequences_(std::move(sequences)),
        append_(std::move(append)) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    spans.clear();
    if (const auto place = sequences_->locate(row)) append_(row, *place, spans);
  }

 private:
  SharedSequences sequences_;
  Append append_;
};

template <class Append>
TermPointer place_term(const SharedSequences& sequences, Axes axes, Append append) {
  return std::make_unique<PlaceTerm<Append>>(sequences, axes, std::move(append));
}

/// A mask that depends on where a query stands in its tree. `find(forest, row, spans)` states it.
template <class Find>
class TreeTerm final : public Term {
 public:
  TreeTerm(SharedForest forest, Axes axes, Find find)
      : Term(axes | Axes{forest->varies_by_batch(), false, true}),
        forest_(std::move(forest)),
        find_(std::move(find)) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    std::invoke(find_, *forest_, row, spans);
  }

 private:
  SharedForest forest_;
  Find find_;
};

template <class Find>
TermPointer tree_term(const SharedForest& forest, Axes axes, Find find) {
  return std::make_unique<TreeTerm<Find>>(forest, axes, std::move(find));
}

/// What a node inherits from the nodes around it.
struct Context {
  SharedSequences sequences;
  bool negated = false;
  bool is_nested = false;  // Under | or ~.
  SharedForest forest{};   // If not null, positions are its depths.
};

/// Shows the keys at `positions(row, place)` in the query's sequence, or among its ancestors. Other
/// keys in between are left for the & that made the sequences, or holds the tree, to hide.
template <class Positions>
TermPointer positions_term(const Context& context, Axes axes, Positions positions) {
  if (context.forest) {
    return tree_term(context.forest, axes,
                     [positions](Forest& forest, RowId row, std::vector<Span>& spans) {
                       const Range keys = forest.keys_at(row, positions(row, forest.locate(row)));
                       spans.assign(keys.empty() ? 0 : 1, make_span(keys));
                     });
  }
  Sequences& all = *context.sequences;
  return place_term(context.sequences, axes,
                    [positions, &all](RowId row, const Place& place, std::vector<Span>& spans) {
                      const Range keys = all.keys_at(place, positions(row, place));
                      if (!keys.empty()) spans.push_back(make_span(keys));
                    });
}

/// A chain of & or of | whose operands are being bound.
struct OpenChain {
  enum class Kind : std::uint8_t { kAll, kNotAll, kAny };

  Kind kind;
  Context context;
  std::vector<Mask> operands;
  Conjunction all;
  std::vector<TermPointer> any{};
  std::size_t next = 0;
  bool has_outer_rows = false;  // Whether `all` has what the chains around it show.
};

/// It keeps its own stack, because a predicate may need most of a small thread's.
class Binder {
  using enum OpenChain::Kind;

 public:
  Binder(const Planning& planning, SpanAlgebra& algebra, PlanData& plan)
      : planning_(planning), algebra_(algebra), plan_(plan) {}

  std::vector<ScannedArray> bind_whole(const Mask& mask, Conjunction& whole) {
    open_all(kAll, mask, {std::make_shared<Sequences>(std::vector<Sides>{}, planning_)},
             std::move(whole));
    for (Ticker ticker; open_.size() > 1 || !is_complete(); ticker.tick(1024)) {
      is_complete() ? close() : bind_next();
    }
    whole = std::move(open_.back().all);
    return std::move(nested_floats_);
  }

 private:
  const Context& context() const { return open_.back().context; }
  bool is_complete() const { return open_.back().next == open_.back().operands.size(); }
  void add(TermPointer term) {
    OpenChain& chain = open_.back();
    chain.kind == kAny ? chain.any.push_back(std::move(term)) : chain.all.add(std::move(term));
  }

  void open_all(OpenChain::Kind kind, const Mask& mask, Context context, Conjunction all) {
    std::vector<Mask> operands = conjuncts(mask);
    if (!std::ranges::is_sorted(operands, {}, entries_of)) {
      std::ranges::stable_sort(operands, {}, entries_of);
    }
    if (std::ranges::any_of(operands, as<Division>)) {
      std::vector<Sides> divisions = context.sequences->divisions();
      for (const Mask& operand : operands) {
        const auto* division = as<Division>(operand);
        if (division != nullptr) divisions.push_back(sides_of(*division, planning_.shape));
      }
      context.sequences = std::make_shared<Sequences>(std::move(divisions), planning_);
      all.add(place_term(
          context.sequences, {},
          [&sequences = *context.sequences](RowId, const Place& place, std::vector<Span>& spans) {
            sequences.append_keys(place, spans);
          }));
    }
    for (const Mask& operand : operands) {
      if (!is_one_of<Tree>(operand)) continue;
      context.forest = std::make_shared<Forest>(*as<Tree>(operand), planning_);
      all.add(tree_term(context.forest, {}, &Forest::find_keys));
    }
    open_.push_back({kind, std::move(context), std::move(operands), std::move(all)});
  }

  void bind_next() {
    OpenChain& chain = open_.back();
    const Mask& mask = chain.operands[chain.next++];
    if (chain.kind == kAny) {
      open_all(kAll, mask, chain.context, {planning_.shape, algebra_});
    } else if (mask.node() != nullptr) {
      std::visit([&](const auto& node) { bind(node); }, mask.node()->value);
    }
  }

  void close() {
    OpenChain& chain = open_.back();
    TermPointer term =
        chain.kind == kAny ? any_term(std::move(chain.any), algebra_) : chain.all.take_term();
    if (chain.kind == kNotAll) term = not_term(std::move(term), algebra_);
    open_.pop_back();
    add(std::move(term));
  }

  /// What the open chains of & show so far. Elsewhere, the next operand may show anything.
  const RowTable& shown_rows() {
    SharedRows outer = open_.front().all.rows();
    for (OpenChain& chain : std::span(open_).subspan(1)) {
      if (chain.all.empty()) continue;
      if (!std::exchange(chain.has_outer_rows, true)) chain.all.add(table_term(outer));
      outer = chain.all.rows();
    }
    return *outer;
  }

  Axes shown_axes() const {
    Axes axes;
    for (const OpenChain& chain : open_) axes = axes | chain.all.axes();
    return axes;
  }

  void bind(const Not& negation) {
    open_all(kNotAll, negation.operand,
             {context().sequences, !context().negated, true, context().forest},
             {planning_.shape, algebra_});
  }

  void bind(const Any& any) {
    Context nested = context();
    nested.is_nested = true;
    open_.push_back({kAny, std::move(nested), operands_of(any), {planning_.shape, algebra_}});
  }

  /// `open_all` has dealt with these.
  static void bind(const All& /*all*/) {}
  static void bind(const Division& /*division*/) {}
  static void bind(const Tree& /*tree*/) {}

  void bind(const Band& band) {
    add(positions_term(context(), {false, false, true},
                       [band](RowId, const Place& place) { return band.positions(place); }));
  }

  void bind(const Prefix& prefix) {
    const IndexArray lengths = lengths_of(prefix, planning_.shape);
    if (!planning_.runtime.clamps_indices) check_prefix_entries(lengths);
    add(positions_term(
        context(), {lengths.varies_by_batch(), false, false},
        [lengths](RowId row, const Place&) { return Range{0, lengths.at(row.batch)}; }));
  }

  void bind(const Grid& grid) {
    check_fit(grid, planning_.shape,
              !context().is_nested && context().sequences->divisions().empty());
    add(grid_term(grid, planning_.sets));
  }

  void bind(const Blocks& blocks) { add(blocks_term(blocks, planning_)); }

  void bind(const Distances& distances) {
    const Shape& shape = planning_.shape;
    const Tensor slopes = slopes_of(distances, shape, !context().is_nested && !plan_.distances);
    PlannedDistances& planned = plan_.distances.emplace();
    planned.is_table = !distances.slopes;
    if (!has_pairs(shape)) return;
    if (slopes) planned.slopes = copy_entries(slopes);
    Sequences& sequences = *context().sequences;
    Forest* forest = context().forest.get();
    const bool by_batch =
        forest != nullptr ? forest->varies_by_batch() : sequences.varies_by_batch();
    planned.grid = Axes{by_batch, false, true}.grid(shape);
    Ticker ticker;
    for (RowId row{}; planned.grid.holds(row); planned.grid.advance(row), ticker.tick()) {
      const auto place = forest != nullptr ? forest->locate(row) : sequences.locate(row);
      const Index first = place && forest == nullptr ? sequences.keys_at(*place, {0, 1}).begin : 0;
      planned.anchors.push_back(place ? first + aligned_position(*place, distances.align) : 0);
      if (row.query > 0) continue;
      forest != nullptr ? forest->append_ranks(planned.ranks)
                        : sequences.append_ranks(planned.ranks);
    }
    for (Index index = 0; index < std::ssize(planned.ranks); ++index) {
      if (planned.ranks[index] != index % shape.keys) return;
    }
    planned.ranks = {};
  }

  void bind(const Dense& dense) {
    const Tensor array = over_scores(dense.array, planning_.shape, "mask");
    const bool narrows = is_worth_narrowing(array, shown_axes().grid(planning_.shape));
    add_scanned(scan_shown(array, narrows ? &shown_rows() : nullptr, Top::kOfRow, planning_));
  }

  void bind(const SparseArray& array) { add_scanned(scan_sparse(array, planning_)); }

  void bind(const Select& select) { add(table_term(scan_selection(select, planning_))); }

  void bind(const Predicate& predicate) {
    if (!has_pairs(planning_.shape)) return;
    add(table_term(scan_predicate(predicate, shown_rows(), planning_)));
  }

  void add_scanned(ScannedArray scanned) {
    add(table_term(std::move(scanned.rows)));
    if (!context().negated && std::ranges::any_of(scanned.levels, &Levels::nonzero_above)) {
      nested_floats_.push_back(std::move(scanned));
    }
  }

  const Planning& planning_;
  SpanAlgebra& algebra_;
  PlanData& plan_;
  std::vector<OpenChain> open_;  // The outermost first.
  std::vector<ScannedArray> nested_floats_;
};

}  // namespace

std::vector<ScannedArray> bind_mask(const Mask& mask, Conjunction& whole, const Planning& planning,
                                    SpanAlgebra& algebra, PlanData& plan) {
  if (mask.node() == nullptr) return {};
  return Binder(planning, algebra, plan).bind_whole(mask, whole);
}

}  // namespace maskwise::detail

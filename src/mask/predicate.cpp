// Asks a predicate about regions of bounded size, or about lists of pairs where few of a region's
// matter, and scans its answers.
#include "mask/predicate.h"

#include "base/error.h"
#include "base/parallel.h"
#include "mask/wanted.h"

namespace maskwise::detail {
namespace {

/// Enough pairs to outweigh a call into Python, and few enough that 64-bit temporaries stay small.
constexpr Index kRegionPairs = Index{1} << 19;
constexpr Index kListPairs = kRegionPairs / kListedKeyCost;

/// Calls `use(answers)` with a tensor whose expanded axes have size 1.
template <class Answer, class Question, class Use>
void ask(const Answer& answer, const Question& question, const Shape& shape, const Use& use) {
  int answers = 0;
  answer(question, [&](const ConstView& view) {
    if (view.dtype != DType::kBool) {
      fail("predicate: the answer has dtype ", name(view.dtype), "; expected bool.");
    }
    if (++answers == 1) use(over_scores(view, shape, "the answer"));
  });
  if (answers != 1) fail("predicate: it gave ", answers, " answers for one region; expected 1.");
}

Shape shape_of(const Region& region) {
  return {region.size[0], region.size[1], region.size[2], region.size[3]};
}

/// Has size 1 along the axes that the predicate ignores.
RowGrid find_grid(const Predicate& predicate, const Shape& shape) {
  RowGrid grid{{shape.batch, shape.heads, shape.queries}};
  Region corner{{}, {1, 1, 1, 1}};
  for (int axis = 0; axis < 3; ++axis) corner.size[axis] = std::min<Index>(grid.shape[axis], 2);
  ask(predicate.for_region, corner, shape_of(corner), [&](const Tensor& answers) {
    for (int axis = 0; axis < 3; ++axis) {
      if (answers.shape[axis] == 1) grid.shape[axis] = 1;
    }
  });
  return grid;
}

class Interview {
 public:
  Interview(const Predicate& predicate, const RowTable& shown, const Planning& planning)
      : predicate_(predicate),
        planning_(planning),
        grid_(find_grid(predicate, planning.shape)),
        by_row_(shown, grid_, planning.sets),
        by_query_(shown, {{1, 1, grid_.shape[2]}}, planning.sets) {}

  RowTable run() {
    table_.shape = grid_.shape;
    for (Range rows; rows.end < grid_.rows();) {
      const Region region = next_region(grid_.id(rows.end));
      rows = {rows.end, rows.end + (region.size[0] * region.size[1] * region.size[2])};
      Index wanted = 0;
      for (Index row = rows.begin; row < rows.end; ++row) wanted += by_row_[grid_.id(row)].count;
      if (predicate_.for_list && kListedKeyCost * wanted < rows.size() * region.size[3]) {
        for (Index row = rows.begin; row < rows.end; ++row) list_row(grid_.id(row));
      } else {
        ask_about_list();
        ask_about(region);
      }
    }
    ask_about_list();
    return std::move(table_);
  }

 private:
  /// The rows from `row` on that are asked about together: some queries, or some whole heads, or
  /// some whole batch rows.
  Region next_region(RowId row) const {
    const auto [batches, heads, queries] = grid_.shape;
    Range keys;
    Index count = 0;
    for (; row.query + count < queries; ++count) {
      const Range wider = hull(keys, by_query_[{0, 0, row.query + count}].keys);
      if (count > 0 && (count + 1) * std::max<Index>(wider.size(), 1) > kRegionPairs) break;
      keys = wider;
    }
    if (keys.empty()) keys = {0, 1};
    Region region{{row.batch, row.head, row.query, keys.begin}, {1, 1, count, keys.size()}};
    if (count < queries) return region;
    const Index fitting = std::max<Index>(kRegionPairs / (queries * keys.size()), 1);
    region.size[1] = std::min(fitting, heads - row.head);
    if (region.size[1] == heads) region.size[0] = std::min(fitting / heads, batches - row.batch);
    return region;
  }

  void ask_about(const Region& region) {
    allow_interruption();
    ask(predicate_.for_region, region, shape_of(region), [&](Tensor answers) {
      std::copy_n(region.size.begin(), 3, answers.shape.begin());
      const Range keys{region.first[3], region.first[3] + region.size[3]};
      append_rows(scan_array(answers, keys, planning_).rows, 0, table_);
    });
  }

  void list_row(RowId row) {
    by_row_.list(row, keys_);
    pairs_[0].insert(pairs_[0].end(), keys_.size(), row.batch);
    pairs_[1].insert(pairs_[1].end(), keys_.size(), row.head);
    pairs_[2].insert(pairs_[2].end(), keys_.size(), row.query);
    pairs_[3].insert(pairs_[3].end(), keys_.begin(), keys_.end());
    row_ends_.push_back(std::ssize(pairs_[3]));
    if (row_ends_.back() >= kListPairs || std::ssize(row_ends_) >= kListPairs) ask_about_list();
  }

  void ask_about_list() {
    allow_interruption();
    if (pairs_[3].empty()) {
      add_listed_rows({});
    } else {
      ask(predicate_.for_list, pairs_, {1, 1, 1, std::ssize(pairs_[3])},
          [&](const Tensor& answers) { add_listed_rows(answers.row(0, 0, 0)); });
    }
    for (std::vector<Index>& indices : pairs_) indices.clear();
    row_ends_.clear();
  }

  void add_listed_rows(const Row& answers) {
    for (Index begin = 0; const Index end : row_ends_) {
      keys_.clear();
      for (Index pair = begin; pair < end; ++pair) {
        if (answers.at<std::uint8_t>(pair) != 0) keys_.push_back(static_cast<Key>(pairs_[3][pair]));
      }
      if (std::ssize(keys_) == end - begin) {
        table_.spans.push_back(make_span({0, planning_.shape.keys}));
      } else {
        append_list(keys_, planning_.sets, table_.spans);
      }
      table_.end_row();
      begin = end;
    }
  }

  const Predicate& predicate_;
  const Planning& planning_;
  RowGrid grid_;
  Wanted by_row_;
  Wanted by_query_;  // In any batch row and head.
  RowTable table_;
  PairList pairs_;               // Of the rows that wait for their answers,
  std::vector<Index> row_ends_;  // and where each of those ends.
  std::vector<Key> keys_;
};

}  // namespace

RowTable scan_predicate(const Predicate& predicate, const RowTable& shown,
                        const Planning& planning) {
  return Interview(predicate, shown, planning).run();
}

}  // namespace maskwise::detail

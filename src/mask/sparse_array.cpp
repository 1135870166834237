// Sorts a sparse array's entries into rows, and finds the keys that each shows.
#include "mask/sparse_array.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/parallel.h"
#include "mask/index_array.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The entries in the order that they were given.
class Entries {
 public:
  Entries(const SparseArray& array, const Shape& scores) : rank_(std::ssize(array.shape)) {
    if (rank_ < 2 || rank_ > kMaxRank || std::ssize(array.coordinates) != rank_) {
      fail("attention: the sparse mask has ", rank_, " axes, and coordinates for ",
           array.coordinates.size(), "; expected 2 to 4 axes.");
    }
    ConstView outline{.rank = static_cast<int>(rank_)};
    std::ranges::copy(array.shape, outline.shape.begin());
    check_broadcast(outline, scores, "mask");
    shape_ = align_right(outline).shape;
    values_ = list_of(array.values, array.values);
    for (Index axis = 0; axis < rank_; ++axis) {
      if (is_float(array.coordinates[axis].dtype)) {
        fail("attention: the sparse mask has float coordinates; expected integers.");
      }
      coordinates_[kMaxRank - rank_ + axis] = list_of(array.coordinates[axis], array.values);
    }
  }

  Index size() const { return values_.size; }
  Index columns() const { return shape_[3]; }
  RowGrid grid() const { return {{shape_[0], shape_[1], shape_[2]}}; }

  Index row(Index entry) const {
    return grid().index({coordinate(0, entry), coordinate(1, entry), coordinate(2, entry)});
  }
  Key key(Index entry) const { return static_cast<Key>(coordinate(3, entry)); }
  double value(Index entry) const {
    return is_float(values_.dtype) ? values_.get<double>(entry)
                                   : static_cast<double>(values_.integer(entry));
  }

 private:
  static Row list_of(const ConstView& view, const ConstView& values) {
    check_view(view, "the sparse mask");
    if (view.rank != 1 || view.shape[0] != values.shape[0]) {
      fail("attention: the sparse mask has values of shape ", shape_text(values),
           " and a list of shape ", shape_text(view), "; expected one number for each entry.");
    }
    return align_right(view).row(0, 0, 0);
  }

  Index coordinate(Index axis, Index entry) const {
    if (axis < kMaxRank - rank_) return 0;
    const Index index = coordinates_[axis].integer(entry);
    if (index < 0 || index >= shape_[axis]) {
      fail("attention: entry ", entry, " of the sparse mask has index ", index, " on axis ",
           axis - (kMaxRank - rank_), ", whose size is ", shape_[axis], ".");
    }
    return index;
  }

  Index rank_;
  std::array<Index, 4> shape_{};
  std::array<Row, 4> coordinates_;
  Row values_;
};

ListedEntries sort_into_rows(const Entries& entries) {
  ListedEntries listed{entries.grid(), {}, {}, {}};
  std::vector<Index> next(listed.rows() + 1);
  Ticker ticker;
  for (Index entry = 0; entry < entries.size(); ++entry, ticker.tick()) {
    ++next[entries.row(entry) + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<std::pair<Key, double>> pairs(entries.size());
  for (Index entry = 0; entry < entries.size(); ++entry, ticker.tick()) {
    pairs[next[entries.row(entry)]++] = {entries.key(entry), entries.value(entry)};
  }

  listed.keys.reserve(pairs.size());
  listed.values.reserve(pairs.size());
  listed.starts.push_back(0);
  const auto key_of = &std::pair<Key, double>::first;
  for (Index row = 0, begin = 0; row < listed.rows(); begin = next[row++]) {
    const auto own = std::span(pairs).subspan(begin, next[row] - begin);
    if (!std::ranges::is_sorted(own, {}, key_of))
      std::ranges::stable_sort(own, ticker.less(), key_of);
    ticker.tick(4 * (1 + std::ssize(own)));
    for (const auto& [key, value] : own) {
      if (std::ssize(listed.keys) > listed.starts.back() && listed.keys.back() == key) {
        listed.values.back() += value;
      } else {
        listed.keys.push_back(key);
        listed.values.push_back(value);
      }
    }
    listed.starts.push_back(std::ssize(listed.keys));
  }
  return listed;
}

/// Making a mask of 0 and -inf sparse keeps just the pairs that it hides.
void refuse_if_inside_out(const std::vector<double>& values) {
  if (values.empty() || !std::ranges::all_of(values, [](double x) { return x <= -kHidingDepth; })) {
    return;
  }
  fail("attention: the sparse mask stores only values that hide a pair, such as ", values[0],
       ", but it is the stored entries that are visible.\nTo hide those and show the rest, store ",
       "True there and pass ~dense(mask).");
}

/// One column stands for all keys, and is no larger as a dense array.
ScannedArray scan_column(const ListedEntries& listed, bool is_bias, const Planning& planning) {
  auto storage = std::make_shared<const Buffer>(listed.rows() * sizeof(double));
  auto* column = reinterpret_cast<double*>(storage->data());
  for (Index row = 0; row < listed.rows(); ++row) {
    const Index first = listed.starts[row];
    const bool is_shown = first < listed.starts[row + 1] && (is_bias || listed.values[first] != 0);
    column[row] = -kInfinity;
    if (is_shown) column[row] = is_bias ? listed.values[first] : 0;
  }
  const auto [batches, heads, queries] = listed.shape;
  ScannedArray scanned =
      scan_array(row_major(storage->data(), DType::kFloat64, {batches, heads, queries, 1}),
                 {0, planning.shape.keys}, planning);
  scanned.entries.storage = std::move(storage);
  return scanned;
}

}  // namespace

ScannedArray scan_sparse(const SparseArray& array, const Planning& planning) {
  const Entries entries(array, planning.shape);
  auto listed = std::make_shared<ListedEntries>(sort_into_rows(entries));
  const bool is_bias = is_float(array.values.dtype);
  if (is_bias) refuse_if_inside_out(listed->values);
  if (entries.columns() != planning.shape.keys) return scan_column(*listed, is_bias, planning);
  std::vector<Levels> levels(is_bias ? listed->rows() : 0, {0, kInfinity, -kInfinity, false});

  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Word> bits;
    std::vector<Key> keys;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index first = listed->starts[row];
      const Index count = listed->starts[row + 1] - first;
      if (is_bias && count > 0) {
        bits.resize(divide_up(count, kWordBits));
        levels[row] = planning.scanner.mark_near_top(
            row_over(std::span(listed->values).subspan(first, count)), kHidingDepth, bits.data());
      }
      keys.clear();
      for (Index entry = 0; entry < count; ++entry) {
        if (is_bias ? is_set(bits, entry) : listed->values[first + entry] != 0) {
          keys.push_back(listed->keys[first + entry]);
        }
      }
      append_list(keys, sets, table.spans);
      table.end_row();
    }
  };
  const Index per_row = std::ssize(listed->keys) / std::max<Index>(listed->rows(), 1);
  RowTable rows = build_rows(*listed, static_cast<double>(40 + (3 * per_row)), planning, fill);
  return {{.listed = std::move(listed)}, std::move(rows), std::move(levels)};
}

}  // namespace maskwise::detail

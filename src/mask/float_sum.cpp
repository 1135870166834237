// Applies the rule by which a very negative entry hides its pair.
#include "mask/float_sum.h"

#include <limits>

#include "plan/float_entries.h"

namespace maskwise::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// How far apart the entries that a row shows lie. NaN if its top is +inf.
double spread(const Levels& levels) { return std::max(levels.top - levels.lowest_above, 0.0); }

bool hides_nothing(const RowTable& rows, Index keys) {
  return std::ssize(rows.spans) == rows.rows() &&
         std::ranges::count(rows.spans, make_span({0, keys})) == rows.rows();
}

/// Entries that a sparse array doesn't store are -inf.
void add_entries(const Bias& entries, RowId row, std::span<const Key> keys,
                 std::vector<double>& sums) {
  const auto add = [&](const auto& value_at) {
    for (std::size_t index = 0; index < keys.size(); ++index) {
      sums[index] = add_entry(sums[index], value_at(keys[index]));
    }
  };
  if (entries.values) {
    const Row values = entries.values.row(row.batch, row.head, row.query);
    add([&](Key key) { return values.get<double>(key); });
    return;
  }
  const ListedEntries& listed = *entries.listed;
  Range rest = listed.find(row, {keys.front(), keys.back() + 1});
  add([&](Key key) {
    while (!rest.empty() && listed.keys[rest.begin] < key) ++rest.begin;
    return !rest.empty() && listed.keys[rest.begin] == key ? listed.values[rest.begin] : -kInfinity;
  });
}

}  // namespace

FloatSum::FloatSum(std::vector<ScannedArray> arrays, const Planning& planning, SpanAlgebra& algebra)
    : planning_(planning), algebra_(algebra) {
  double widest = 0;
  for (ScannedArray& array : arrays) {
    const ScannedArray& scanned = addends_.emplace_back(Addend{std::move(array)}).scanned;
    hides_nothing_ = hides_nothing_ && hides_nothing(scanned.rows, planning.shape.keys);
    widest += spread(std::ranges::max(scanned.levels, {}, spread));
  }
  hides_nothing_ = hides_nothing_ && widest < kHidingDepth;
  if (!hides_nothing_) return;
  for (Addend& addend : addends_) {
    addend.is_added = std::ranges::any_of(addend.scanned.levels, &Levels::nonzero_above);
  }
}

Axes FloatSum::axes() const {
  Axes axes;
  if (hides_nothing_) return axes;
  for (const Addend& addend : addends_) axes = axes | axes_of(addend.scanned.rows);
  return axes;
}

bool FloatSum::apply(RowId row, std::vector<Span>& spans) {
  if (spans.empty()) return false;
  if (hides_nothing_) return std::ranges::any_of(addends_, &Addend::is_added);

  narrowed_ = spans;
  for (const Addend& addend : addends_) {
    algebra_.intersect(narrowed_, addend.scanned.rows[addend.scanned.rows.index(row)]);
  }
  algebra_.tighten(narrowed_);
  const bool settled = is_settled(row, !narrowed_.empty());
  if (settled) {
    spans.swap(narrowed_);
  } else {
    read_again(row, spans);
  }
  if (spans.empty()) return false;

  bool biased = false;
  for (Addend& addend : addends_) {
    if (!settled || addend.scanned.levels[addend.scanned.rows.index(row)].nonzero_above) {
      biased = addend.is_added = true;
    }
  }
  return biased;
}

bool FloatSum::is_settled(RowId row, bool any_key_left) const {
  const auto levels_of = [&](const Addend& addend) -> const Levels& {
    return addend.scanned.levels[addend.scanned.rows.index(row)];
  };
  double total_spread = 0;
  for (const Addend& addend : addends_) total_spread += spread(levels_of(addend));
  return total_spread < kHidingDepth &&
         std::ranges::all_of(
             addends_,
             [&](const Addend& addend) {
               const Levels& levels = levels_of(addend);
               if (levels.highest_below == -kInfinity) return true;
               // The other arrays can narrow this one's gap by no more than their spread.
               const double gap = levels.lowest_above - levels.highest_below;
               return any_key_left && gap - (total_spread - spread(levels)) >= kHidingDepth;
             });
}

void FloatSum::read_again(RowId row, std::vector<Span>& spans) {
  const auto mark = [&](const Row& sums) {
    algebra_.ticker().tick(sums.size * std::ssize(addends_));
    bits_.resize(divide_up(sums.size, kWordBits));
    planning_.scanner.mark_near_top(sums, kHidingDepth, bits_.data());
  };
  const Tensor& first = addends_.front().scanned.entries.values;
  if (first && addends_.size() == 1 && spans.size() == 1 && spans.front().set == kSolid) {
    const Range keys = spans.front().keys();
    mark(first.row(row.batch, row.head, row.query).part(keys));
    spans.clear();
    append_bits(bits_, keys.begin, planning_.sets, spans);
    return;
  }
  keys_.clear();
  for (const Span& span : spans) planning_.sets.list(span, keys_);
  sums_.assign(keys_.size(), 0);
  for (const Addend& addend : addends_) add_entries(addend.scanned.entries, row, keys_, sums_);
  mark(row_over(sums_));
  if (keep_marked(bits_, keys_)) return;
  spans.clear();
  append_list(keys_, planning_.sets, spans);
}

std::optional<RowTable> above_minus_infinity(const ScannedArray& scanned,
                                             const Planning& planning) {
  const ListedEntries* listed = scanned.entries.listed.get();
  RowTable rows;
  rows.shape = scanned.rows.shape;
  Ticker ticker;
  for (Index row = 0; row < rows.rows(); ++row, ticker.tick()) {
    if (scanned.levels[row].highest_below == -kInfinity) {
      for (const Span& span : scanned.rows[row]) rows.spans.push_back(span);
    } else if (listed != nullptr) {
      const Range entries{listed->starts[row], listed->starts[row + 1]};
      append_list(std::span(listed->keys).subspan(entries.begin, entries.size()), planning.sets,
                  rows.spans);
    } else {
      rows.spans.push_back(make_span({0, planning.shape.keys}));
    }
    rows.end_row();
  }
  if (hides_nothing(rows, planning.shape.keys)) return {};
  return rows;
}

}  // namespace maskwise::detail

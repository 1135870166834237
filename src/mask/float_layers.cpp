// Applies the rule by which a very negative entry hides its pair.
#include "mask/float_layers.h"

#include <cstring>
#include <limits>

namespace maskwise::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// How far apart the entries that a row shows lie. NaN if its top is +inf.
double spread(const Levels& levels) { return std::max(levels.top - levels.lowest_above, 0.0); }

void mark_row(Spans spans, Range keys, const KeySets& sets, std::vector<Word>& bits) {
  bits.assign(divide_up(keys.size(), kWordBits), 0);
  for (const Span& span : spans) sets.mark(span, keys, bits.data());
}

Row row_of(const Tensor& array, RowId row, Range keys) {
  return array.row(row.batch, row.head, row.query).part(keys);
}

/// Entries that a sparse array doesn't store are -inf.
void add_entries(const Bias& entries, RowId row, Range keys, std::vector<double>& sums) {
  if (entries.values) {
    const Row values = row_of(entries.values, row, keys);
    for (Index key = 0; key < keys.size(); ++key) {
      if (sums[key] != -kInfinity) sums[key] += values.get<double>(key);
    }
    return;
  }
  const ListedEntries& listed = *entries.listed;
  Range rest = listed.find(row, keys);
  for (Index key = 0; key < keys.size(); ++key) {
    const bool is_stored = !rest.empty() && listed.keys[rest.begin] == keys.begin + key;
    const double value = is_stored ? listed.values[rest.begin++] : -kInfinity;
    if (sums[key] != -kInfinity) sums[key] += value;
  }
}

Bias copy_shown_listed(const ScannedArray& scanned) {
  auto copy = std::make_shared<ListedEntries>(*scanned.entries.listed);
  for (Index row = 0; row < copy->rows(); ++row) {
    for (Index entry = copy->starts[row]; entry < copy->starts[row + 1]; ++entry) {
      if (copy->values[entry] < scanned.levels[row].lowest_above) copy->values[entry] = 0;
    }
  }
  return {.listed = std::move(copy)};
}

}  // namespace

FloatLayers::FloatLayers(std::vector<ScannedArray> arrays, const Planning& planning,
                         SpanAlgebra& algebra)
    : planning_(planning), algebra_(algebra) {
  const Span everything = make_span({0, planning.shape.keys});
  double widest = 0;
  for (ScannedArray& array : arrays) {
    const ScannedArray& scanned = layers_.emplace_back(Layer{std::move(array)}).scanned;
    hides_nothing_ = hides_nothing_ && std::ssize(scanned.rows.spans) == scanned.rows.rows() &&
                     std::ranges::count(scanned.rows.spans, everything) == scanned.rows.rows();
    widest += spread(std::ranges::max(scanned.levels, {}, spread));
  }
  hides_nothing_ = hides_nothing_ && widest < kHidingDepth;
  if (!hides_nothing_) return;
  for (Layer& layer : layers_) {
    layer.is_added = std::ranges::any_of(layer.scanned.levels, &Levels::nonzero_above);
  }
}

Axes FloatLayers::axes() const {
  Axes axes;
  if (hides_nothing_) return axes;
  for (const Layer& layer : layers_) axes = axes | axes_of(layer.scanned.rows);
  return axes;
}

bool FloatLayers::apply(RowId row, std::vector<Span>& spans) {
  if (spans.empty()) return false;
  if (hides_nothing_) return std::ranges::any_of(layers_, &Layer::is_added);

  narrowed_ = spans;
  for (const Layer& layer : layers_) {
    algebra_.intersect(narrowed_, layer.scanned.rows[layer.scanned.rows.index(row)]);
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
  for (Layer& layer : layers_) {
    if (!settled || layer.scanned.levels[layer.scanned.rows.index(row)].nonzero_above) {
      biased = layer.is_added = true;
    }
  }
  return biased;
}

bool FloatLayers::is_settled(RowId row, bool any_key_left) const {
  const auto levels_of = [&](const Layer& layer) -> const Levels& {
    return layer.scanned.levels[layer.scanned.rows.index(row)];
  };
  double total_spread = 0;
  for (const Layer& layer : layers_) total_spread += spread(levels_of(layer));
  return total_spread < kHidingDepth &&
         std::ranges::all_of(
             layers_,
             [&](const Layer& layer) {
               const Levels& levels = levels_of(layer);
               if (levels.highest_below == -kInfinity) return true;
               // The other arrays can narrow this one's gap by no more than their spread.
               const double gap = levels.lowest_above - levels.highest_below;
               return any_key_left && gap - (total_spread - spread(levels)) >= kHidingDepth;
             });
}

void FloatLayers::read_again(RowId row, std::vector<Span>& spans) {
  const Range keys = hull(spans);
  mark_row(spans, keys, planning_.sets, bits_);
  const Tensor& first = layers_.front().scanned.entries.values;
  Row sums = row_of(first, row, keys);
  if (!first || layers_.size() > 1 || spans.size() > 1 || spans.front().set != kSolid) {
    sums_.resize(keys.size());
    for (Index key = 0; key < keys.size(); ++key) sums_[key] = is_set(bits_, key) ? 0 : -kInfinity;
    for (const Layer& layer : layers_) add_entries(layer.scanned.entries, row, keys, sums_);
    sums = row_over(sums_);
  }
  planning_.scanner.mark_near_top(sums, kHidingDepth, bits_.data());
  spans.clear();
  append_bits(bits_, keys.begin, planning_.sets, spans);
}

Bias copy_entries(const Tensor& array) {
  auto storage = std::make_shared<const Buffer>(array.elements() * size_of(array.dtype));
  const Tensor copy = row_major(storage->data(), array.dtype, array.shape);
  const RowGrid grid = grid_of(array);
  with_float_type(array.dtype, [&]<class Stored>(Stored) {
    for (RowId id{}; grid.holds(id); grid.advance(id)) {
      const Row from = array.row(id.batch, id.head, id.query);
      const Row to = copy.row(id.batch, id.head, id.query);
      for (Index key = 0; key < from.size; ++key) to.at<Stored>(key) = from.at<Stored>(key);
    }
  });
  return {copy, std::move(storage)};
}

Bias copy_shown_entries(const ScannedArray& scanned, const KeySets& sets) {
  if (scanned.entries.listed) return copy_shown_listed(scanned);
  Bias copy = copy_entries(scanned.entries.values);
  const Index element = size_of(copy.values.dtype);
  std::vector<Word> bits;
  for (Index index = 0; index < scanned.rows.rows(); ++index) {
    const RowId id = scanned.rows.id(index);
    const Row row = copy.values.row(id.batch, id.head, id.query);
    mark_row(scanned.rows[index], {0, row.size}, sets, bits);
    for (Index key = 0; key < row.size; ++key) {
      if (!is_set(bits, key)) std::memset(&row.at<std::byte>(key), 0, element);
    }
  }
  return copy;
}

}  // namespace maskwise::detail

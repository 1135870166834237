// Picks the smallest of three forms: rows that overlap where they are hidden, a list of entries, or
// the memory under a view whose own rows overlap.
#include "mask/bias_copy.h"

#include <cstring>
#include <limits>
#include <optional>

#include "base/parallel.h"
#include "mask/wanted.h"

namespace maskwise::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Entries below `lowest` become 0.
void copy_row(const Row& from, const Row& to, double lowest, Ticker& ticker) {
  ticker.tick(from.size);
  with_float_type(from.dtype, [&]<class Stored>(Stored) {
    for (Index key = 0; key < from.size; ++key) to.at<Stored>(key) = from.at<Stored>(key);
    for (Index key = 0; key < from.size && lowest > -kInfinity; ++key) {
      if (convert<double>(to.at<Stored>(key)) < lowest) to.at<Stored>(key) = convert<Stored>(0.0);
    }
  });
}

class Copier {
 public:
  Copier(const Tensor& array, std::span<const Levels> levels)
      : array_(array), grid_(grid_of(array)), element_(size_of(array.dtype)), levels_(levels) {}

  /// `wanted` is null for all entries.
  Bias copy(const Wanted* wanted) {
    const Index step = wanted != nullptr ? least_step(*wanted) : array_.shape[3];
    const Range memory = memory_under();
    const double bytes = static_cast<double>(grid_.shape[0] * grid_.shape[1]) *
                         static_cast<double>(slab_entries(step)) * static_cast<double>(element_);
    const std::optional<double> lowest =
        static_cast<double>(memory.size()) < bytes ? common_lowest() : std::nullopt;
    // Kernels are slower with a list, so it has to save most of the memory.
    constexpr double kListedBytes = kListedKeyCost * (sizeof(Key) + sizeof(double));
    if (wanted != nullptr &&
        kListedBytes * wanted->count() < (lowest ? static_cast<double>(memory.size()) : bytes)) {
      return copy_listed(*wanted);
    }
    return lowest ? copy_memory(memory, *lowest) : copy_rows(wanted, step);
  }

 private:
  double lowest_of(RowId row) const {
    return levels_.empty() ? -kInfinity : levels_[grid_.index(row)].lowest_above;
  }

  /// One number that parts the shown entries from the hidden ones in all rows, if there is one.
  std::optional<double> common_lowest() const {
    if (levels_.empty()) return -kInfinity;
    const double lowest = std::ranges::min(levels_, {}, &Levels::lowest_above).lowest_above;
    const double hidden = std::ranges::max(levels_, {}, &Levels::highest_below).highest_below;
    return hidden < lowest ? std::optional(lowest) : std::nullopt;
  }

  /// The bytes from the array's first entry in memory to its last, counted from its `data`.
  Range memory_under() const {
    Range bytes{0, element_};
    for (int axis = 0; axis < 4; ++axis) {
      const Index reach = (array_.shape[axis] - 1) * array_.strides[axis];
      (reach < 0 ? bytes.begin : bytes.end) += reach;
    }
    return bytes;
  }

  /// The least distance between rows at which their wanted entries stay apart. For a window or for
  /// documents, that is about their width.
  Index least_step(const Wanted& wanted) {
    Index step = 1;
    Index last_query = -1;
    Index last_end = 0;
    for (RowId row{}; grid_.holds(row); grid_.advance(row), ticker_.tick()) {
      if (row.query == 0) last_query = -1;
      const Range keys = wanted[row].keys;
      if (keys.empty()) continue;
      if (last_query >= 0) {
        step = std::max(step, divide_up(last_end - keys.begin, row.query - last_query));
      }
      last_query = row.query;
      last_end = keys.end;
    }
    return step;
  }

  Index slab_entries(Index step) const { return ((grid_.shape[2] - 1) * step) + array_.shape[3]; }

  Bias copy_rows(const Wanted* wanted, Index step) {
    const auto [batches, heads, queries, keys] = array_.shape;
    const Index slab = queries == 0 ? 0 : slab_entries(step);
    auto storage = std::make_shared<const Buffer>(batches * heads * slab * element_);
    Tensor copy = row_major(storage->data(), array_.dtype, {batches, heads, 1, slab});
    copy.shape = array_.shape;
    copy.strides[2] = queries == 1 ? 0 : step * element_;
    copy.strides[3] = keys == 1 ? 0 : element_;
    Index filled = 0;  // Kernels read hidden entries too, so the gaps are cleared.
    const auto clear_until = [&](Index byte) {
      std::memset(storage->data() + filled, 0, byte - filled);
      ticker_.tick(byte - filled);
    };
    for (RowId id{}; grid_.holds(id); grid_.advance(id), ticker_.tick()) {
      const Range part = wanted != nullptr ? (*wanted)[id].keys : Range{0, keys};
      if (part.empty()) continue;
      const Row to = copy.row(id.batch, id.head, id.query).part(part);
      clear_until(to.data - storage->data());
      copy_row(array_.row(id.batch, id.head, id.query).part(part), to, lowest_of(id), ticker_);
      filled = to.data - storage->data() + (part.size() * element_);
    }
    clear_until(storage->size());
    return {copy, std::move(storage)};
  }

  Bias copy_memory(Range bytes, double lowest) {
    auto storage = std::make_shared<const Buffer>(bytes.size());
    const Index entries = bytes.size() / element_;
    copy_row({array_.data + bytes.begin, array_.dtype, entries, element_},
             {storage->data(), array_.dtype, entries, element_}, lowest, ticker_);
    Tensor copy = array_;
    copy.data = storage->data() - bytes.begin;
    return {copy, std::move(storage)};
  }

  Bias copy_listed(const Wanted& wanted) {
    auto listed = std::make_shared<ListedEntries>(ListedEntries{grid_, {0}, {}, {}});
    std::vector<Key> keys;
    for (RowId id{}; grid_.holds(id); grid_.advance(id)) {
      wanted.list(id, keys);
      ticker_.tick(64 + (4 * std::ssize(keys)));
      const Row row = array_.row(id.batch, id.head, id.query);
      for (const Key key : keys) {
        const auto value = row.get<double>(key);
        listed->keys.push_back(key);
        listed->values.push_back(value < lowest_of(id) ? 0 : value);
      }
      listed->starts.push_back(std::ssize(listed->keys));
    }
    return {.listed = std::move(listed)};
  }

  Tensor array_;
  RowGrid grid_;
  Index element_;
  std::span<const Levels> levels_;
  Ticker ticker_;
};

Bias without_hidden(const ListedEntries& listed, std::span<const Levels> levels) {
  auto copy = std::make_shared<ListedEntries>(listed);
  for (Index row = 0; row < copy->rows(); ++row) {
    for (Index entry = copy->starts[row]; entry < copy->starts[row + 1]; ++entry) {
      if (copy->values[entry] < levels[row].lowest_above) copy->values[entry] = 0;
    }
  }
  return {.listed = std::move(copy)};
}

}  // namespace

Bias copy_entries(const Tensor& array) { return Copier(array, {}).copy(nullptr); }

Bias copy_shown_entries(const Bias& entries, std::span<const Levels> levels, const RowTable& shown,
                        const KeySets& sets) {
  if (entries.listed) return levels.empty() ? entries : without_hidden(*entries.listed, levels);
  Copier copier(entries.values, levels);
  if (!is_worth_narrowing(entries.values, shown)) return copier.copy(nullptr);
  const Wanted wanted(shown, grid_of(entries.values), sets);
  return copier.copy(&wanted);
}

}  // namespace maskwise::detail

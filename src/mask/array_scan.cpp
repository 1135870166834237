// Scans an array's rows on several threads.
#include "mask/array_scan.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/parallel.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {
namespace {

constexpr double kBytesPerNanosecond = 16;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Whether each row equals the one at position 0 of `axis`. Rows must be compact.
bool repeats_along(const Tensor& array, int axis, const Runtime& runtime) {
  const RowGrid grid = grid_of(array);
  const Index bytes = array.shape[3] * size_of(array.dtype);
  const auto repeats = [&](RowId id) {
    const std::byte* row = array.row(id.batch, id.head, id.query).data;
    const Index position = std::array{id.batch, id.head, id.query}[axis];
    return position == 0 || std::memcmp(row, row - (position * array.strides[axis]), bytes) == 0;
  };
  // Most arrays that don't repeat show it in their last row.
  if (!repeats(grid.id(grid.rows() - 1))) return false;

  const Runtime sized =
      sized_for(runtime, static_cast<double>(grid.rows() * bytes) / (2 * kBytesPerNanosecond));
  const Index step = divide_up(grid.rows(), sized.threads);
  std::atomic<bool> differs = false;
  parallel_for(sized, divide_up(grid.rows(), step), [&](Index part) {
    RowId id = grid.id(part * step);
    Ticker ticker;
    for (Index left = std::min(step, grid.rows() - (part * step)); left > 0 && !differs; --left) {
      if (!repeats(id)) differs = true;
      grid.advance(id);
      ticker.tick(array.shape[3]);
    }
  });
  return !differs;
}

/// The array without the batch, head and query axes along which it only repeats itself, as a
/// padding mask that was copied out for each query does.
Tensor without_repeats(Tensor array, const Runtime& runtime) {
  const bool is_compact = array.shape[3] == 1 || array.strides[3] == size_of(array.dtype);
  for (int axis = 2; axis >= 0 && is_compact && array.elements() > 0; --axis) {
    if (array.shape[axis] == 1 || !repeats_along(array, axis, runtime)) continue;
    array.shape[axis] = 1;
    array.strides[axis] = 0;
  }
  return array;
}

/// Sets a bit for each entry that the row shows. The levels are a float row's.
Levels mark(const Row& row, const Scanner& scanner, std::vector<Word>& bits) {
  bits.resize(divide_up(row.size, kWordBits));
  if (is_float(row.dtype)) return scanner.mark_near_top(row, kHidingDepth, bits.data());
  scanner.mark_nonzero(row, bits.data());
  return {};
}

/// Reads the wanted entries of rows. A row that hides none of them shows everything, so that an
/// array that only adds leaves the plan's rows as they are.
class NarrowReader {
 public:
  NarrowReader(const Tensor& array, const Wanted& wanted, bool reads_all, const Scanner& scanner)
      : array_(array), wanted_(wanted), reads_all_(reads_all), scanner_(scanner) {}

  Levels read(RowId id, KeySets& sets, std::vector<Span>& spans) {
    const Row row = array_.row(id.batch, id.head, id.query);
    const WantedRow& wanted = wanted_[id];
    Levels levels{0, kInfinity, -kInfinity, false};
    if (reads_all_) levels = mark(row, scanner_, bits_);
    const Span everything = make_span({0, row.size});

    if (wanted.count == 0) {
      spans.push_back(everything);
    } else if (wanted.is_scattered()) {
      wanted_.list(id, keys_);
      if (!reads_all_) levels = mark(gather(row), scanner_, bits_);
      const bool shows_all =
          reads_all_ ? std::erase_if(keys_, [&](Key key) { return !is_set(bits_, key); }) == 0
                     : keep_marked(bits_, keys_);
      shows_all ? spans.push_back(everything) : append_list(keys_, sets, spans);
    } else if (reads_all_) {
      const Range words{wanted.keys.begin / kWordBits, divide_up(wanted.keys.end, kWordBits)};
      append_bits(std::span(bits_).subspan(words.begin, words.size()), words.begin * kWordBits,
                  sets, spans);
    } else {
      levels = mark(row.part(wanted.keys), scanner_, bits_);
      const std::size_t before = spans.size();
      append_bits(bits_, wanted.keys.begin, sets, spans);
      if (spans.size() > before && spans.back() == make_span(wanted.keys))
        spans.back() = everything;
    }
    return levels;
  }

 private:
  Row gather(const Row& row) {
    gathered_.resize(keys_.size());
    const Row to{reinterpret_cast<std::byte*>(gathered_.data()), row.dtype, std::ssize(keys_),
                 size_of(row.dtype)};
    const auto copy = [&]<class Stored>(Stored) {
      for (Index index = 0; index < to.size; ++index) {
        std::memcpy(&to.at<Stored>(index), &row.at<Stored>(keys_[index]), sizeof(Stored));
      }
    };
    is_float(row.dtype) ? with_float_type(row.dtype, copy) : with_integer_type(row.dtype, copy);
    return to;
  }

  const Tensor& array_;
  const Wanted& wanted_;
  bool reads_all_;  // To find each row's own largest entry.
  const Scanner& scanner_;
  std::vector<Word> bits_;
  std::vector<Key> keys_;
  std::vector<double> gathered_;  // Room for entries of any type.
};

ScannedArray scan_wanted(const Tensor& array, const Wanted& wanted, bool reads_all,
                         const Planning& planning) {
  const RowGrid grid = grid_of(array);
  std::vector<Levels> levels(is_float(array.dtype) ? grid.rows() : 0);
  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    NarrowReader reader(array, wanted, reads_all, planning.scanner);
    RowId id = grid.id(rows.begin);
    Ticker ticker;  // Some rows may be far longer than the mean.
    for (Index index = rows.begin; index < rows.end; ++index, grid.advance(id)) {
      const Levels found = reader.read(id, sets, table.spans);
      if (!levels.empty()) levels[index] = found;
      table.end_row();
      ticker.tick(wanted[id].count);
    }
  };
  const double entries = reads_all ? static_cast<double>(array.shape[3])
                                   : wanted.count() / static_cast<double>(grid.rows());
  const double row_nanoseconds =
      40 + (entries * static_cast<double>(size_of(array.dtype)) / kBytesPerNanosecond);
  RowTable table = build_rows(grid, row_nanoseconds, planning, fill);
  return {{array}, std::move(table), std::move(levels)};
}

/// If each head's rows are windows that slide over one line of numbers, as those of a bias by
/// distance are, and only -inf lies far below the line's largest: the lines' levels. Otherwise
/// none.
std::vector<Levels> levels_of_lines(const Tensor& array, const Planning& planning) {
  const auto [batches, heads, queries, keys] = array.shape;
  if (std::abs(array.strides[2]) != std::abs(array.strides[3])) return {};
  Tensor lines = array;
  lines.shape = {batches, heads, 1, queries + keys - 1};
  if (array.strides[2] != array.strides[3]) lines.data += (queries - 1) * array.strides[2];
  lines.strides[2] = 0;
  std::vector<Levels> levels = scan_array(lines, {0, lines.shape[3]}, planning).levels;
  const auto is_plain = [](const Levels& line) { return line.highest_below == -kInfinity; };
  return std::ranges::all_of(levels, is_plain) ? levels : std::vector<Levels>{};
}

}  // namespace

bool keep_marked(std::span<const Word> bits, std::vector<Key>& keys) {
  const Index count = std::ssize(keys);
  Index kept = 0;
  for (Index index = 0; index < count; ++index) {
    keys[kept] = keys[index];
    kept += is_set(bits, index) ? 1 : 0;
  }
  keys.resize(kept);
  return kept == count;
}

void append_rows(const RowTable& part, SetId shift, RowTable& table) {
  const Index spans_before = std::ssize(table.spans);
  for (Span span : part.spans) {
    if (span.set != kSolid) span.set += shift;
    table.spans.push_back(span);
  }
  for (const Index end : std::span(part.starts).subspan(1)) {
    table.starts.push_back(spans_before + end);
  }
}

RowTable build_rows(const RowGrid& grid, double row_nanoseconds, const Planning& planning,
                    const std::function<void(Range, RowTable&, KeySets&)>& fill) {
  RowTable table;
  table.shape = grid.shape;
  const Index rows = table.rows();
  table.starts.reserve(rows + 1);
  table.spans.reserve(rows);
  const Runtime runtime = sized_for(planning.runtime, row_nanoseconds * static_cast<double>(rows));
  const auto fill_in_turns = [&](Range range, RowTable& part, KeySets& sets) {
    constexpr double kTurnNanoseconds = 1e5;
    const Index turn = 1 + static_cast<Index>(kTurnNanoseconds / row_nanoseconds);
    for (Index first = range.begin; first < range.end; first += turn) {
      if (first > range.begin) allow_interruption();
      fill({first, std::min(first + turn, range.end)}, part, sets);
    }
  };
  if (runtime.threads == 1) {
    fill_in_turns({0, rows}, table, planning.sets);
    return table;
  }

  struct alignas(64) Part {
    RowTable table;
    KeySets sets;
  };
  const Index step = divide_up(rows, Index{runtime.threads} * 2);
  std::vector<Part> parts(divide_up(rows, step));
  parallel_for(runtime, std::ssize(parts), [&](Index index) {
    const Range range{index * step, std::min(rows, (index + 1) * step)};
    Part& part = parts[index];
    part.table.starts.reserve(range.size() + 1);
    part.table.spans.reserve(range.size());
    fill_in_turns(range, part.table, part.sets);
  });
  for (Part& part : parts) {
    append_rows(part.table, planning.sets.append(part.sets), table);
    part = {};
    allow_interruption();
  }
  return table;
}

ScannedArray scan_array(const Tensor& array, Range keys, const Planning& planning) {
  const RowGrid grid = grid_of(array);
  if (array.elements() == 0) return {{array}, {{}, {0, 0}, {}}, {}};  // One row, with no key.
  const Index entries = array.shape[3];
  std::vector<Levels> levels(is_float(array.dtype) ? grid.rows() : 0);

  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Word> bits;
    RowId id = grid.id(rows.begin);
    for (Index index = rows.begin; index < rows.end; ++index, grid.advance(id)) {
      const Levels found = mark(array.row(id.batch, id.head, id.query), planning.scanner, bits);
      if (!levels.empty()) levels[index] = found;
      if (entries > 1) {
        append_bits(bits, keys.begin, sets, table.spans);
      } else if (bits[0] != 0) {  // One entry stands for all keys.
        table.spans.push_back(make_span(keys));
      }
      table.end_row();
    }
  };
  const double row_nanoseconds =
      20 + (static_cast<double>(entries * size_of(array.dtype)) / kBytesPerNanosecond);
  RowTable table = build_rows(grid, row_nanoseconds, planning, fill);
  return {{array}, std::move(table), std::move(levels)};
}

ScannedArray scan_shown(const Tensor& array, const RowTable* shown, Top top,
                        const Planning& planning) {
  const Range all{0, planning.shape.keys};
  if (shown == nullptr) return scan_array(without_repeats(array, planning.runtime), all, planning);
  const Wanted wanted(*shown, grid_of(array), planning.sets);
  // Finding repeats reads all of the array.
  if (4 * wanted.count() >= static_cast<double>(array.elements())) {
    const Tensor distinct = without_repeats(array, planning.runtime);
    if (distinct.shape != array.shape) return scan_array(distinct, all, planning);
  }
  if (top == Top::kOfShown || !is_float(array.dtype)) {
    return scan_wanted(array, wanted, false, planning);
  }
  const std::vector<Levels> lines = levels_of_lines(array, planning);
  ScannedArray scanned = scan_wanted(array, wanted, lines.empty(), planning);
  for (Index row = 0; !lines.empty() && row < std::ssize(scanned.levels); ++row) {
    scanned.levels[row] = lines[row / array.shape[2]];
  }
  return scanned;
}

}  // namespace maskwise::detail

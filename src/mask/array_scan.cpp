// Scans an array's rows on several threads.
#include "mask/array_scan.h"

#include <atomic>
#include <cstring>

#include "base/parallel.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {
namespace {

constexpr double kBytesPerNanosecond = 16;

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
    for (Index left = std::min(step, grid.rows() - (part * step)); left > 0 && !differs; --left) {
      if (!repeats(id)) differs = true;
      grid.advance(id);
    }
  });
  return !differs;
}

}  // namespace

Tensor without_repeats(Tensor array, const Runtime& runtime) {
  const bool is_compact = array.shape[3] == 1 || array.strides[3] == size_of(array.dtype);
  for (int axis = 2; axis >= 0 && is_compact && array.elements() > 0; --axis) {
    if (array.shape[axis] == 1 || !repeats_along(array, axis, runtime)) continue;
    array.shape[axis] = 1;
    array.strides[axis] = 0;
  }
  return array;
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
  if (runtime.threads == 1) {
    fill({0, rows}, table, planning.sets);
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
    fill(range, part.table, part.sets);
  });
  for (Part& part : parts) {
    append_rows(part.table, planning.sets.append(part.sets), table);
    part = {};
  }
  return table;
}

ScannedArray scan_array(const Tensor& array, Range keys, const Planning& planning) {
  const RowGrid grid = grid_of(array);
  if (array.elements() == 0) return {{array}, {}, {}};
  const Index entries = array.shape[3];
  std::vector<Levels> levels(is_float(array.dtype) ? grid.rows() : 0);

  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Word> bits(divide_up(entries, kWordBits));
    RowId id = grid.id(rows.begin);
    for (Index index = rows.begin; index < rows.end; ++index, grid.advance(id)) {
      const Row row = array.row(id.batch, id.head, id.query);
      if (is_float(array.dtype)) {
        levels[index] = planning.scanner.mark_near_top(row, kHidingDepth, bits.data());
      } else {
        planning.scanner.mark_nonzero(row, bits.data());
      }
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

}  // namespace maskwise::detail

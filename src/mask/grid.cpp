// A query has a span for each layer of the grid that it sees. The span runs over whole lines, and a
// set that many queries share thins it to their columns.
#include "mask/grid.h"

#include <unordered_map>

#include "base/error.h"

namespace maskwise::detail {
namespace {

constexpr Index kMostTokens = Index{1} << 30;

/// The first place that a query at `place` sees, and one past its last.
Range seen_from(Index place, const GridAxis& axis, Edges edges) {
  const Index rest = place % axis.dilation;
  const Index steps = divide_up(axis.length - rest, axis.dilation);
  Index first = (place / axis.dilation) - (axis.size / 2);
  if (edges == Edges::kShift) first = std::clamp<Index>(first, 0, steps - axis.size);
  const Range seen = overlap({first, first + axis.size}, {0, steps});
  return {rest + (seen.begin * axis.dilation), rest + ((seen.end - 1) * axis.dilation) + 1};
}

class GridTerm final : public Term {
 public:
  GridTerm(const Grid& grid, KeySets& sets)
      : Term({false, false, true}), grid_(grid), sets_(sets) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    spans.clear();
    const Index token = row.query - grid_.start;
    if (token < 0 || token >= grid_.tokens()) return;
    const auto& [depth, height, width] = grid_.axes;
    const Range layers = seen_from(token / width.length / height.length, depth, grid_.edges);
    const Range lines = seen_from(token / width.length % height.length, height, grid_.edges);
    const Range columns = seen_from(token % width.length, width, grid_.edges);
    const SetId set = set_of(lines.begin % height.dilation, columns);
    for (Index layer = layers.begin; layer < layers.end; layer += depth.dilation) {
      const Range keys{key_at(layer, lines.begin, columns.begin),
                       key_at(layer, lines.end - 1, columns.end)};
      if (!spans.empty() && spans.back().end == keys.begin) {
        spans.back().end = static_cast<Key>(keys.end);
      } else {
        spans.push_back(make_span(keys, set));
      }
    }
  }

 private:
  Index key_at(Index layer, Index line, Index column) const {
    return grid_.start + (((layer * grid_.axes[1].length) + line) * grid_.axes[2].length) + column;
  }

  /// These columns, in every layer, of the lines that are whole steps from this one.
  SetId set_of(Index first_line, Range columns) {
    const auto& [depth, height, width] = grid_.axes;
    const bool is_one_line = height.size == 1;
    const bool has_whole_lines = height.dilation == 1 && columns.size() == width.length;
    if (width.dilation == 1 && (is_one_line || has_whole_lines)) return kSolid;
    const Index name =
        (((first_line * width.length) + columns.begin) * width.length) + columns.size();
    SetId& set = made_[name];
    if (set != kSolid) return set;
    std::vector<Key> keys;
    for (Index layer = 0; layer < depth.length; ++layer) {
      for (Index line = first_line; line < height.length; line += height.dilation) {
        for (Index column = columns.begin; column < columns.end; column += width.dilation)
          keys.push_back(static_cast<Key>(key_at(layer, line, column)));
      }
    }
    allow_interruption();
    return set = sets_.add_list(keys);
  }

  Grid grid_;
  KeySets& sets_;
  std::unordered_map<Index, SetId> made_;
};

Index entry(const std::vector<Index>& values, std::size_t axis, std::size_t axes,
            const char* name) {
  if (values.size() != 1 && values.size() != axes) {
    fail("neighborhood: ", name, " has ", values.size(), " entries; expected 1 or ", axes, ".");
  }
  const Index value = values[values.size() == 1 ? 0 : axis];
  if (value < 1 || value > kMostTokens) {
    fail("neighborhood: ", name, " holds ", value, "; expected 1 to ", kMostTokens, ".");
  }
  return value;
}

}  // namespace

Grid make_grid(const std::vector<Index>& shape, const std::vector<Index>& size,
               const std::vector<Index>& dilation, Edges edges, Index start) {
  const std::size_t rank = shape.size();
  if (rank < 1 || rank > 3) fail("neighborhood: shape has ", rank, " axes; expected 1 to 3.");
  if (start < 0 || start > kMostTokens) {
    fail("neighborhood: start is ", start, "; expected 0 to ", kMostTokens, ".");
  }
  std::vector<GridAxis> axes;
  Index tokens = 1;
  for (std::size_t index = 0; index < rank; ++index) {
    const GridAxis axis{entry(shape, index, rank, "shape"), entry(size, index, rank, "size"),
                        entry(dilation, index, rank, "dilation")};
    tokens *= axis.length;
    if (tokens > kMostTokens) fail("neighborhood: shape has more than ", kMostTokens, " tokens.");
    if (edges == Edges::kShift && axis.size * axis.dilation > axis.length) {
      fail("neighborhood: size ", axis.size, " with dilation ", axis.dilation,
           " doesn't fit an axis of ", axis.length, ". Make it smaller, or clip the edges.");
    }
    if (axis.length > 1) axes.push_back(axis);
  }
  axes.resize(std::max<std::size_t>(axes.size(), 2));
  axes.insert(axes.begin(), 3 - axes.size(), GridAxis{});
  return {{axes[0], axes[1], axes[2]}, edges, start};
}

void check_fit(const Grid& grid, const Shape& shape, bool is_alone) {
  const Index end = grid.start + grid.tokens();
  const bool leaves_tokens =
      is_alone && grid.start == 0 && end < std::max(shape.queries, shape.keys);
  if (leaves_tokens || end > std::min(shape.queries, shape.keys)) {
    fail("neighborhood: shape has ", grid.tokens(), " tokens from ", grid.start,
         " on, but there are ", shape.queries, " queries and ", shape.keys, " keys.",
         leaves_tokens ? " Join a mask for the other tokens by |." : "");
  }
}

TermPointer grid_term(const Grid& grid, KeySets& sets) {
  return std::make_unique<GridTerm>(grid, sets);
}

}  // namespace maskwise::detail

// Shrinks the first heads of a plan to pictures.
#include "plan/workload.h"

namespace maskwise::detail {
namespace {

constexpr Index kMostCells = 384;
constexpr Index kMostPictures = 4;

Picture draw_head(const PlanData& plan, Index batch, Index head,
                  const std::function<Treatment(RowId, Range)>& treatment) {
  const Shape& shape = plan.shape;
  const Index rows = std::min(shape.queries, kMostCells);
  const Index columns = std::min(shape.keys, kMostCells);
  Picture picture{batch, head, rows, columns, {}, {}};
  for (Index row = 0; row < rows; ++row) {
    const RowId id{batch, head, ((2 * row) + 1) * shape.queries / (2 * rows)};
    for (Index column = 0; column < columns; ++column) {
      const Range keys{column * shape.keys / columns, (column + 1) * shape.keys / columns};
      Index visible = 0;
      for (const Span& span : plan.rows[plan.rows.index(id)]) {
        const Range both = overlap(span.keys(), keys);
        if (!both.empty()) visible += plan.sets.count(make_span(both, span.set));
      }
      picture.treatment.push_back(treatment(id, keys));
      picture.visible.push_back(static_cast<std::uint8_t>(divide_up(255 * visible, keys.size())));
    }
  }
  return picture;
}

}  // namespace

std::vector<Picture> draw(const PlanData& plan,
                          const std::function<Treatment(RowId, Range)>& treatment) {
  if (!has_pairs(plan.shape)) return {};
  const auto [batches, heads, queries] = plan.rows.shape;
  const Index shown_heads = std::min(heads, batches > 1 ? 2 : kMostPictures);
  std::vector<Picture> pictures;
  for (Index index = 0; index < std::min(batches * shown_heads, kMostPictures); ++index) {
    pictures.push_back(draw_head(plan, index / shown_heads, index % shown_heads, treatment));
  }
  return pictures;
}

}  // namespace maskwise::detail

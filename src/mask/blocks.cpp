// Scans the mask as one of a smaller call, and widens each row of that once for all its queries.
#include "mask/blocks.h"

#include "mask/arguments.h"
#include "mask/select.h"

namespace maskwise::detail {
namespace {

class BlocksTerm final : public Term {
 public:
  BlocksTerm(RowTable rows, Index queries)
      : Term(axes_of(rows)), rows_(std::move(rows)), queries_(queries) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    const Spans stored = rows_[rows_.index({row.batch, row.head, row.query / queries_})];
    spans.assign(stored.begin(), stored.end());
  }

 private:
  RowTable rows_;
  Index queries_;
};

/// Every query of a block would store each span, so they share a set where that is smaller.
void append_runs(const std::vector<Span>& runs, Index queries, KeySets& sets,
                 std::vector<Span>& spans) {
  const Range keys = hull(runs);
  const Index words = divide_up(keys.size(), kWordBits);
  const Index words_as_spans = queries * std::ssize(runs) * Index{sizeof(Span) / sizeof(Word)};
  if (std::ssize(runs) <= kMaxSolidSpans || words_as_spans <= words) {
    spans.insert(spans.end(), runs.begin(), runs.end());
    return;
  }
  const Range aligned{keys.begin & -kWordBits, keys.end};
  std::vector<Word> bits(words + 1);
  for (const Span& run : runs) sets.mark(run, aligned, bits.data());
  spans.push_back(make_span(keys, sets.add_bits(bits, aligned.begin)));
}

}  // namespace

Shape shape_in(BlockSize size, const Shape& shape) {
  return {shape.batch, shape.heads, divide_up(shape.queries, size.queries),
          divide_up(shape.keys, size.keys)};
}

Tensor picks_of(const Blocks& blocks, const Shape& shape, bool reads_entries) try {
  const Shape small = shape_in(blocks.size, shape);
  if (const auto* dense = std::get_if<Dense>(&blocks.picks))
    return over_scores(dense->array, small, "mask");
  const auto& select = std::get<Select>(blocks.picks);
  const Tensor indices = indices_of(select, small);
  if (reads_entries) check_index_entries(select, indices, small.keys);
  return indices;
} catch (const std::invalid_argument& error) {
  fail(error.what(), "\nWith block_size (", blocks.size.queries, ", ", blocks.size.keys,
       "), its queries and keys are blocks of the call's ", shape.queries, " and ", shape.keys,
       ".");
}

TermPointer blocks_term(const Blocks& blocks, const Planning& planning) {
  const Tensor picks = picks_of(blocks, planning.shape, !planning.runtime.clamps_indices);
  KeySets small_sets;
  const Planning small{shape_in(blocks.size, planning.shape), planning.runtime, planning.scanner,
                       small_sets};
  const auto* select = std::get_if<Select>(&blocks.picks);
  const RowTable picked = select != nullptr ? scan_selection(*select, small)
                                            : scan_array(picks, {0, small.shape.keys}, small).rows;
  const auto widen = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Key> listed;
    std::vector<Span> runs;
    for (Index row = rows.begin; row < rows.end; ++row, table.end_row()) {
      listed.clear();
      runs.clear();
      for (const Span& span : picked[row]) small_sets.list(span, listed);
      for (const Index block : listed) {
        const Span run = make_span(overlap(
            {block * blocks.size.keys, (block + 1) * blocks.size.keys}, {0, planning.shape.keys}));
        if (runs.empty() || runs.back().end != run.begin) runs.push_back(run);
        runs.back().end = run.end;
      }
      append_runs(runs, std::min(blocks.size.queries, planning.shape.queries), sets, table.spans);
    }
  };
  return std::make_unique<BlocksTerm>(
      build_rows(picked, 50 + static_cast<double>(picks.shape[3]), planning, widen),
      blocks.size.queries);
}

}  // namespace maskwise::detail

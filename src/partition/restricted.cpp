// Cuts a plan down to some of its queries and keys. The keys keep their order, so spans stay spans.
#include <cstdlib>
#include <memory>
#include <unordered_map>

#include "partition/tokens.h"

namespace maskwise::detail {
namespace {

class Restriction {
 public:
  Restriction(const PlanData& whole, Tokens queries, Tokens keys, PlanData& part)
      : whole_(whole), queries_(queries), keys_(keys), part_(part) {}

  void fill_rows() {
    RowTable& rows = part_.rows;
    rows.shape = narrowed(whole_.rows).shape;
    rows.starts.reserve(rows.rows() + 1);
    for (RowId row{}; rows.holds(row); rows.advance(row)) {
      const Index source = whole_.rows.index(in_whole(row));
      for (const Span& span : whole_.rows[source]) add(span);
      part_.biased.push_back(has_open_spans() ? whole_.biased[source] : 0);
      rows.end_row();
    }
  }

  void fill_biases() {
    for (const Bias& bias : whole_.biases) {
      part_.biases.push_back(bias.listed ? gather(*bias.listed) : gather(bias.values));
    }
  }

 private:
  RowGrid narrowed(const RowGrid& grid) const {
    return {{grid.shape[0], grid.shape[1], grid.shape[2] == 1 ? 1 : std::ssize(queries_)}};
  }

  RowId in_whole(RowId row) const { return {row.batch, row.head, queries_[row.query]}; }

  bool has_open_spans() const { return std::ssize(part_.rows.spans) > part_.rows.starts.back(); }

  void add(Span span) {
    const Range kept = find_range(keys_, span.keys());
    if (kept.empty()) return;
    const Span cut = part_.sets.tighten(make_span(kept, renumbered(span.set)));
    if (cut.keys().empty()) return;
    std::vector<Span>& spans = part_.rows.spans;
    if (has_open_spans() && spans.back().end == cut.begin && spans.back().set == cut.set) {
      spans.back().end = cut.end;
    } else {
      spans.push_back(cut);
    }
  }

  /// Rows that share a set in the whole share it in the part.
  SetId renumbered(SetId set) {
    if (set == kSolid) return kSolid;
    const auto [entry, is_new] = sets_.try_emplace(std::abs(set));
    if (is_new) entry->second = copy_set(entry->first);
    return set > 0 ? entry->second : -entry->second;
  }

  SetId copy_set(SetId set) {
    members_.clear();
    const KeySets& sets = whole_.sets;
    if (sets.is_list(set)) {
      for (const Key key : sets.members(set)) {
        const Range found = find_range(keys_, {key, key + 1});
        if (!found.empty()) members_.push_back(static_cast<Key>(found.begin));
      }
    } else {
      const Range bounds = sets.bounds(set);
      bits_.assign(divide_up(bounds.size(), kWordBits), 0);
      sets.mark(make_span(bounds, set), bounds, bits_.data());
      const Range inside = find_range(keys_, bounds);
      for (Index key = inside.begin; key < inside.end; ++key) {
        if (is_set(bits_, keys_[key] - bounds.begin)) members_.push_back(static_cast<Key>(key));
      }
    }
    return part_.sets.add_list(members_);
  }

  Bias gather(const Tensor& values) const {
    const RowGrid grid = narrowed(grid_of(values));
    const Index keys = values.shape[3] == 1 ? 1 : std::ssize(keys_);
    auto storage = std::make_shared<const Buffer>(grid.rows() * keys * size_of(values.dtype));
    const Tensor copy = row_major(storage->data(), values.dtype,
                                  {grid.shape[0], grid.shape[1], grid.shape[2], keys});
    with_float_type(values.dtype, [&]<class Stored>(Stored) {
      for (RowId row{}; grid.holds(row); grid.advance(row)) {
        const Row from = values.row(row.batch, row.head, queries_[row.query]);
        const Row to = copy.row(row.batch, row.head, row.query);
        for (Index key = 0; key < keys; ++key) to.at<Stored>(key) = from.at<Stored>(keys_[key]);
      }
    });
    return {copy, std::move(storage)};
  }

  Bias gather(const ListedEntries& listed) const {
    auto copy = std::make_shared<ListedEntries>();
    copy->shape = narrowed(listed).shape;
    copy->starts.push_back(0);
    for (RowId row{}; copy->holds(row); copy->advance(row)) {
      const Range entries = listed.find(in_whole(row), {keys_.front(), keys_.back() + 1});
      for (Index entry = entries.begin; entry < entries.end; ++entry) {
        const Range found = find_range(keys_, {listed.keys[entry], listed.keys[entry] + 1});
        if (found.empty()) continue;
        copy->keys.push_back(static_cast<Key>(found.begin));
        copy->values.push_back(listed.values[entry]);
      }
      copy->starts.push_back(std::ssize(copy->keys));
    }
    return {.listed = std::move(copy)};
  }

  const PlanData& whole_;
  Tokens queries_;
  Tokens keys_;
  PlanData& part_;
  std::unordered_map<SetId, SetId> sets_;
  std::vector<Key> members_;
  std::vector<Word> bits_;
};

/// `known` is empty unless the whole is itself a part of something.
std::vector<Key> positions_of(Tokens tokens, const std::vector<Key>& known) {
  std::vector<Key> positions(tokens.begin(), tokens.end());
  if (known.empty()) return positions;
  for (Key& position : positions) position = known[position];
  return positions;
}

}  // namespace

Plan restricted(const Plan& plan, std::int64_t batch, std::int64_t heads, Tokens queries,
                Tokens keys) {
  const PlanData& whole = on_host(plan);
  check_tokens(queries, whole.shape.queries, "queries");
  check_tokens(keys, whole.shape.keys, "keys");
  if (batch < 0 || heads < 0 || (whole.shape.batch != 1 && whole.shape.batch != batch) ||
      (whole.shape.heads != 1 && whole.shape.heads != heads)) {
    fail("attention: the mask has batch size ", whole.shape.batch, " and ", whole.shape.heads,
         " heads, which does not broadcast to q's batch size ", batch, " and ", heads, " heads.");
  }
  if (whole.distances)
    fail("attention: a plan with ALiBi slopes or a relative bias can't be divided between ranks.");

  auto part = std::make_shared<PlanData>();
  part->shape = {batch, heads, std::ssize(queries), std::ssize(keys)};
  if (!has_pairs(part->shape)) {
    part->rows.end_row();
    part->biased.push_back(0);
    return Plan(std::move(part));
  }
  part->query_positions = positions_of(queries, whole.query_positions);
  part->key_positions = positions_of(keys, whole.key_positions);
  Restriction restriction(whole, queries, keys, *part);
  restriction.fill_rows();
  restriction.fill_biases();
  return Plan(std::move(part));
}

}  // namespace maskwise::detail

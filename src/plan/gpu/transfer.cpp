// Turns spans into stretches on the way up, and words into spans on the way down.
#include "plan/gpu/transfer.h"

#include <map>

#include "base/error.h"
#include "plan/gpu/summaries.h"

namespace maskwise::detail::gpu {
namespace {

constexpr Index kMostWordsAtOnce = Index{1} << 22;

}  // namespace

Table upload_rows(const PlanData& plan, Stream& stream) {
  std::vector<Key> lists;
  std::vector<Word> bits;
  std::map<SetId, Range> stored;
  const auto first_word = [&](SetId set) { return plan.sets.bounds(set).begin / kWordBits; };
  for (const Span& span : plan.rows.spans) {
    const SetId set = std::abs(span.set);
    if (set == kSolid || stored.contains(set)) continue;
    if (plan.sets.is_list(set)) {
      const std::span<const Key> members = plan.sets.members(set);
      stored[set] = {std::ssize(lists), std::ssize(lists) + std::ssize(members)};
      lists.insert(lists.end(), members.begin(), members.end());
    } else {
      const Range keys{first_word(set) * kWordBits, plan.sets.bounds(set).end};
      const Range words =
          stored[set] = {std::ssize(bits), std::ssize(bits) + divide_up(keys.size(), kWordBits)};
      bits.resize(words.end);
      plan.sets.mark(make_span(keys, set), keys, bits.data() + words.begin);
    }
  }
  // A null address would make a stretch solid, even if its set is empty.
  lists.push_back(0);
  bits.push_back(0);
  const Key* device_lists = stored.empty() ? nullptr : stream.upload(lists);
  const Word* device_bits = stored.empty() ? nullptr : stream.upload(bits);

  std::vector<Stretch> stretches;
  for (const Span& span : plan.rows.spans) {
    Stretch& stretch =
        stretches.emplace_back(Stretch{span.begin, span.end, nullptr, nullptr, 0, 0, span.set < 0});
    if (span.set == kSolid) continue;
    const Range place = stored[std::abs(span.set)];
    stretch.count = static_cast<Key>(place.size());
    if (plan.sets.is_list(span.set)) {
      stretch.list = device_lists + place.begin;
    } else {
      stretch.bits = device_bits + place.begin;
      stretch.first_word = static_cast<Key>(first_word(span.set));
    }
  }
  if (stretches.empty()) stretches.emplace_back();  // A table without any is taken for a rule's.
  return {plan.rows, stream.upload(plan.rows.starts), stream.upload(stretches)};
}

void upload(const PlannedDistances& distances, Stream& stream, PlanView& view) {
  if (distances.slopes.values) view.slopes = stream.resident(distances.slopes.values, kHost);
  view.anchor_grid = distances.grid;
  view.anchors = stream.upload(distances.anchors);
  view.ranks = stream.upload(distances.ranks);
  view.ranks_step = distances.grid.shape[0] > 1 ? view.keys : 0;
}

void upload(const PlanData& plan, Stream& stream, PlanView& view) {
  view.formula.tables.add(upload_rows(plan, stream));
  view.formula.steps.add({Step::Action::kAnd, 0, false});
  if (std::ssize(plan.biases) > kMostFloatArrays) {
    fail("attention: the mask adds ", plan.biases.size(), " float arrays; a GPU takes at most ",
         kMostFloatArrays, ". Add some of them up first.");
  }
  for (const Bias& bias : plan.biases) {
    if (bias.listed) {
      view.listed_biases.add({*bias.listed, stream.upload(bias.listed->starts),
                              stream.upload(bias.listed->keys),
                              stream.upload(bias.listed->values)});
    } else {
      view.biases.add(stream.resident(bias.values, kHost));
    }
  }
  if (plan.distances) upload(*plan.distances, stream, view);
  view.query_positions = stream.upload(plan.query_positions);
  view.key_positions = stream.upload(plan.key_positions);
}

PlanData download(const PlanData& plan, Stream& stream) {
  const PlanView& view = plan.gpu->view;
  PlanData host;
  host.shape = plan.shape;
  host.rows.shape = view.grid.shape;
  std::vector<RowSummary> rows = download(view.rows, view.grid.rows());
  for (Index query = std::ssize(rows); query < view.grid.rows(); ++query)
    rows.push_back(summary_of(view, {0, 0, query}));
  const std::vector<BlockSummary> blocks = download(view.blocks, view.block_grid().rows());
  const bool is_all_biased =
      view.biases.count + view.listed_biases.count > 0 || view.anchors != nullptr;

  const Index step =
      std::clamp<Index>(kMostWordsAtOnce / std::max<Index>(view.words(), 1), 1, std::ssize(rows));
  Word* device_words = nullptr;
  std::vector<Word> words;
  Range fetched;
  for (Index index = 0; index < std::ssize(rows); ++index) {
    const RowSummary& row = rows[index];
    if (!row.is_solid) {
      if (!fetched.contains(index)) {
        fetched = {index, std::min(index + step, std::ssize(rows))};
        if (device_words == nullptr) device_words = stream.take<Word>(step * view.words());
        write_words(stream, view, fetched, device_words);
        words = download(device_words, fetched.size() * view.words());
      }
      append_bits(std::span(words).subspan((index - fetched.begin) * view.words(), view.words()), 0,
                  host.sets, host.rows.spans);
    } else if (row.begin < row.end) {
      host.rows.spans.push_back({row.begin, row.end, kSolid});
    }
    host.rows.end_row();
    const bool is_biased = !blocks.empty() && blocks[view.block_of(view.grid.id(index))].is_biased;
    host.biased.push_back(is_all_biased || is_biased ? 1 : 0);
  }
  return host;
}

}  // namespace maskwise::detail::gpu

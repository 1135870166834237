// Compares each row of a plan with the one before it, and names what recurs.
#include "report/structure.h"

#include <algorithm>
#include <iomanip>

#include "base/error.h"

namespace maskwise::detail {
namespace {

/// Counts over all stored rows. Sizes are the largest in any batch row and head.
struct Census {
  Index blind = 0;
  Index whole = 0;
  Index scattered = 0;
  Index following = 0;   // Rows that go on in the sequence of the row before them. Of those:
  Index growing = 0;     // an interval ends one key later,
  Index sliding = 0;     // an interval begins one key later,
  Index with_fixed = 0;  // one of several intervals stays as it was.
  Index band_width = 0;
  Index prefix = 0;  // The keys that the first two rows both see, if they see no others.
  Index sequences = 0;
  Index left_padding = 0;
  Index right_padding = 0;
};

/// Only solid spans are compared.
void compare(Spans previous, Spans row, Census& census) {
  bool grows = false;
  bool slides = false;
  bool stays = false;
  auto old = previous.begin();
  for (const Span& span : row) {
    while (old != previous.end() && old->end < span.begin) ++old;
    if (old == previous.end()) break;
    if (span.set != kSolid || old->set != kSolid) continue;
    grows = grows || span.end == old->end + 1;
    stays = stays || (span == *old && row.size() > 1);
    if (span.begin == old->begin + 1) {
      slides = true;
      census.band_width = std::max(census.band_width, span.keys().size());
    }
  }
  ++census.following;
  census.growing += grows ? 1 : 0;
  census.sliding += slides ? 1 : 0;
  census.with_fixed += stays ? 1 : 0;
}

void count_head(const PlanData& plan, Range rows, Census& census) {
  std::vector<Range> sequences;  // The keys of each; rising and apart.
  for (Index index = rows.begin; index < rows.end; ++index) {
    const Spans row = plan.rows[index];
    if (row.empty()) {
      ++census.blind;
      continue;
    }
    census.whole += row[0] == make_span({0, plan.shape.keys}) ? 1 : 0;
    census.scattered += std::ranges::any_of(row, &Span::set) ? 1 : 0;
    Range keys = hull(row);
    if (!sequences.empty() && keys.begin < sequences.back().end) {
      compare(plan.rows[index - 1], row, census);
    }
    for (; !sequences.empty() && keys.begin < sequences.back().end; sequences.pop_back()) {
      keys = hull(keys, sequences.back());
    }
    sequences.push_back(keys);
  }
  if (sequences.empty()) return;
  const Spans first = plan.rows[rows.begin];
  if (rows.size() > 1 && first.size() == 1 && std::ranges::equal(first, plan.rows[rows.begin + 1]))
    census.prefix = std::max(census.prefix, first[0].keys().size());
  census.sequences = std::max(census.sequences, std::ssize(sequences));
  census.left_padding = std::max(census.left_padding, sequences.front().begin);
  census.right_padding = std::max(census.right_padding, plan.shape.keys - sequences.back().end);
}

}  // namespace

std::string percent(double share) {
  const int digits = share < 1 && share > 0.999 ? 8 : 3;
  return text(std::setprecision(digits), 100 * share, "%");
}

std::vector<Trait> find_structure(const PlanData& plan) {
  const Index rows = plan.rows.rows();
  const Index queries = plan.rows.shape[2];
  Census census;
  for (Index first = 0; first < rows; first += queries) {
    count_head(plan, {first, first + queries}, census);
  }
  if (census.whole == rows || !has_pairs(plan.shape)) return {};

  std::vector<Trait> traits;
  const auto is_common = [&](Index count) { return 10 * count > census.following; };
  const auto of_rows = [&](Index count) {
    return percent(static_cast<double>(count) / static_cast<double>(rows)) + " of the rows";
  };
  const char* up_to = rows > queries ? "up to " : "";
  if (census.sequences > 1) {
    traits.push_back({"documents", text(up_to, census.sequences, " in a row")});
  }
  if (is_common(census.sliding)) {
    traits.push_back({"window", text("a band of ", census.band_width, " keys")});
  } else if (is_common(census.growing)) {
    traits.push_back({"causal", ""});
    if (census.prefix > 1) traits.push_back({"prefix", text(up_to, census.prefix, " keys")});
  }
  if (is_common(census.with_fixed) && is_common(census.sliding + census.growing)) {
    traits.push_back({"global tokens", ""});
  }
  // Scattered rows leave keys out at either end by chance.
  if (census.left_padding > 0 && (census.scattered == 0 || queries == 1)) {
    traits.push_back({"left padding", text(up_to, census.left_padding, " keys")});
  }
  if (census.right_padding > 0 && (census.scattered == 0 || queries == 1)) {
    traits.push_back({"right padding", text(up_to, census.right_padding, " keys")});
  }
  if (census.scattered > 0) traits.push_back({"scattered keys", "in " + of_rows(census.scattered)});
  if (traits.empty() && census.blind + census.whole < rows) {
    traits.push_back({"a few intervals of keys in each row", ""});
  }
  if (census.blind > 0) traits.push_back({"queries that see nothing", of_rows(census.blind)});
  return traits;
}

}  // namespace maskwise::detail

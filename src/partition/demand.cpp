// Reads what dividing a plan depends on: each query's work, its keys, and its document.
#include <bit>
#include <numeric>
#include <tuple>
#include <unordered_set>

#include "partition/tokens.h"

namespace maskwise::detail {
namespace {

/// Neighbouring rows often repeat a span, and counting one that has a set reads all its words.
class SpanCounter {
 public:
  explicit SpanCounter(const KeySets& sets) : sets_(sets) {}

  Index operator()(Span span) {
    if (span.set == kSolid) return span.keys().size();
    if (span != last_) std::tie(last_, count_) = std::pair(span, sets_.count(span));
    return count_;
  }

 private:
  const KeySets& sets_;
  Span last_{};
  Index count_ = 0;
};

/// Disjoint groups of tokens, each named by its lowest.
class Groups {
 public:
  explicit Groups(Index tokens) : parents_(tokens) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  Key find(Index token) {
    while (parents_[token] != token) token = parents_[token] = parents_[parents_[token]];
    return static_cast<Key>(token);
  }

  void join(Index a, Index b) {
    const Key first = find(a);
    const Key second = find(b);
    parents_[std::max(first, second)] = std::min(first, second);
  }

 private:
  std::vector<Key> parents_;
};

/// Joins each query to its keys. A set counts whole, so that it is read once however many rows
/// share it, and a complement counts as solid. That can only join too much.
Groups find_documents(const PlanData& plan) {
  const Index tokens = plan.shape.queries;
  Groups groups(tokens);
  std::vector<Key> solid_until(tokens);  // The farthest end of a span that begins at each key.
  std::unordered_set<SetId> joined;
  std::vector<Key> storage;
  for (Index query = 0; query < tokens; ++query) {
    for_each_row(plan.rows, query, [&](Spans spans) {
      for (const Span& span : spans) {
        groups.join(query, span.begin);
        if (span.set <= kSolid) {
          solid_until[span.begin] = std::max(solid_until[span.begin], span.end);
        } else if (joined.insert(span.set).second) {
          for (const Key key : members_of(plan.sets, span.set, storage)) groups.join(query, key);
        }
      }
    });
  }
  for (Key key = 0, end = 0; key < tokens; ++key) {
    if (key < end) groups.join(key - 1, key);
    end = std::max(end, solid_until[key]);
  }
  return groups;
}

/// Exact for solid spans. The others are taken to be equally dense throughout.
Index estimate_shared(Spans before, Spans row, SpanCounter& count) {
  Index shared = 0;
  for (std::size_t i = 0, j = 0; i < before.size() && j < row.size();) {
    const Range both = overlap(before[i].keys(), row[j].keys());
    if (!both.empty()) shared += both.size() * count(row[j]) / row[j].keys().size();
    ++(before[i].end < row[j].end ? i : j);
  }
  return shared;
}

/// Joins the spans that overlap and have one set, so that no word of a set is read twice.
void merge(std::vector<Span>& spans) {
  std::ranges::sort(spans, {}, [](const Span& span) { return std::pair(span.set, span.begin); });
  std::size_t kept = 0;
  for (const Span span : spans) {
    if (kept > 0 && spans[kept - 1].set == span.set && span.begin <= spans[kept - 1].end) {
      spans[kept - 1].end = std::max(spans[kept - 1].end, span.end);
    } else {
      spans[kept++] = span;
    }
  }
  spans.resize(kept);
}

}  // namespace

std::span<const Key> members_of(const KeySets& sets, SetId set, std::vector<Key>& storage) {
  if (sets.is_list(set)) return sets.members(set);
  const Range bounds = sets.bounds(set);
  std::vector<Word> bits(divide_up(bounds.size(), kWordBits));
  sets.mark(make_span(bounds, set), bounds, bits.data());
  storage.clear();
  for (Index first = bounds.begin; const Word word : bits) {
    for (Word rest = word; rest != 0; rest &= rest - 1) {
      storage.push_back(static_cast<Key>(first + std::countr_zero(rest)));
    }
    first += kWordBits;
  }
  return storage;
}

void count_pairs(const Plan& plan, std::span<std::int64_t> pairs) {
  const PlanData& data = on_host(plan);
  check_size(std::ssize(pairs), data.shape.queries, "pairs");
  const Index repeats =
      data.shape.batch * data.shape.heads / (data.rows.shape[0] * data.rows.shape[1]);
  SpanCounter count(data.sets);
  for (Index query = 0; query < data.shape.queries; ++query) {
    pairs[query] = 0;
    for_each_row(data.rows, query, [&](Spans spans) {
      for (const Span& span : spans) pairs[query] += repeats * count(span);
    });
  }
}

void line_up(const Plan& plan, std::span<std::int32_t> order, std::span<std::int64_t> shared) {
  const PlanData& data = on_host(plan);
  const Index tokens = data.shape.queries;
  check_size(data.shape.keys, tokens, "a row of the plan");
  check_size(std::ssize(order), tokens, "order");
  check_size(std::ssize(shared), tokens, "shared");

  Groups groups = find_documents(data);
  std::vector<Key> next_place(tokens);  // In `order`, for each group.
  for (Index token = 0; token < tokens; ++token) ++next_place[groups.find(token)];
  std::exclusive_scan(next_place.begin(), next_place.end(), next_place.begin(), 0);
  for (Key token = 0; token < tokens; ++token) order[next_place[groups.find(token)]++] = token;

  std::ranges::fill(shared, 0);
  SpanCounter count(data.sets);
  const RowTable& rows = data.rows;
  const RowGrid slices{{rows.shape[0], rows.shape[1], 1}};
  for (RowId slice{}; slices.holds(slice); slices.advance(slice)) {
    const auto row_at = [&](Index place) {
      return rows[rows.index({slice.batch, slice.head, order[place]})];
    };
    for (Index place = 1; place < tokens; ++place) {
      if (groups.find(order[place - 1]) != groups.find(order[place])) continue;
      shared[place] += estimate_shared(row_at(place - 1), row_at(place), count);
    }
  }
}

void mark_seen(const Plan& plan, Tokens queries, std::span<bool> seen) {
  const PlanData& data = on_host(plan);
  check_tokens(queries, data.shape.queries, "queries");
  check_size(std::ssize(seen), data.shape.keys, "seen");
  std::vector<Span> spans;
  for (const Index query : queries) {
    for_each_row(data.rows, query,
                 [&](Spans row) { spans.insert(spans.end(), row.begin(), row.end()); });
  }
  merge(spans);

  const Range all{0, data.shape.keys};
  std::vector<Word> bits(divide_up(all.size(), kWordBits));
  std::ranges::fill(seen, false);
  for (const Span& span : spans) {
    if (span.set > 0 && data.sets.is_list(span.set)) {  // Marking would visit the gaps too.
      for (const Key key : data.sets.members_in(span.set, span.keys())) seen[key] = true;
    } else {
      data.sets.mark(span, all, bits.data());
    }
  }
  for (Index word = 0; word < std::ssize(bits); ++word) {
    for (Word rest = bits[word]; rest != 0; rest &= rest - 1) {
      seen[(word * kWordBits) + std::countr_zero(rest)] = true;
    }
  }
}

}  // namespace maskwise::detail

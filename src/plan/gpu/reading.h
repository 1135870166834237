// Works out a row's keys from a plan, on the device.
#pragma once

#include "base/gpu/kernel.h"
#include "plan/float_entries.h"
#include "plan/gpu/summaries.h"

namespace maskwise::detail::gpu {

inline constexpr Key kNoKey = std::numeric_limits<Key>::max();

/// A row's stretches, from the first that ends after `key`.
struct Stretches {
  MASKWISE_DEVICE Stretches(const Table& table, RowId row, Key key) {
    const Index index = table.grid.index(row);
    const Index last = table.starts != nullptr ? table.starts[index + 1] : index + 1;
    const Index first =
        first_not_before(table.starts != nullptr ? table.starts[index] : index, last,
                         [&](Index at) { return table.stretches[at].end <= key; });
    next = table.stretches + first;
    end = table.stretches + last;
  }

  const Stretch* next;
  const Stretch* end;
};

MASKWISE_DEVICE Key first_listed(const Stretch& stretch, Key key) {
  return first_not_before(0, stretch.count, [&](Key at) { return stretch.list[at] < key; });
}

MASKWISE_DEVICE Word word_of(const Stretch& stretch, Key first) {
  Word word = 0;
  if (stretch.list != nullptr) {
    for (Key at = first_listed(stretch, first); at < stretch.count && stretch.list[at] - first < 32;
         ++at) {
      word |= Word{1} << (stretch.list[at] - first);
    }
  } else if (stretch.bits != nullptr) {
    const Key index = (first / 32) - stretch.first_word;
    if (index >= 0 && index < stretch.count) word = stretch.bits[index];
  } else {
    word = ~word;
  }
  return (stretch.is_inverted ? ~word : word) & word_between(stretch.begin, stretch.end, first);
}

/// `read(table, is_negated)` gives a table's value, and `join(action, a, b)` joins two.
template <class Value, class Read, class Join>
MASKWISE_DEVICE Value work_out(const Formula& formula, Value everything, const Read& read,
                               const Join& join) {
  // The planner orders operands so that a stack of n needs 2^n tables. It stays in registers.
  static_assert(kMostTables <= 16);
  Value value = everything;
  Value stack[4] = {};
  MASKWISE_UNROLLED_BY(1)
  for (const Step step : formula.steps) {
    Value other = stack[0];
    if (step.table == Step::kStacked) {
      MASKWISE_UNROLLED
      for (int depth = 0; depth < 3; ++depth) stack[depth] = stack[depth + 1];
    } else {
      other = read(formula.tables.items[step.table], step.is_negated);
    }
    if (step.action == Step::Action::kPush) {
      MASKWISE_UNROLLED
      for (int depth = 3; depth > 0; --depth) stack[depth] = stack[depth - 1];
      stack[0] = value;
    }
    value = step.action == Step::Action::kPush ? other : join(step.action, value, other);
  }
  return value;
}

MASKWISE_DEVICE KeyRange band_of(const Formula& formula, RowId row) {
  return clipped(formula.band.keys_of_any({row.query, row.query + 1}), Diagonals::kFar);
}

/// What the band and the tables show of the 32 keys from `first`, a multiple of 32. It may run past
/// the last key.
MASKWISE_DEVICE Word tables_word(const Formula& formula, RowId row, Key first) {
  const KeyRange band = band_of(formula, row);
  return word_between(band.begin, band.end, first) &
         work_out(
             formula, ~Word{0},
             [&](const Table& table, bool is_negated) {
               Word word = 0;
               for (Stretches rest(table, row, first);
                    rest.next != rest.end && rest.next->begin - first < 32; ++rest.next) {
                 word |= word_of(*rest.next, first);
               }
               return is_negated ? ~word : word;
             },
             [](Step::Action action, Word a, Word b) {
               return action == Step::Action::kAnd ? a & b : a | b;
             });
}

/// They show no key from `key` up to the result.
MASKWISE_DEVICE Key skip_hidden(const Formula& formula, RowId row, Key key) {
  const KeyRange band = band_of(formula, row);
  if (key >= band.end) return kNoKey;
  key = larger(key, band.begin);
  return work_out(
      formula, key,
      [&](const Table& table, bool is_negated) {
        const Stretches rest(table, row, key);
        if (rest.next == rest.end) return is_negated ? key : kNoKey;
        const Stretch& stretch = *rest.next;
        const bool is_solid = stretch.list == nullptr && stretch.bits == nullptr;
        if (is_negated) return is_solid && stretch.begin <= key ? stretch.end : key;
        const Key first = larger(key, stretch.begin);
        if (stretch.list == nullptr || stretch.is_inverted) return first;
        const Key at = first_listed(stretch, first);
        return at < stretch.count ? smaller(stretch.list[at], stretch.end) : stretch.end;
      },
      [](Step::Action action, Key a, Key b) {
        return action == Step::Action::kAnd ? larger(a, b) : smaller(a, b);
      });
}

/// The word of the keys from `first`, less those at which the floats from `begin` to `end` add up
/// to less than `lowest`.
MASKWISE_DEVICE Word drop_below(double lowest, const Formula& formula, int begin, int end,
                                RowId row, Key first, Word word) {
  if (lowest == -kInfinity<double>) return word;
  for (Word rest = word; rest != 0; rest &= rest - 1) {
    const int bit = lowest_bit(rest);
    double sum = 0;
    MASKWISE_UNROLLED_BY(1)
    for (int index = begin; index < end; ++index) {
      const Tensor& array = formula.floats.items[index];
      sum = add_entry(sum, array.row(row.batch, row.head, row.query).get<double>(first + bit));
    }
    if (sum < lowest) word ^= Word{1} << bit;
  }
  return word;
}

/// The word's keys that the tables show, and that no judged float hides.
MASKWISE_DEVICE Word drop_hidden(const Formula& formula, RowId row, Key first, Word word) {
  word &= tables_word(formula, row, first);
  const Judged& judged = formula.judged;
  if (judged.count == 0) return word;
  return drop_below(judged.rows[judged.grid.index(row)].lowest, formula, formula.unjudged(),
                    formula.floats.count, row, first, word);
}

/// Which of the 32 keys from `first`, a multiple of 32, the row sees.
MASKWISE_DEVICE Word visible_word(const PlanView& plan, RowId row, const RowSummary& summary,
                                  Key first) {
  Word word = word_between(summary.begin, summary.end, first);
  if (summary.is_solid || word == 0) return word;
  if (plan.bits != nullptr) return plan.bits[(plan.grid.index(row) * plan.words()) + (first / 32)];
  word = drop_hidden(plan.formula, row, first, word);
  return drop_below(summary.lowest, plan.formula, 0, plan.formula.unjudged(), row, first, word);
}

}  // namespace maskwise::detail::gpu

// Works each row of a plan out once. A thread block takes a block of rows, and a warp one row.
#include "mask/gpu/sequences.h"
#include "mask/gpu/tally.h"

namespace maskwise::detail::gpu {
namespace {

MASKWISE_DEVICE void apply(const Rule& rule, const Located& found, const PlanView& plan,
                           RowId row) {
  const Members& keys = found.keys;
  if (rule.kind == Rule::Kind::kAnchor) {
    const Index anchor = keys.first + aligned_position(found.place, rule.band.align);
    const_cast<Index*>(plan.anchors)[plan.grid.index(row)] = anchor;
    return;
  }
  Range positions{0, keys.count};
  if (rule.kind == Rule::Kind::kBand)
    positions = overlap(positions, rule.band.positions(found.place));
  if (rule.kind == Rule::Kind::kPrefix)
    positions.end = smaller(positions.end, number_at(rule.lengths, row.batch, 0));
  // Keys of other sequences in between are left for the sequence's own stretch to hide.
  const Key* list = rule.kind == Rule::Kind::kSequence ? keys.list : nullptr;
  rule.stretches[plan.grid.index(row)] =
      positions.empty() ? Stretch{} : Stretch{keys.at(positions.begin),
                                              keys.at(positions.end - 1) + 1,
                                              list,
                                              nullptr,
                                              keys.count,
                                              0,
                                              false};
}

/// T is the type that the plan's floats are added up in.
template <class T>
class RowReader {
 public:
  MASKWISE_DEVICE RowReader(const PlanView& plan, RowId row) : plan_(plan), row_(row) {}

  /// Adds the row's pairs to those of its cells, and returns whether its floats add anything.
  MASKWISE_DEVICE bool summarise(int* cell_pairs) {
    if (plan_.formula.floats.count > 0) find_levels();
    const bool hides = is_far_below(lowest_, top_);
    if (hides) lowest_ = kInfinity<T>;
    KeyTally tally;
    for_each_chunk([&](Word word, Key first) {
      if (hides) word = drop_far_below(word, first);
      tally.add(word, first);
      if (word != 0) atomic_add(cell_pairs + (first >> plan_.cell_shift), count_bits(word));
      if (plan_.bits != nullptr && first < plan_.keys) {
        plan_.bits[(plan_.grid.index(row_) * plan_.words()) + (first / 32)] = word;
      }
    });
    tally.join();
    lowest_ = smallest_of_lanes(lowest_);
    if (lane_index() == 0) {
      plan_.rows[plan_.grid.index(row_)] = {tally.begin, tally.end, hides ? lowest_ : -kInfinity<T>,
                                            tally.is_solid()};
    }
    // Without a NaN, entries that are all 0 are those whose extremes are.
    return ballot(has_nan_) != 0 || plan_.formula.judged.count > 0 ||
           (tally.count > 0 && plan_.formula.floats.count > 0 && (top_ != 0 || lowest_ != 0));
  }

 private:
  static constexpr Key kChunkKeys = kLanes * 32;
  static constexpr int kLoadsInFlight = 4;

  /// Calls `use(word, first)` in all lanes, each with its own word of what the tables show.
  template <class Use>
  MASKWISE_DEVICE void for_each_chunk(const Use& use) const {
    for (Key chunk = 0; chunk < plan_.keys; chunk += kChunkKeys) {
      if (plan_.bits == nullptr) chunk = skip_hidden(plan_.formula, row_, chunk) / 32 * 32;
      if (chunk >= plan_.keys) return;
      const Key first = chunk + (lane_index() * 32);
      const Word inside = word_between(0, plan_.keys, first);
      use(inside == 0 ? 0 : drop_hidden(plan_.formula, row_, first, inside), first);
    }
  }

  /// The lanes go through each other's words together, so that they read neighbouring entries.
  /// Calls `use(owner, is_shown, value)` in all lanes.
  template <class Use>
  MASKWISE_DEVICE void for_each_value(Word word, Key first, const Use& use) const {
    const Word owners = ballot(word != 0);
    for (int owner = 0; owner < kLanes; owner += kLoadsInFlight) {
      if (((owners >> owner) & ((1U << kLoadsInFlight) - 1)) == 0) continue;
      bool is_shown[kLoadsInFlight];
      Key keys[kLoadsInFlight];
      T values[kLoadsInFlight] = {};
      MASKWISE_UNROLLED
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        is_shown[turn] = ((shuffle(word, owner + turn) >> lane_index()) & 1U) != 0;
        keys[turn] = first + ((owner + turn - lane_index()) * 32) + lane_index();
      }
      for (int index = 0; index < plan_.formula.unjudged(); ++index) {
        const Tensor& array = plan_.formula.floats.items[index];
        const Row entries = array.row(row_.batch, row_.head, row_.query);
        with_float_type(entries.dtype, [&]<class Stored>(Stored) {
          MASKWISE_UNROLLED
          for (int turn = 0; turn < kLoadsInFlight; ++turn) {
            if (is_shown[turn])
              values[turn] = add_entry(values[turn], convert<T>(entries.at<Stored>(keys[turn])));
          }
        });
      }
      MASKWISE_UNROLLED
      for (int turn = 0; turn < kLoadsInFlight; ++turn)
        use(owner + turn, is_shown[turn], values[turn]);
    }
  }

  MASKWISE_DEVICE void find_levels() {
    for_each_chunk([&](Word word, Key first) {
      for_each_value(word, first, [&](int /*owner*/, bool is_shown, T value) {
        if (!is_shown) return;
        top_ = larger(top_, value);
        lowest_ = smaller(lowest_, value);
        has_nan_ = has_nan_ || std::isnan(value);
      });
    });
    top_ = largest_of_lanes(top_);
    lowest_ = smallest_of_lanes(lowest_);
  }

  MASKWISE_DEVICE Word drop_far_below(Word word, Key first) {
    Word left = 0;
    for_each_value(word, first, [&](int owner, bool is_shown, T value) {
      is_shown = is_shown && !is_far_below(value, top_);
      if (is_shown) lowest_ = smaller(lowest_, value);
      const Word shown = ballot(is_shown);
      if (owner == lane_index()) left = shown;
    });
    return left;
  }

  const PlanView& plan_;
  RowId row_;
  T top_ = kLowest<T>;
  T lowest_ = kInfinity<T>;
  bool has_nan_ = false;
};

template <class T>
struct Summarise {
  static constexpr int kThreads = 512;

  struct Arguments {
    Structure structure;
    PlanView plan;
  };

  static MASKWISE_DEVICE void apply_rules(const Structure& structure, const PlanView& plan,
                                          RowId row) {
    for (int scope = 0; scope < structure.scopes.count; ++scope) {
      const Sequences all{structure.divisions, structure.scopes.items[scope], row.batch};
      const Located found = locate(all, static_cast<Key>(row.query), plan.queries, plan.keys);
      for (const Rule& rule : structure.rules) {
        if (int{rule.scope} == scope) apply(rule, found, plan, row);
      }
    }
  }

  /// One warp's job.
  static MASKWISE_DEVICE void write_block(const PlanView& plan, RowId first, int rows,
                                          const int* cell_pairs, bool is_biased) {
    Index visible = 0;
    Index area = 0;
    for (int word = 0; word < plan.cell_words(); ++word) {
      const int cell = (word * 32) + lane_index();
      const Index keys =
          smaller(plan.keys - (Index{cell} << plan.cell_shift), Index{1} << plan.cell_shift);
      const int pairs = cell < plan.cell_count() ? cell_pairs[cell] : 0;
      const Cells cells{ballot(pairs > 0), ballot(pairs > 0 && pairs == rows * keys)};
      if (lane_index() == 0) plan.cells[(Index{block_index()} * plan.cell_words()) + word] = cells;
      visible += pairs;
      area += pairs > 0 ? rows * keys : 0;
    }
    Key begin = plan.keys;
    Key end = 0;
    for (int row = lane_index(); row < rows; row += kLanes) {
      const RowSummary& summary = plan.rows[plan.grid.index(first) + row];
      if (summary.begin == summary.end) continue;
      begin = smaller(begin, summary.begin);
      end = larger(end, summary.end);
    }
    visible = sum_of_lanes(visible);
    area = sum_of_lanes(area);
    const BlockSummary block{smallest_of_lanes(begin), largest_of_lanes(end),
                             area == 0 ? 1 : static_cast<float>(visible) / static_cast<float>(area),
                             is_biased};
    if (lane_index() == 0) plan.blocks[block_index()] = block;
  }

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const PlanView& plan = a.plan;
    RowId first = plan.block_grid().id(block_index());
    first.query *= kBlockRows;
    const auto rows =
        static_cast<int>(smaller<Index>(kBlockRows, plan.grid.shape[2] - first.query));
    const auto row_at = [&](int row) { return RowId{first.batch, first.head, first.query + row}; };
    int* cell_pairs = shared_at<int>(0);
    for (int cell = thread_index(); cell < plan.cell_count(); cell += kThreads)
      cell_pairs[cell] = 0;
    if (thread_index() < rows) apply_rules(a.structure, plan, row_at(thread_index()));
    sync_block();
    bool is_biased = false;
    for (int row = warp_index(); row < rows; row += kThreads / kLanes) {
      is_biased = RowReader<T>(plan, row_at(row)).summarise(cell_pairs) || is_biased;
    }
    is_biased = sync_block_any(is_biased);
    if (warp_index() == 0) write_block(plan, first, rows, cell_pairs, is_biased);
  }
};

}  // namespace

void summarise(const Stream& stream, const Structure& structure, const PlanView& plan) {
  const auto start = [&]<class T>(T) {
    launch<Summarise<T>>(stream, plan.block_grid().rows(), plan.cell_count() * sizeof(int),
                         {structure, plan});
  };
  // Most GPUs are slow at float64, which only a sum of arrays or a float64 array needs.
  const auto& floats = plan.formula.floats;
  const bool is_wide = plan.formula.unjudged() > 1 || floats.items[0].dtype == DType::kFloat64;
  is_wide ? start(0.0) : start(0.0F);
}

}  // namespace maskwise::detail::gpu

// Hashes a plan, so that processes can tell whether they hold the same one.
#include <bit>
#include <cstdlib>
#include <unordered_map>

#include "base/dropout.h"
#include "partition/tokens.h"

namespace maskwise::detail {
namespace {

class Hash {
 public:
  template <class... Numbers>
  void add(Numbers... numbers) {
    ((state_ = mix(state_ + static_cast<std::uint64_t>(numbers))), ...);
  }

  template <class Numbers>
  void add_all(const Numbers& numbers) {
    for (const auto number : numbers) add(number);
  }

  void add_float(double value) { add(std::bit_cast<std::uint64_t>(value)); }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

/// A set counts by its members, because its number depends on how threads shared the planning.
void add_rows(const PlanData& plan, Hash& hash) {
  std::unordered_map<SetId, Hash> sets;
  std::vector<Key> storage;
  hash.add_all(plan.rows.shape);
  hash.add_all(plan.rows.starts);
  for (const Span& span : plan.rows.spans) {
    hash.add(span.begin, span.end);
    if (span.set == kSolid) continue;
    const auto [entry, is_new] = sets.try_emplace(std::abs(span.set));
    if (is_new) entry->second.add_all(members_of(plan.sets, entry->first, storage));
    hash.add(span.set > 0, entry->second.value());
  }
}

void add_bias(const Bias& bias, Hash& hash) {
  if (bias.listed) {
    hash.add_all(bias.listed->starts);
    hash.add_all(bias.listed->keys);
    for (const double value : bias.listed->values) hash.add_float(value);
    return;
  }
  hash.add_all(bias.values.shape);
  const RowGrid grid = grid_of(bias.values);
  for (RowId id{}; grid.holds(id); grid.advance(id)) {
    const Row row = bias.values.row(id.batch, id.head, id.query);
    for (Index key = 0; key < row.size; ++key) hash.add_float(row.get<double>(key));
  }
}

}  // namespace

std::uint64_t fingerprint(const Plan& plan) {
  const PlanData& data = on_host(plan);
  Hash hash;
  hash.add(data.shape.batch, data.shape.heads, data.shape.queries, data.shape.keys);
  add_rows(data, hash);
  for (const Bias& bias : data.biases) add_bias(bias, hash);
  return hash.value();
}

}  // namespace maskwise::detail

// Sets of keys as std::set, to compare the library's packed ones with.
#pragma once

#include <set>
#include <vector>

#include "plan/key_sets.h"
#include "support/random.h"

namespace maskwise::test {

using Keys = std::set<detail::Key>;

inline constexpr detail::Key kKeys = 300;

inline detail::Range random_range(Random& random) {
  const Index begin = random.between(0, kKeys);
  return random.chance(0.2) ? detail::Range{0, kKeys}
                            : detail::Range{begin, random.between(begin, kKeys)};
}

/// Sparse or dense, scattered or in runs.
inline Keys random_keys(Random& random) {
  const detail::Range range = random_range(random);
  const double density = random.pick({0.0, 0.01, 0.03, 0.5, 0.98, 1.0});
  const auto run = random.pick<Index>({1, 1, 20});
  Keys keys;
  bool is_member = false;
  for (Index key = range.begin; key < range.end; ++key) {
    if (key % run == 0) is_member = random.chance(density);
    if (is_member) keys.insert(static_cast<detail::Key>(key));
  }
  return keys;
}

/// The keys of `range` that are in `keys`, or with `members` false those that are not.
inline Keys within(const Keys& keys, detail::Range range, bool members = true) {
  Keys found;
  for (auto key = static_cast<detail::Key>(range.begin); key < range.end; ++key) {
    if (keys.contains(key) == members) found.insert(key);
  }
  return found;
}

/// Bit i stands for key `range.begin + i`.
inline std::vector<detail::Word> to_bits(const Keys& keys, detail::Range range) {
  std::vector<detail::Word> bits(detail::divide_up(range.size(), 32));
  for (const Index key : within(keys, range)) {
    bits[(key - range.begin) / 32] |= 1U << ((key - range.begin) % 32);
  }
  return bits;
}

/// The keys that a row's spans hold.
inline Keys keys_of(const detail::KeySets& sets, detail::Spans row) {
  std::vector<detail::Word> bits(detail::divide_up(kKeys, 32));
  for (const detail::Span& span : row) sets.mark(span, {0, kKeys}, bits.data());
  Keys keys;
  for (detail::Key key = 0; key < kKeys; ++key) {
    if (detail::is_set(bits, key)) keys.insert(key);
  }
  return keys;
}

inline std::vector<detail::Key> in_order(const Keys& keys) { return {keys.begin(), keys.end()}; }

}  // namespace maskwise::test

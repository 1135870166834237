// One generator for each kind of mask, with index arguments of every width and stride.
#include "support/random_masks.h"

#include <algorithm>
#include <string>

#include "support/short_floats.h"

namespace maskwise::test {
namespace {

using enum DType;

/// Holds every number from -1 to `largest` if `is_signed`, and from 0 otherwise.
DType random_integer_type(Random& random, Index largest, bool is_signed = false) {
  if (largest < 128 && random.chance(0.3)) return is_signed || random.chance(0.5) ? kInt8 : kUInt8;
  if (is_signed || random.chance(0.5)) return random.pick({kInt16, kInt32, kInt64});
  return random.pick({kUInt16, kUInt32, kUInt64});
}

Index one_or(Random& random, Index size) { return random.chance(0.3) ? 1 : size; }

/// One number up to `largest` for each batch row, or one for all.
Array random_lengths(Random& random, Index batch, Index largest) {
  const DType dtype = random_integer_type(random, largest);
  const Axes shape = {1, 1, 1, one_or(random, batch)};
  Array lengths(dtype, shape, random_storage(random, true));
  lengths.fill([&](const Axes&) {
    return random.chance(0.2) ? random.pick<Index>({0, largest}) : random.between(0, largest);
  });
  return lengths;
}

Index number(const Array& array, Index row, Index entry) {
  return static_cast<Index>(array.get({0, 0, row, entry}));
}

Align random_align(Random& random) { return random.pick({Align::kTopLeft, Align::kBottomRight}); }

MaskSpec random_window(Random& random, const Shape& shape) {
  const auto reach = [&]() -> std::optional<Index> {
    if (random.chance(0.2)) return {};
    return random.between(0, random.pick<Index>({0, 5, 40, shape.keys}));
  };
  const auto left = reach();
  const auto right = reach();
  return window_spec(left, right, random_align(random));
}

MaskSpec random_prefix(Random& random, const Shape& shape) {
  const Array lengths = random_lengths(random, shape.batch, (shape.keys / 2) + 2);
  return MaskSpec::of_places(prefix(lengths.short_view()), "prefix",
                             [=](Index batch, const Place&, const Place& key) {
                               return key.position < number(lengths, 0, batch);
                             });
}

MaskSpec random_padding(Random& random, const Shape& shape) {
  const Array keys = random_lengths(random, shape.batch, shape.keys);
  const Array queries = random_lengths(random, shape.batch, shape.queries);
  const bool pads_queries = random.chance(0.5);
  return MaskSpec::of_sequences(
      pads_queries ? padding(keys.short_view(), queries.short_view()) : padding(keys.short_view()),
      "padding", [=](bool is_key, Index batch, Index token) {
        if (!is_key && !pads_queries) return 0;
        return token < number(is_key ? keys : queries, 0, batch) ? 0 : -1;
      });
}

/// Runs of a few ids, which may come back later in the row.
Array random_ids(Random& random, Index batch, Index tokens) {
  const DType dtype = random_integer_type(random, 4, true);
  const Axes shape = {1, 1, one_or(random, batch), tokens};
  Array ids(dtype, shape, random_storage(random, false));
  const double change = random.pick({0.02, 0.1, 0.9});
  Index id = 0;
  ids.fill([&](const Axes&) { return id = random.chance(change) ? random.between(-1, 4) : id; });
  return ids;
}

MaskSpec random_documents(Random& random, const Shape& shape) {
  const Array ids = random_ids(random, shape.batch, shape.queries);
  const bool shared = shape.queries == shape.keys && random.chance(0.7);
  const Array key_ids = shared ? ids : random_ids(random, shape.batch, shape.keys);
  return MaskSpec::of_sequences(
      shared ? documents(ids.short_view(1)) : documents(ids.short_view(1), key_ids.short_view(1)),
      "documents", [=](bool is_key, Index batch, Index token) {
        return number(is_key ? key_ids : ids, batch, token);
      });
}

struct Slots {
  std::vector<Index> offsets;
  std::vector<Index> lengths;
};

Slots random_slots(Random& random, Index sequences, Index tokens, bool has_gaps) {
  Slots slots;
  for (Index entry = 0; entry <= sequences; ++entry) {
    slots.offsets.push_back(random.between(0, tokens));
  }
  std::ranges::sort(slots.offsets);
  if (random.chance(0.8)) slots.offsets.front() = 0;
  if (random.chance(0.7)) slots.offsets.back() = tokens;
  for (Index slot = 0; slot < sequences; ++slot) {
    const Index size = slots.offsets[slot + 1] - slots.offsets[slot];
    slots.lengths.push_back(has_gaps ? random.between(size / 2, size) : size);
  }
  return slots;
}

MaskSpec random_ragged(Random& random, const Shape& shape) {
  const Index sequences = random.between(1, 6);
  const bool has_gaps = random.chance(0.5);
  const bool shared = shape.queries <= shape.keys && random.chance(0.5);
  const Slots queries = random_slots(random, sequences, shape.queries, has_gaps);
  const Slots keys = shared ? queries : random_slots(random, sequences, shape.keys, has_gaps);
  const auto given = [](bool is_given, const std::vector<Index>& list) {
    return is_given ? std::optional<Indices>(list) : std::nullopt;
  };
  return MaskSpec::of_sequences(
      ragged(queries.offsets, given(!shared, keys.offsets), given(has_gaps, queries.lengths),
             given(has_gaps && !shared, keys.lengths)),
      "ragged", [=](bool is_key, Index, Index token) -> Index {
        const Slots& slots = is_key ? keys : queries;
        for (Index slot = 0; slot < sequences; ++slot) {
          const Index position = token - slots.offsets[slot];
          if (position >= 0 && position < slots.lengths[slot]) return slot;
        }
        return -1;
      });
}

/// Scattered pairs or blocks, from nearly none to nearly all.
MaskSpec random_dense(Random& random, const Shape& shape) {
  const bool is_float = random.chance(0.3);
  DType dtype = kBool;
  if (is_float || random.chance(0.4)) {
    dtype = is_float ? random_float_type(random) : random_integer_type(random, 3);
  }
  Array array = random_score_array(random, dtype, shape);
  const double density = random.pick({0.005, 0.03, 0.2, 0.5, 0.97});
  const auto block = random.pick<Index>({1, 1, 1, 7, 32});
  Array blocks(kBool, {1, array.shape()[1], (shape.queries / block) + 1, (shape.keys / block) + 1});
  blocks.fill([&](const Axes&) { return random.chance(density); });
  array.fill([&](const Axes& pair) -> double {
    const bool shown = block == 1 ? random.chance(density)
                                  : blocks.get({0, pair[1], pair[2] / block, pair[3] / block}) != 0;
    if (is_float) return shown ? 0 : -kInfinity;
    return shown ? static_cast<double>(random.between(1, dtype == kBool ? 1 : 3)) : 0;
  });
  return dense_spec(array);
}

MaskSpec random_select(Random& random, const Shape& shape) {
  const DType dtype = random_integer_type(random, shape.keys, true);
  const Axes sizes = {one_or(random, shape.batch), one_or(random, shape.heads),
                      one_or(random, shape.queries), random.pick<Index>({0, 1, 1, 3, 40})};
  Array indices(dtype, sizes, random_storage(random, true));
  indices.fill([&](const Axes&) { return random.between(-3, shape.keys - 1); });
  Array listed(kBool, {sizes[0], sizes[1], sizes[2], shape.keys});
  listed.fill([](const Axes&) { return 0; });
  for_each_position(sizes, [&](const Axes& at) {
    const auto key = static_cast<Index>(indices.get(at));
    if (key >= 0) listed.set({at[0], at[1], at[2], key}, 1);
  });
  return MaskSpec::of_pairs(select(indices.short_view(1)), "select",
                            [=](const Axes& pair) { return listed.get(pair) != 0; }, {indices});
}

/// Entries in any order, some repeated, some of which add up to zero.
MaskSpec random_sparse(Random& random, const Shape& shape) {
  const Axes sizes = {one_or(random, shape.batch), one_or(random, shape.heads),
                      one_or(random, shape.queries), shape.keys};
  const Index entries = count(sizes) / random.pick({1, 10, 200});
  const auto random_list = [&](DType dtype, Index low, Index high) {
    Array list(dtype, {1, 1, 1, entries}, random_storage(random, false));
    list.fill([&](const Axes&) { return random.between(low, high); });
    return list;
  };
  const int first_axis = sizes[0] > 1 ? 0 : random.pick({0, sizes[1] > 1 ? 1 : 2});
  SparseArray array;
  std::vector<Array> lists;
  for (int axis = 0; axis < 4; ++axis) {
    lists.push_back(random_list(random_integer_type(random, sizes[axis]), 0, sizes[axis] - 1));
    if (axis < first_axis) continue;
    array.shape.push_back(sizes[axis]);
    array.coordinates.push_back(lists.back().short_view(1));
  }
  lists.push_back(random_list(kInt8, -1, 2));
  array.values = lists.back().short_view(1);

  Array sums(kInt32, sizes);
  sums.fill([](const Axes&) { return 0; });
  for (Index entry = 0; entry < entries; ++entry) {
    Axes pair{};
    for (int axis = 0; axis < 4; ++axis) pair[axis] = number(lists[axis], 0, entry);
    sums.set(pair, sums.get(pair) + lists.back().get({0, 0, 0, entry}));
  }
  return MaskSpec::of_pairs(
      sparse(array), "sparse", [=](const Axes& pair) { return sums.get(pair) != 0; }, lists);
}

/// Asked pair by pair, or by region with answers that broadcast along some axes.
MaskSpec random_predicate(Random& random, const Shape& shape) {
  Array table = random_score_array(random, kBool, shape);
  const double density = random.pick({0.02, 0.5, 0.95});
  table.fill([&](const Axes&) { return random.chance(density); });
  const Rule rule = [=](const Axes& pair) { return table.get(pair) != 0; };
  if (random.chance(0.5)) {
    return MaskSpec::of_pairs(predicate([=](Index batch, Index head, Index query, Index key) {
                                return rule({batch, head, query, key});
                              }),
                              "predicate", rule);
  }
  const auto answer = [=](const Region& region, const RegionReader& read) {
    Axes sizes{};
    for (int axis = 0; axis < 4; ++axis)
      sizes[axis] = std::min(region.size[axis], table.shape()[axis]);
    Array answers(kBool, sizes);
    answers.fill([&](Axes pair) {
      for (int axis = 0; axis < 4; ++axis) pair[axis] += region.first[axis];
      return rule(pair);
    });
    read(answers.short_view());
  };
  return MaskSpec::of_pairs(predicate_by_region(answer), "predicate_by_region", rule);
}

MaskSpec random_causal(Random& random, const Shape& /*shape*/) {
  return causal_spec(random_align(random));
}

/// From long chains to bushes, after a cached prefix or with an entry for every key.
MaskSpec random_tree(Random& random, const Shape& shape) {
  if (shape.queries > shape.keys) return random_causal(random, shape);
  const Index tokens =
      random.pick({shape.queries, shape.keys, random.between(shape.queries, shape.keys)});
  const Index cached = shape.keys - tokens;
  const DType dtype = random_integer_type(random, tokens, true);
  const Axes sizes = {1, 1, one_or(random, shape.batch), tokens};
  Array parents(dtype, sizes, random_storage(random, false));
  const double branching = random.pick({0.03, 0.3, 1.0});
  const auto reach = random.pick<Index>({3, tokens});
  parents.fill([&](const Axes& at) {
    const Index last = at[3] - 1;
    return random.chance(branching) ? random.between(std::max<Index>(last - reach, -1), last)
                                    : last;
  });
  return MaskSpec::of_tree(tree(parents.short_view(1)), "tree", [=](Index batch, Index key) {
    return key < cached ? key - 1 : cached + number(parents, batch, key - cached);
  });
}

/// Among other tokens, which lets it be smaller than the call.
MaskSpec random_grid(Random& random, const Shape& shape) {
  Index room = std::min(shape.queries, shape.keys) - 1;
  if (room < 1) return random_causal(random, shape);
  const Edges edges = random.pick({Edges::kShift, Edges::kClip});
  std::vector<Index> lengths;
  std::vector<Index> sizes;
  std::vector<Index> steps;
  for (Index left = random.between(1, 3); left > 0; --left) {
    lengths.push_back(left == 1 ? room : random.between(1, std::min<Index>(room, 7)));
    steps.push_back(random.between(1, std::min<Index>(lengths.back(), 3)));
    sizes.push_back(
        random.between(1, (lengths.back() / steps.back()) + (edges == Edges::kClip ? 2 : 0)));
    room /= lengths.back();
  }
  const auto shows = [=](const Axes& pair) {
    Index query = pair[2] - 1;
    Index key = pair[3] - 1;
    for (Index axis = std::ssize(lengths) - 1; axis >= 0 && query >= 0 && key >= 0; --axis) {
      const Index length = lengths[axis];
      const Index step = steps[axis];
      const Index reach = (sizes[axis] - 1) * step;
      Index first = (query % length) - (sizes[axis] / 2 * step);
      while (edges == Edges::kShift && first < 0) first += step;
      while (edges == Edges::kShift && first + reach >= length) first -= step;
      const Index ahead = (key % length) - first;
      if (ahead < 0 || ahead > reach || ahead % step != 0) return false;
      query /= length;
      key /= length;
    }
    return query == 0 && key == 0;
  };
  return MaskSpec::of_pairs(neighborhood(lengths, sizes, steps, edges, 1), "neighborhood", shows);
}

MaskSpec random_blocks(Random& random, const Shape& shape) {
  const BlockSize size{random.pick<Index>({1, 3, 16, 64}), random.pick<Index>({2, 7, 32, 50})};
  const Shape small{shape.batch, shape.heads, (shape.queries + size.queries - 1) / size.queries,
                    (shape.keys + size.keys - 1) / size.keys};
  if (random.chance(0.5)) {
    Array array = random_score_array(random, random.pick({kBool, kInt32}), small);
    array.fill([&](const Axes&) { return random.chance(0.4); });
    return MaskSpec::of_pairs(
        dense(array.short_view(), size), "dense in blocks", [=](const Axes& at) {
          return array.get({at[0], at[1], at[2] / size.queries, at[3] / size.keys}) != 0;
        });
  }
  const Axes sizes = {one_or(random, small.batch), one_or(random, small.heads),
                      one_or(random, small.queries), random.pick<Index>({0, 1, 3, 9})};
  Array indices(kInt16, sizes, random_storage(random, true));
  indices.fill([&](const Axes&) { return random.between(-2, small.keys - 1); });
  return MaskSpec::of_pairs(select(indices.short_view(1), size), "select in blocks",
                            [=](const Axes& at) {
                              const Index block = at[3] / size.keys;
                              for (Index entry = 0; entry < sizes[3]; ++entry) {
                                if (indices.get({at[0], at[1], at[2] / size.queries, entry}) ==
                                    static_cast<double>(block))
                                  return true;
                              }
                              return false;
                            });
}

MaskSpec random_leaf(Random& random, const Shape& shape) {
  return random.pick({random_causal, random_window, random_prefix, random_padding, random_documents,
                      random_ragged, random_dense, random_dense, random_select, random_sparse,
                      random_predicate, random_tree, random_grid, random_blocks})(random, shape);
}

}  // namespace

DType random_float_type(Random& random) {
  return random.pick({kFloat32, kFloat32, kFloat64, kBFloat16, kFloat16});
}

Array random_score_array(Random& random, DType dtype, const Shape& shape) {
  const Axes sizes = {one_or(random, shape.batch), one_or(random, shape.heads),
                      one_or(random, shape.queries), random.chance(0.1) ? 1 : shape.keys};
  return {dtype, sizes, random_storage(random, true)};
}

MaskSpec random_mask(Random& random, const Shape& shape, int depth) {
  if (depth == 0) return random_leaf(random, shape);
  MaskSpec mask;
  if (random.chance(0.25)) {
    mask = random_leaf(random, shape);
  } else {
    const MaskSpec first = random_mask(random, shape, depth - 1);
    const MaskSpec second = random_mask(random, shape, depth - 1);
    mask = random.chance(0.6) ? first & second : first | second;
  }
  return random.chance(0.2) ? ~mask : mask;
}

MaskSpec scattered_mask(Random& random, const Shape& shape, double density) {
  Array array(kBool, axes_of(shape));
  array.fill([&](const Axes&) { return random.chance(density); });
  return dense_spec(array);
}

}  // namespace maskwise::test

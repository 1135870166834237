// Checks the arguments of padding, documents and ragged, and labels tokens by them.
#include "mask/division.h"

#include "base/parallel.h"

namespace maskwise::detail {
namespace {

using enum IndexArray::Holds;

void fill(const Padding& mask, Index batches, Sides& sides) {
  sides.keys.lengths.emplace(mask.key_lengths, kNumbers, batches, "padding", "key_lengths");
  if (!mask.query_lengths) return;
  sides.queries.lengths.emplace(*mask.query_lengths, kNumbers, batches, "padding", "query_lengths");
}

void fill(const Documents& mask, Index batches, Sides& sides) {
  const auto give = [](Side& side, const IndexArray& ids, const char* advice) {
    if (ids.size() != side.tokens) {
      ids.reject_shape(", but there are ", side.tokens, " ", side.name, ".", advice);
    }
    side.ids = ids;
  };
  const IndexArray ids(mask.ids, kLists, batches, "documents", "ids");
  give(sides.queries, ids, "");
  if (mask.key_ids) {
    give(sides.keys, {*mask.key_ids, kLists, batches, "documents", "key_ids"}, "");
  } else {
    give(sides.keys, ids, " Pass their ids as key_ids.");
    sides.are_alike = true;
  }
}

void fill(const Ragged& mask, Index batches, Sides& sides) {
  const IndexArray offsets(mask.offsets, kLists, batches, "ragged", "offsets");
  if (offsets.size() == 0) offsets.reject_shape("; expected one more entry than sequences.");
  const Index sequences = offsets.size() - 1;
  const auto read = [&](const std::optional<Indices>& indices, const char* argument, Index size) {
    std::optional<IndexArray> array;
    if (indices) array.emplace(*indices, kLists, batches, "ragged", argument);
    if (array && array->size() != size) {
      array->reject_shape("; expected ", size, " entries, since offsets has ", sequences,
                          " sequences.");
    }
    return array;
  };
  sides.are_alike = !mask.key_offsets && !mask.key_lengths;
  sides.queries.offsets = offsets;
  sides.keys.offsets = read(mask.key_offsets, "key_offsets", sequences + 1).value_or(offsets);
  sides.queries.lengths = read(mask.lengths, "lengths", sequences);
  sides.keys.lengths =
      sides.are_alike ? sides.queries.lengths : read(mask.key_lengths, "key_lengths", sequences);
}

std::vector<Piece> equal_ids(const IndexArray& ids, Index batch, bool clamps) {
  std::vector<Piece> pieces;
  Ticker ticker;
  for (Index begin = 0, end = 0; begin < ids.size(); begin = end) {
    const Index id = ids.at(batch, begin);
    while (end < ids.size() && ids.at(batch, end) == id) ++end;
    if (!clamps && id == std::numeric_limits<Index>::max()) {  // Larger ones all read as this one.
      ids.reject_entry(batch, begin, " or more; expected an id below that.");
    }
    if (id >= 0) pieces.push_back({{begin, end}, id});
    ticker.tick(8 * (end - begin));
  }
  return pieces;
}

void check_within(const IndexArray& array, Index batch, Index entry, const Side& side) {
  const Index value = array.at(batch, entry);
  if (value >= 0 && value <= side.tokens) return;
  array.reject_entry(batch, entry, "; expected 0 to ", side.tokens, ", the number of ", side.name,
                     ".");
}

void check_slots(const IndexArray& offsets, const Side& side, Index batch) {
  check_within(offsets, batch, 0, side);
  for (Index entry = 1; entry < offsets.size(); ++entry) {
    check_within(offsets, batch, entry, side);
    const Range slot{offsets.at(batch, entry - 1), offsets.at(batch, entry)};
    if (slot.size() < 0) {
      offsets.reject_entry(batch, entry, ", below the ", slot.begin,
                           " before it. Offsets are running totals, and can't decrease.");
    }
    if (side.lengths && !Range{0, slot.size() + 1}.contains(side.lengths->at(batch, entry - 1))) {
      side.lengths->reject_entry(batch, entry - 1, "; expected 0 to ", slot.size(),
                                 ", the size of its slot.");
    }
  }
}

}  // namespace

bool Side::varies_by_batch() const {
  const auto varies = [](const auto& array) { return array && array->varies_by_batch(); };
  return varies(ids) || varies(offsets) || varies(lengths);
}

Sides sides_of(const Division& division, const Shape& shape) {
  Sides sides{{shape.queries, "queries"}, {shape.keys, "keys"}, false};
  std::visit([&](const auto& mask) { fill(mask, shape.batch, sides); }, division);
  return sides;
}

std::vector<Piece> label_tokens(const Side& side, Index batch, bool clamps) {
  if (side.ids) return equal_ids(*side.ids, batch, clamps);
  if (!clamps && side.offsets) check_slots(*side.offsets, side, batch);
  if (!clamps && !side.offsets && side.lengths) check_within(*side.lengths, batch, 0, side);

  std::vector<Piece> pieces;
  Range slot{0, side.offsets ? side.offsets->at(batch, 0) : 0};
  Ticker ticker;
  for (Index label = 0; label < (side.offsets ? side.offsets->size() - 1 : 1); ++label) {
    slot = {slot.end, side.offsets ? side.offsets->at(batch, label + 1) : side.tokens};
    slot.end = std::max(slot.begin, slot.end);
    const Index length = side.lengths ? side.lengths->at(batch, label) : side.tokens;
    const Range tokens = real_tokens(slot, length, side.tokens);
    if (!tokens.empty()) pieces.push_back({tokens, label});
    ticker.tick();
  }
  return pieces;
}

}  // namespace maskwise::detail

// Checks the arguments of padding, documents and ragged, and labels tokens by them.
#include "mask/division.h"

#include "mask/index_array.h"

namespace maskwise::detail {
namespace {

using enum IndexArray::Holds;

/// The queries or the keys.
struct Side {
  Index tokens;
  const char* name;
};

void add(std::vector<Piece>& pieces, Range tokens, Index label) {
  if (!tokens.empty()) pieces.push_back({tokens, label});
}

bool varies_by_batch(const std::optional<IndexArray>& array) {
  return array && array->varies_by_batch();
}

std::vector<Piece> real_tokens(const std::optional<IndexArray>& lengths, Index batch, Side side) {
  const Index length = lengths ? lengths->at(batch) : side.tokens;
  if (lengths && (length < 0 || length > side.tokens)) {
    lengths->reject_entry(batch, 0, "; expected 0 to ", side.tokens, ", the number of ", side.name,
                          ".");
  }
  std::vector<Piece> pieces;
  add(pieces, {0, length}, 0);
  return pieces;
}

Labeller bind(const Padding& mask, Index batches, Side queries, Side keys) {
  const IndexArray key_lengths(mask.key_lengths, kNumbers, batches, "padding", "key_lengths");
  std::optional<IndexArray> query_lengths;
  if (mask.query_lengths) {
    query_lengths.emplace(*mask.query_lengths, kNumbers, batches, "padding", "query_lengths");
  }
  return {key_lengths.varies_by_batch() || varies_by_batch(query_lengths),
          query_lengths.has_value(), [=](Index batch) {
            return Labels{real_tokens(query_lengths, batch, queries),
                          real_tokens(key_lengths, batch, keys)};
          }};
}

std::vector<Piece> equal_ids(const IndexArray& ids, Index batch) {
  std::vector<Piece> pieces;
  for (Index begin = 0, end = 0; begin < ids.size(); begin = end) {
    const Index id = ids.at(batch, begin);
    while (end < ids.size() && ids.at(batch, end) == id) ++end;
    if (id == std::numeric_limits<Index>::max()) {  // Larger ones would all read as this one.
      ids.reject_entry(batch, begin, " or more; expected an id below that.");
    }
    if (id >= 0) add(pieces, {begin, end}, id);
  }
  return pieces;
}

Labeller bind(const Documents& mask, Index batches, Side queries, Side keys) {
  const IndexArray ids(mask.ids, kLists, batches, "documents", "ids");
  if (ids.size() != queries.tokens)
    ids.reject_shape(", but there are ", queries.tokens, " queries.");
  std::optional<IndexArray> key_ids;
  if (mask.key_ids) {
    key_ids.emplace(*mask.key_ids, kLists, batches, "documents", "key_ids");
    if (key_ids->size() != keys.tokens) {
      key_ids->reject_shape(", but there are ", keys.tokens, " keys.");
    }
  } else if (ids.size() != keys.tokens) {
    ids.reject_shape(", but there are ", keys.tokens, " keys. Pass their ids as key_ids.");
  }
  return {ids.varies_by_batch() || varies_by_batch(key_ids), true, [=](Index batch) {
            Labels labels{equal_ids(ids, batch), {}};
            labels.keys = key_ids ? equal_ids(*key_ids, batch) : labels.queries;
            return labels;
          }};
}

std::vector<Piece> slots(const IndexArray& offsets, const std::optional<IndexArray>& lengths,
                         Index batch, Side side) {
  std::vector<Piece> pieces;
  Index previous = 0;
  for (Index entry = 0; entry < offsets.size(); ++entry) {
    const Index offset = offsets.at(batch, entry);
    if (offset < 0 || offset > side.tokens) {
      offsets.reject_entry(batch, entry, "; expected 0 to ", side.tokens, ", the number of ",
                           side.name, ".");
    }
    if (offset < previous) {
      offsets.reject_entry(batch, entry, ", below the ", previous,
                           " before it. Offsets are running totals, and can't decrease.");
    }
    if (entry > 0) {
      const Index slot = offset - previous;
      const Index length = lengths ? lengths->at(batch, entry - 1) : slot;
      if (lengths && (length < 0 || length > slot)) {
        lengths->reject_entry(batch, entry - 1, "; expected 0 to ", slot,
                              ", the size of its slot.");
      }
      add(pieces, {previous, previous + length}, entry - 1);
    }
    previous = offset;
  }
  return pieces;
}

Labeller bind(const Ragged& mask, Index batches, Side queries, Side keys) {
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
  const auto key_offsets = read(mask.key_offsets, "key_offsets", sequences + 1);
  const auto lengths = read(mask.lengths, "lengths", sequences);
  auto key_lengths = read(mask.key_lengths, "key_lengths", sequences);
  if (!key_offsets && !key_lengths) key_lengths = lengths;

  const bool varies = offsets.varies_by_batch() || varies_by_batch(key_offsets) ||
                      varies_by_batch(lengths) || varies_by_batch(key_lengths);
  return {varies, true, [=](Index batch) {
            return Labels{slots(offsets, lengths, batch, queries),
                          slots(key_offsets.value_or(offsets), key_lengths, batch, keys)};
          }};
}

}  // namespace

Labeller make_labeller(const Division& division, const Shape& shape) {
  return std::visit(
      [&](const auto& mask) {
        return detail::bind(mask, shape.batch, {shape.queries, "queries"}, {shape.keys, "keys"});
      },
      division);
}

}  // namespace maskwise::detail

// Joins the labels of several masks, and maps between tokens and positions.
#include "mask/sequences.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/parallel.h"

namespace maskwise::detail {
namespace {

struct Labels {
  std::vector<Piece> queries;
  std::vector<Piece> keys;
};

/// Filling new memory is slow enough that it has to allow interruption.
std::vector<Piece> copy_of(const std::vector<Piece>& pieces) {
  constexpr Index kAtOnce = 1 << 16;
  std::vector<Piece> copy;
  copy.reserve(pieces.size());
  for (Index first = 0; first < std::ssize(pieces); first += kAtOnce) {
    if (first > 0) allow_interruption();
    copy.insert(copy.end(), pieces.begin() + first,
                pieces.begin() + std::min(first + kAtOnce, std::ssize(pieces)));
  }
  return copy;
}

/// Renames the labels 0, 1, 2 and so on, and returns how many there are.
Index renumber(Labels& labels) {
  std::vector<Index> names;
  names.reserve(labels.queries.size() + labels.keys.size());
  Ticker ticker;
  for (const auto* side : {&labels.queries, &labels.keys}) {
    const Index before = std::ssize(names);
    for (const Piece& piece : *side) {
      names.push_back(piece.label);
      ticker.tick();
    }
    const auto middle = names.begin() + before;
    if (!std::is_sorted(middle, names.end())) std::sort(middle, names.end(), ticker.less());
    std::ranges::inplace_merge(names, middle);
    ticker.tick(8 * std::ssize(names));
    names.erase(std::ranges::unique(names).begin(), names.end());
  }
  for (auto* side : {&labels.queries, &labels.keys}) {
    Index next = 0;  // Labels usually rise one by one.
    for (Piece& piece : *side) {
      const bool guessed = next < std::ssize(names) && names[next] == piece.label;
      piece.label = guessed ? next : std::ranges::lower_bound(names, piece.label) - names.begin();
      next = piece.label + 1;
      ticker.tick();
    }
  }
  return std::ssize(names);
}

/// The tokens that both label, labelled by the pair.
std::vector<Piece> pair_up(const std::vector<Piece>& a, const std::vector<Piece>& b,
                           Index b_labels) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0, j = 0; i < a.size() && j < b.size();) {
    const Range tokens = overlap(a[i].tokens, b[j].tokens);
    if (!tokens.empty()) pieces.push_back({tokens, (a[i].label * b_labels) + b[j].label});
    ++(a[i].tokens.end < b[j].tokens.end ? i : j);
  }
  return pieces;
}

}  // namespace

Sequences::Sequences(std::vector<Sides> divisions, const Planning& planning)
    : divisions_(std::move(divisions)),
      planning_(planning),
      varies_by_batch_(std::ranges::any_of(divisions_, &Sides::varies_by_batch)) {}

bool Sequences::varies_by_query() const {
  return std::ranges::any_of(divisions_, &Sides::varies_by_query);
}

void Sequences::load(Index batch) {
  const auto label = [&, clamps = planning_.runtime.clamps_indices](const Sides& sides) {
    Labels found{label_tokens(sides.queries, batch, clamps), {}};
    const bool are_equal = sides.are_alike && sides.queries.tokens == sides.keys.tokens;
    found.keys = are_equal ? copy_of(found.queries) : label_tokens(sides.keys, batch, clamps);
    return found;
  };
  Labels labels = label(divisions_.front());
  Index count = renumber(labels);
  for (const Sides& sides : std::span(divisions_).subspan(1)) {
    Labels other = label(sides);
    const Index other_count = renumber(other);
    labels = {pair_up(labels.queries, other.queries, other_count),
              pair_up(labels.keys, other.keys, other_count)};
    count = renumber(labels);
  }

  sequences_.assign(count, {});
  Ticker ticker;
  const auto place = [&](const std::vector<Piece>& pieces, Key Sequence::* length,
                         std::vector<PlacedPiece>& placed) {
    placed.clear();
    placed.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      Key& so_far = sequences_[piece.label].*length;
      const Span tokens = make_span(piece.tokens);
      placed.push_back({tokens.begin, tokens.end, static_cast<Key>(piece.label), so_far});
      so_far += tokens.end - tokens.begin;
      ticker.tick();
    }
  };
  place(labels.queries, &Sequence::queries, query_pieces_);
  place(labels.keys, &Sequence::keys, key_pieces_);
  if (!std::ranges::is_sorted(key_pieces_, {}, &PlacedPiece::sequence)) {
    std::ranges::sort(key_pieces_, ticker.less(), [](const PlacedPiece& piece) {
      return std::pair(piece.sequence, piece.begin);
    });
  }
  for (Key piece = 0; piece < std::ssize(key_pieces_); ++piece) {
    Sequence& sequence = sequences_[key_pieces_[piece].sequence];
    if (sequence.pieces++ == 0) sequence.first_piece = piece;
    ticker.tick();
  }
  loaded_batch_ = batch;
  cursor_ = 0;
}

std::span<const Sequences::PlacedPiece> Sequences::key_pieces(Index sequence) const {
  return std::span(key_pieces_)
      .subspan(sequences_[sequence].first_piece, sequences_[sequence].pieces);
}

std::optional<Place> Sequences::locate(RowId row) {
  if (divisions_.empty()) return Place{0, row.query, planning_.shape.queries, planning_.shape.keys};
  const Index batch = varies_by_batch_ ? row.batch : 0;
  if (batch != loaded_batch_) load(batch);

  if (cursor_ > 0 && query_pieces_[cursor_ - 1].end > row.query) cursor_ = 0;
  while (cursor_ < query_pieces_.size() && query_pieces_[cursor_].end <= row.query) ++cursor_;
  if (cursor_ == query_pieces_.size() || query_pieces_[cursor_].begin > row.query) return {};
  const PlacedPiece& piece = query_pieces_[cursor_];
  const Sequence& sequence = sequences_[piece.sequence];
  return Place{piece.sequence, piece.position + row.query - piece.begin, sequence.queries,
               sequence.keys};
}

Range Sequences::keys_at(const Place& place, Range positions) const {
  positions = overlap(positions, {0, place.keys});
  if (positions.empty() || divisions_.empty()) return positions;
  const std::span<const PlacedPiece> pieces = key_pieces(place.sequence);
  if (pieces.size() == 1)
    return {pieces[0].begin + positions.begin, pieces[0].begin + positions.end};
  const auto key_at = [&](Index position) {
    const auto after =
        std::ranges::upper_bound(pieces.subspan(1), position, {}, &PlacedPiece::position);
    const PlacedPiece& piece = *(std::to_address(after) - 1);
    return piece.begin + position - piece.position;
  };
  return {key_at(positions.begin), key_at(positions.end - 1) + 1};
}

void Sequences::append_ranks(std::vector<Key>& ranks) const {
  ranks.resize(ranks.size() + planning_.shape.keys);
  const auto own = ranks.end() - planning_.shape.keys;
  std::iota(own, ranks.end(), 0);
  for (const PlacedPiece& piece : key_pieces_) {
    std::iota(own + piece.begin, own + piece.end,
              key_pieces(piece.sequence)[0].begin + piece.position);
  }
}

void Sequences::append_keys(const Place& place, std::vector<Span>& spans) {
  const std::span<const PlacedPiece> pieces = key_pieces(place.sequence);
  if (std::ssize(pieces) <= kMaxSolidSpans) {
    for (const PlacedPiece& piece : pieces) spans.push_back({piece.begin, piece.end, kSolid});
    return;
  }
  SetId& set = sequences_[place.sequence].set;
  if (set == kSolid) {
    std::vector<Key> keys;
    for (const PlacedPiece& piece : pieces) {
      for (Key key = piece.begin; key < piece.end; ++key) keys.push_back(key);
    }
    set = planning_.sets.add_list(keys);
  }
  spans.push_back({pieces.front().begin, pieces.back().end, set});
}

}  // namespace maskwise::detail

// The sequences inside which causal, window and prefix count positions.
#pragma once

#include <optional>
#include <vector>

#include "mask/array_scan.h"
#include "mask/division.h"

namespace maskwise::detail {

/// Tokens share a sequence when every division gives them the same label. With no division, a batch
/// row is one sequence. Rows are quickest to look up in order.
class Sequences {
 public:
  Sequences(std::vector<Sides> divisions, const Planning& planning);

  const std::vector<Sides>& divisions() const { return divisions_; }
  bool varies_by_batch() const { return varies_by_batch_; }
  bool varies_by_query() const;

  /// Missing for a query that is in no sequence.
  std::optional<Place> locate(RowId row);

  /// The smallest range that holds the sequence's keys at these positions, which may run past
  /// either of its ends.
  Range keys_at(const Place& place, Range positions) const;

  /// Appends the spans of all the sequence's keys.
  void append_keys(const Place& place, std::vector<Span>& spans);

  /// For each key of the batch row that was located last: its sequence's first key, plus its
  /// position there.
  void append_ranks(std::vector<Key>& ranks) const;

 private:
  struct PlacedPiece {
    Key begin;
    Key end;
    Key sequence;
    Key position;  // Of its first token.
  };

  struct Sequence {
    Key queries = 0;
    Key keys = 0;
    Key first_piece = 0;  // In key_pieces_.
    Key pieces = 0;
    SetId set = kSolid;  // Made on demand, if the keys are scattered.
  };

  void load(Index batch);
  std::span<const PlacedPiece> key_pieces(Index sequence) const;

  std::vector<Sides> divisions_;
  const Planning& planning_;
  bool varies_by_batch_;

  Index loaded_batch_ = -1;
  std::vector<Sequence> sequences_;
  std::vector<PlacedPiece> query_pieces_;  // In token order.
  std::vector<PlacedPiece> key_pieces_;    // By sequence, then in token order.
  std::size_t cursor_ = 0;                 // The first query piece that ends after the last query.
};

}  // namespace maskwise::detail

// What `tree` means, and the depths that causal, window and prefix count beside it.
#pragma once

#include <span>
#include <vector>

#include "mask/array_scan.h"
#include "mask/index_array.h"
#include "mask/node.h"

namespace maskwise::detail {

/// The trees of each batch row, cut into paths that go on through a token's largest subtree. A
/// token's ancestors then lie on at most log2(tokens) + 1 paths, whose spans all rows share. Rows
/// are quickest to look up in order.
class Forest {
 public:
  Forest(const Tree& tree, const Planning& planning);

  bool varies_by_batch() const { return parents_.varies_by_batch(); }

  /// The query is the last token of a sequence that is made of its ancestors.
  Place locate(RowId row);

  /// The smallest range that holds the query's ancestors at these depths, which may run past either
  /// end.
  Range keys_at(RowId row, Range depths);

  /// Replaces `spans` by those of the query and its ancestors.
  void find_keys(RowId row, std::vector<Span>& spans);

  /// The depth of each key of the batch row that was located last.
  void append_ranks(std::vector<Key>& ranks) const;

 private:
  struct Path {
    Key parent;  // Of its first token, or -1.
    Key depth;   // Of its first token.
    Key first_key;
    Key first_span;
    Key spans;
  };

  struct Token {
    Key path;
    Key depth;
  };

  /// The query's entry among the parents, once its batch row is loaded.
  Key token_of(RowId row);
  std::vector<Key> read_parents(Index batch) const;
  void load(Index batch);
  Index ancestor(Key token, Index depth) const;

  IndexArray parents_;
  const Planning& planning_;
  Key cached_;  // The keys before those that have a parent's entry. They count in every depth.

  Index loaded_batch_ = -1;
  std::vector<Token> tokens_;
  std::vector<Path> paths_;
  std::vector<Key> keys_;    // Path by path.
  std::vector<Span> spans_;  // Path by path.
};

}  // namespace maskwise::detail

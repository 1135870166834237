"""Deals documents out to the steps, as many to each as fill one row."""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import TypeVar

Token = TypeVar("Token")


def pack(documents: Iterable[list[Token]], row_tokens: int, rows: int) -> list[list[list[Token]]]:
    """That many rows, each a list of documents. A short text comes round again."""
    return list(islice(cycle(_fill(_cut(documents, row_tokens), row_tokens)), rows))


def _cut(documents: Iterable[list[Token]], row_tokens: int) -> Iterator[list[Token]]:
    """A document longer than a row becomes several. A lone last token has nothing to predict."""
    for document in documents:
        for start in range(0, len(document) - 1, row_tokens):
            yield document[start : start + row_tokens]


def _fill(documents: Iterable[list[Token]], row_tokens: int) -> Iterator[list[list[Token]]]:
    row: list[list[Token]] = []
    for document in documents:
        if sum(map(len, row)) + len(document) > row_tokens:
            yield row
            row = []
        row.append(document)
    yield row

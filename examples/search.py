"""Embeds the paragraphs of a text file in int8, and finds those that answer a question."""

import argparse
import copy
import functools
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from packed_training.errors import DemoError
from packed_training.text import python_reference_paragraphs, read_paragraphs
from timing import best_milliseconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TIMED_PARAGRAPHS = 256


def search(paragraphs: Sequence[str], query: str, name: str) -> None:
    from sentence_transformers import SentenceTransformer

    from maskwise.transformers import fuse

    plain = SentenceTransformer(name, device="cpu")
    model = fuse(copy.deepcopy(plain), precision="int8")
    scores = model.similarity(model.encode(query), model.encode(list(paragraphs)))[0]
    for score, index in zip(*scores.topk(min(3, len(scores))), strict=True):
        print(f"{score:.2f}  {textwrap.shorten(paragraphs[index], 200)}")

    some = list(paragraphs[:TIMED_PARAGRAPHS])
    print(f"\n{'':18}{'sentence-transformers':>22}{'maskwise, int8':>16}")
    for label, texts, rounds in ((f"{len(some)} paragraphs", some, 3), ("the query", [query], 50)):
        calls = (functools.partial(each.encode, texts) for each in (plain, model))
        theirs, ours = best_milliseconds(*calls, rounds=rounds)
        print(f"{label:18}{theirs:19.1f} ms{ours:13.1f} ms{theirs / ours:7.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I handle an error?")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    arguments = parser.parse_args()
    try:
        file = arguments.text
        found = read_paragraphs(file.expanduser()) if file else python_reference_paragraphs()
        search(found, arguments.query, arguments.model)
    except (DemoError, OSError) as error:
        sys.exit(f"search: {error}")

"""Trains distilgpt2 on packed paragraphs, and on a shared prompt, beside PyTorch's attention."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from packed_training.errors import DemoError
from packed_training.hub import MODEL, ModelUnavailableError, fetch_model
from packed_training.text import python_reference_paragraphs, read_paragraphs

LONGEST_ROW = 1024  # The positions that distilgpt2 has.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = read_arguments(argv)
    try:
        run(arguments.text, arguments.steps, arguments.row_tokens)
    except DemoError as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    return 0


def read_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="your own prose: a paragraph a line, or blank lines between them")
    add("--steps", type=int, default=3, help="training steps, of one row each (default: 3)")
    add("--row-tokens", type=int, default=LONGEST_ROW, help="a row's length (default: 1024)")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; expected 1 or more.")
    if not 2 <= arguments.row_tokens <= LONGEST_ROW:
        parser.error(f"--row-tokens is {arguments.row_tokens}; expected 2 to {LONGEST_ROW}.")
    return arguments


def run(text: Path | None, steps: int, row_tokens: int) -> None:
    paragraphs = read_paragraphs(text.expanduser()) if text else python_reference_paragraphs()
    count = f"{len(paragraphs):,} paragraph{'s' * (len(paragraphs) > 1)}"
    print(f"Text     {count} from {text or 'the Python language reference'}", flush=True)
    # PyTorch and Transformers take seconds to import, so they wait until they are needed.
    try:
        folder = fetch_model()
    except ModelUnavailableError as error:
        print(f"Model    none, so attention runs alone: {error}", flush=True)
        from packed_training.attention_alone import compare_attention

        compare_attention(paragraphs, steps, row_tokens)
    else:
        print(f"Model    {MODEL}", flush=True)
        from packed_training.sharing import compare_sharing
        from packed_training.training import compare_training

        compare_training(folder, paragraphs, steps, row_tokens)
        compare_sharing(folder, paragraphs, row_tokens)


if __name__ == "__main__":
    sys.exit(main())

"""Finds paragraphs of prose, in the user's file or in Python's own documentation."""

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics

from .errors import DemoError

FEWEST_WORDS = 20  # In the reference, shorter blocks are mostly headings and lead-ins to code.


def read_paragraphs(path: Path) -> list[str]:
    """Blank lines separate paragraphs. In a file without any, each line is one."""
    text = "\n".join(_read_text(path).strip().splitlines())
    if not text:
        raise DemoError(f"{path} is empty; expected some paragraphs of text.")
    blocks = re.split(r"\n\s*\n", text)
    return [_unwrap(block) for block in (blocks if len(blocks) > 1 else text.splitlines())]


def python_reference_paragraphs() -> list[str]:
    """The prose that ``help()`` shows, without its code, tables and repeats."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    return list(dict.fromkeys(_unwrap(block) for block in blocks if _is_prose(block)))


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DemoError(f"can't read {path}: {error.strerror}.") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    if "\0" in data.decode(encoding, errors="ignore"):
        raise DemoError(f"{path} is binary (it holds NUL bytes); expected text saved as UTF-8.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise DemoError(
            f"{path} is not valid {error.encoding.upper()} ({error.reason} at byte {error.start}). "
            "Save it as UTF-8 text."
        ) from error


def _is_prose(block: str) -> bool:
    is_flush_left = block[:1].isalpha() and "\n " not in block
    return is_flush_left and block.endswith(".") and len(block.split()) >= FEWEST_WORDS


def _unwrap(block: str) -> str:
    return " ".join(block.split())

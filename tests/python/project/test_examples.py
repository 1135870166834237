"""The short examples run to their end, which they reach only if the outputs agree."""

import re
import runpy
from pathlib import Path

import pytest

from hub import skip_without

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    import timing

    best = timing.best_milliseconds
    monkeypatch.setattr(timing, "best_milliseconds", lambda *calls, rounds: best(*calls, rounds=1))

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_whisper_padding(run_example):
    rows = [line.split() for line in run_example("whisper_padding.py").splitlines()]
    assert [row[0] for row in rows if "ms" in row] == ["unmasked", "masked"]


def test_mask_gallery(run_example, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["mask_gallery.py", str(tmp_path)])
    assert "tiled+sparse" in run_example("mask_gallery.py")
    manual = (EXAMPLES.parent / "docs" / "masks.md").read_text("utf-8")
    assert {x.name for x in tmp_path.glob("*.png")} == set(re.findall(r"images/(\w+.png)", manual))


def test_sparse_mask(run_example):
    few, many = run_example("sparse_mask.py").split("90% of the mask set")
    assert "sparse" in few
    assert "tiled" in many


def test_search(run_example, monkeypatch, tmp_path):
    skip_without("sentence-transformers/all-MiniLM-L6-v2")
    file = tmp_path / "notes.txt"
    file.write_text("The ferry left at dawn.\r\nSourdough rises overnight.\r\n", "utf-16")
    monkeypatch.setattr("sys.argv", ["search.py", "baking bread", "--text", str(file)])
    lines = run_example("search.py").splitlines()
    assert "Sourdough" in lines[0]
    assert lines[-1].startswith("the query")
    file.write_text("")
    with pytest.raises(SystemExit, match="is empty"):
        run_example("search.py")

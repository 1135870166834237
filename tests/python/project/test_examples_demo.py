"""The demo reads text as people save it, trains the real model, and notices a wrong mask."""

import codecs
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import maskwise as mw

EXAMPLES = Path(__file__).parents[3] / "examples"
sys.path.append(str(EXAMPLES))

import demo  # noqa: E402
from packed_training.hub import ModelUnavailableError, fetch_model  # noqa: E402
from packed_training.packing import pack  # noqa: E402
from packed_training.text import python_reference_paragraphs, read_paragraphs  # noqa: E402

PARAGRAPHS = ["The café opens at nine.", "Rain fell all day, and nobody came.", "Yes"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "my notes.txt"
    path.write_text("\n".join(PARAGRAPHS), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def _model():
    try:
        fetch_model()
    except ModelUnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_text_is_read_as_people_save_it(mark, encoding, newline, text_file):
    one_a_line = "\n".join(PARAGRAPHS) + "\n\n"
    wrapped = "\n" + "\n \n\n".join(PARAGRAPHS).replace(", ", ",\n")
    for text in (one_a_line, wrapped):
        text_file.write_bytes(mark + text.replace("\n", newline).encode(encoding))
        assert read_paragraphs(text_file) == PARAGRAPHS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is binary"),
        ("café au lait".encode("cp1252"), "not valid UTF-8"),
        ("cut short".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_bad_files_get_one_line_before_the_model_loads(data, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "fetch_model", lambda: pytest.fail("the model was fetched"))
    path = tmp_path / "input.txt"
    if data is not None:
        path.write_bytes(data)
    assert demo.main(["--text", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert str(path) in line


def test_default_text_is_plenty_of_prose():
    paragraphs = python_reference_paragraphs()
    assert len(paragraphs) > 100
    assert not any(">>>" in paragraph or "+--" in paragraph for paragraph in paragraphs)


def test_long_documents_are_cut_and_short_texts_come_round_again():
    first, *others = pack(map(list, ["ab", "cd", "efghijklm", "nop"]), row_tokens=4, rows=5)
    assert first == [list("ab"), list("cd")]
    assert others == [[list("efgh")], [list("ijkl")], [list("nop")], first]


def test_without_a_hub_attention_runs_alone(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    environment.pop("HF_HUB_CACHE", None)
    done = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py", "--steps", "1", "--row-tokens", "256"],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("hub is out of reach") == 1
    assert "the output equals SDPA's" in done.stdout
    assert "attention, backward" in done.stdout
    assert "training step" not in done.stdout


@pytest.mark.usefixtures("_model")
def test_real_model_trains_with_one_plan_a_step(text_file, monkeypatch, capsys):
    calls = []

    def record(q, k, v, plan, **options):
        calls.append((plan, options["dropout"]))
        return mw.attention(q, k, v, plan, **options)

    monkeypatch.setattr("maskwise.transformers._attention.attention", record)
    assert demo.main(["--text", str(text_file), "--steps", "2"]) == 0
    output = capsys.readouterr().out
    assert "3 paragraphs packed" in output
    assert "They are equal" in output
    assert "whole training step" in output
    assert "Each token's loss equals SDPA's" in output
    computed, given = re.search(r"(\d+) of the batch's (\d+) tokens", output).groups()
    assert int(computed) < int(given) / 3
    assert [dropout for _, dropout in calls] == [0.0] * 6 + [0.1] * 12 + [0.0] * 12
    assert len({plan for plan, _ in calls}) == 3 + 2


@pytest.mark.usefixtures("_model")
def test_attention_across_documents_fails_the_demo(text_file, monkeypatch, capsys):
    monkeypatch.setattr("maskwise.transformers._structure.documents", lambda *ids: mw.causal())
    assert demo.main(["--text", str(text_file)]) == 1
    assert "packing changed a token's loss" in capsys.readouterr().err

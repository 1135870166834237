"""The GPU check goes on after a failed stage, and the include check notices a broken rule."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from maskwise._cli.bench.cases import GROUPS

TOOLS = Path(__file__).parents[3] / "tools"


@pytest.mark.skipif(sys.platform == "win32", reason="It needs process groups.")
def test_every_stage_runs_and_is_reported_whatever_became_of_the_others(tmp_path):
    tool = runpy.run_path(str(TOOLS / "gpu-check"))
    python = [sys.executable, "-S", "-c"]
    stages = [
        tool["Stage"]("fails", 1, [[*python, "1 / 0"], [*python, "print('second' * 2)"]]),
        tool["Stage"]("missing", 1, [[str(tmp_path / "no-such-program")]]),
        tool["Stage"]("hangs", 1, [[*python, "import time; print('so' + 'far'); time.sleep(99)"]]),
        tool["Stage"]("passes", 10, [[*python, "pass"]]),
    ]
    report = tmp_path / "report.txt"
    assert not tool["run"](stages, report, 13)
    text = report.read_text()
    verdicts = [line[11:24].strip() for line in text.splitlines()[:4]]
    assert verdicts == ["failed", "failed", "out of time", "passed"]
    assert all(printed in text for printed in ("ZeroDivisionError", "secondsecond", "sofar"))
    assert 'File "<string>", line 1' in text.partition("Out of time")[2]  # Where it hung.
    assert tool["run"](stages[3:], report, 10)


@pytest.mark.skipif(sys.platform == "win32", reason="It needs process groups.")
def test_the_report_is_written_as_it_goes(tmp_path):
    tool, report = runpy.run_path(str(TOOLS / "gpu-check")), tmp_path / "report.txt"
    commands = [["echo", "early"], ["cp", str(report), str(tmp_path / "copy.txt")]]
    tool["run"]([tool["Stage"]("first", 1, commands), tool["Stage"]("second", 1, [])], report, 20)
    lines = (tmp_path / "copy.txt").read_text().splitlines()
    assert [line[11:24].strip() for line in lines[:2]] == ["unfinished", "not run"]
    assert "early" in lines


@pytest.mark.skipif(sys.platform == "win32", reason="It needs process groups.")
def test_the_stages_name_real_cases_and_files_and_refuse_a_stale_build(tmp_path):
    stages = runpy.run_path(str(TOOLS / "gpu-check"))["stages"](tmp_path)
    words = [word for stage in stages for command in stage.commands for word in command[1:]]
    assert {word for word in words if "gpu-" in word or "-gpu" in word} - {"--gpu=cuda"} == {
        case.name for case in GROUPS["gpu"]
    }
    assert all((TOOLS.parent / word).exists() for word in words if word.endswith(".py"))

    (tmp_path / "sources.sha256").write_text("other sources")
    command = [sys.executable, TOOLS / "gpu-check", "--build", tmp_path]
    assert "no build of these" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "header", "is_allowed"),
    [
        ("src/cpu/a.h", '"plan/problem.h"', True),
        ("src/cpu/a.h", '"mask/node.h"', False),
        ("src/cuda/a.cu", '"cpu/kernels.h"', False),
        ("src/base/a.h", '"plan/problem.h"', False),
        ("src/mask/a.cpp", "<unistd.h>", False),
        ("src/cpu/simd/a.h", "<immintrin.h>", True),
        ("include/maskwise/a.h", '"base/range.h"', False),
        ("bindings/a.cpp", '"base/range.h"', False),
        ("src/other/a.h", "<vector>", False),
    ],
)
def test_include_rules(tmp_path, name, header, is_allowed):
    for path, text in (
        (tmp_path / "src/base/range.h", ""),
        (tmp_path / name, f"#include {header}"),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    mistakes = runpy.run_path(str(TOOLS / "include-check"))["mistakes"]
    assert (not list(mistakes(tmp_path))) == is_allowed

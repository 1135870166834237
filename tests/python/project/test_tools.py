"""The GPU check goes on after a failed stage, and the include check notices a broken rule."""

import runpy
import sys
from pathlib import Path

import pytest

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
    assert tool["run"](stages[3:], report, 10)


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

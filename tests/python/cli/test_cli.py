"""The info and check commands report this installation, and check notices a wrong answer."""

import os
import subprocess
import sys

import numpy as np
import pytest

import maskwise as mw
from maskwise import _core
from maskwise._cli import check
from maskwise._cli.main import main


def test_info_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "maskwise", "info"],
        env={**os.environ, "MASKWISE_ISA": "scalar"},
        capture_output=True,
        text=True,
        check=True,
    )
    facts = {line[:18].strip(): line[18:] for line in done.stdout.splitlines()}
    assert facts["maskwise"] == mw.__version__
    assert facts["numpy"] == np.__version__
    assert facts["chosen"] == "scalar (MASKWISE_ISA=scalar)"


@pytest.mark.parametrize(
    ("architectures", "versions", "lines"),
    [
        ("", (0, 0, 0), ["cuda kernels not in this build", "gpus Too old."]),
        ("80 90", (13000, 12040, 0), ["cuda driver for CUDA 12.4", "gpus Too old."]),
        ("80 90", (12080, 0, 0), ["cuda kernels 80 90", "cuda toolkit 12.8", "cuda driver none"]),
        ("90", (12080, 13000, 2), ["gpu 0 Too old.", "gpu 1 passes its self-check"]),
    ],
)
def test_info_says_why_a_gpu_cannot_be_used(architectures, versions, lines, monkeypatch, capsys):
    monkeypatch.setattr(_core, "cuda_architectures", lambda: architectures)
    monkeypatch.setattr(_core, "cuda_versions", lambda: versions)
    monkeypatch.setattr(_core, "gpu_obstacle", lambda index: ("Too old.", "")[index])
    assert main(["info"]) == 0
    assert set(lines) <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_unknown_instruction_set_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("MASKWISE_ISA", "avx3")
    assert main(["info"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "avx3" in line


def test_check_reaches_each_kernel_alone(monkeypatch, capsys):
    monkeypatch.delenv("MASKWISE_ISA", raising=False)
    assert main(["check"]) == 0
    _header, *rows, _summary = capsys.readouterr().out.splitlines()
    assert {tuple(row.split()[1:4]) for row in rows if row.startswith("cpu")} == {
        (instruction_set, path, which)
        for instruction_set in _core.instruction_sets()
        for path in ("tiled", "sparse")
        for which in ("forward", "backward")
        if instruction_set not in check.BFLOAT16_SETS or (path, which) == ("tiled", "backward")
    }
    assert "MASKWISE_ISA" not in os.environ


@pytest.fixture
def _short_check(monkeypatch):
    """One instruction set, and no PyTorch."""
    monkeypatch.setenv("MASKWISE_ISA", "scalar")
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.usefixtures("_short_check")
def test_check_says_what_it_left_out(capsys):
    assert main(["check"]) == 0
    assert "Backward and bfloat16 were not checked" in capsys.readouterr().out


@pytest.mark.usefixtures("_short_check")
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_check_fails_on_a_wrong_answer(factor, monkeypatch, capsys):
    monkeypatch.setattr(check, "attention", lambda *inputs: mw.attention(*inputs) * factor)
    assert main(["check"]) == 1
    assert "6 of 6 checks failed" in capsys.readouterr().err


@pytest.mark.usefixtures("_short_check")
def test_check_fails_when_a_kernel_is_not_reached(monkeypatch, capsys):
    monkeypatch.setattr(check, "explain", lambda q, k, v, mask: mw.explain(q, k, v))
    assert main(["check"]) == 1
    assert "expected the cpu scalar sparse kernel" in capsys.readouterr().out


@pytest.mark.usefixtures("_short_check")
@pytest.mark.parametrize(("kernels", "verdict"), [("80", "FAILED"), ("", "was not checked")])
def test_check_names_a_gpu_that_it_cannot_use(kernels, verdict, monkeypatch, capsys):
    monkeypatch.setattr(check, "_count_gpus", lambda: 1)
    monkeypatch.setattr(_core, "cuda_architectures", lambda: kernels)
    monkeypatch.setattr(_core, "gpu_obstacle", lambda index: "its driver is too old.")
    assert main(["check"]) == bool(kernels)
    assert f"cuda:0 {verdict}: its driver is too old." in capsys.readouterr().out

"""A CUDA toolkit that can't be used gives a CPU build under AUTO, and a named error under ON."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs a shell and GCC.")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="There is no nvcc.")


def configure(folder, wish, **settings):
    environment = {**os.environ, "CUDACXX": NVCC or "", "CUDAARCHS": "80", **settings}
    command = ["cmake", "-S", ROOT, "-B", folder / "build", f"-DMASKWISE_CUDA={wish}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, " ".join(done.stderr.split())


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def broken_nvcc(folder):
    return {"CUDACXX": script(folder / "broken-nvcc", "exit 1")}


def future_gcc(folder):
    return {"CUDAHOSTCXX": script(folder / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (broken_nvcc, "broken-nvcc can't be used"),
        (lambda folder: {"CUDACXX": str(folder / "nvcc"), "CUDAARCHS": "70;75-real"}, "older than"),
        pytest.param(future_gcc, "unsupported GNU version", marks=needs_nvcc),
        pytest.param(lambda folder: {"CUDAARCHS": "75;80;999"}, "compute_999", marks=needs_nvcc),
    ],
    ids=["nvcc", "old GPUs", "host compiler", "unknown GPU"],
)
def test_an_unusable_toolkit(tmp_path, settings, cause):
    status, message = configure(tmp_path, "ON", **settings(tmp_path))
    assert status != 0
    assert cause in message

    status, message = configure(tmp_path, "AUTO", **settings(tmp_path))
    assert status == 0
    assert "for the CPU only" in message
    assert cause in message
    commands = (tmp_path / "build" / "compile_commands.json").read_text()
    assert cause in commands  # The library will give the reason too.
    assert '.cu"' not in commands

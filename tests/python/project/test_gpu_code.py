"""Holds the compiled CUDA kernels to their counts, and the emulator to NVIDIA's own layouts."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from maskwise import _core

pytestmark = pytest.mark.gpu_code
ROOT = Path(__file__).parents[3]


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def counts():
    return json.loads(
        _output(sys.executable, ROOT / "tools/kernel-counts", _core.__file__, "--json")
    )


def _usual(kernels, name, dtype, width):
    [found] = [
        kernel
        for kernel in kernels
        if (kernel["name"], kernel["dtype"], kernel["width"]) == (name, dtype, width)
        and max(kernel["queries"], kernel["keys"]) == 128
    ]
    return found


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_loop_has_at_most_a_tenth_more_instructions_than_flash_attention_2(
    counts, name, width, dtype
):
    theirs = _usual(counts["flash"], name, "bf16", width)["loop"]
    assert 2 < _usual(counts["ours"], name, dtype, width)["loop"] <= 1.1 * theirs < 8


def test_no_kernel_spills(counts):
    assert [kernel for kernel in counts["ours"] if kernel["stack_bytes"]] == []


def test_eight_warps_are_resident_on_sm_86_up_to_head_size_128(counts):
    assert min(x["warps_on_sm_86"] for x in counts["ours"] if x["width"] <= 128) >= 8


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_tiles_fit_the_usual_head_sizes(counts, name):
    widths = {x["width"] for x in counts["ours"] if (x["name"], x["dtype"]) == (name, "bf16")}
    assert widths == {32, 64, 96, 128, 256}


def test_the_emulators_layouts_are_cutes(tmp_path):
    headers = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source/include"
    source, program = ROOT / "tests/emulator/layouts_check.cu", tmp_path / "check"
    # As C++, with nvcc only to find its own headers.
    options = ["-x", "c++", "-std=c++20", "-cudart", "none", "-I", headers, "-I", ROOT / "tests"]
    _output(*os.environ.get("CUDACXX", "nvcc").split(), *options, source, "-o", program)
    assert _output(program) == "0 of 1856 differ\n"

"""Fixtures and Hypothesis settings that all tests share."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import gpus
from effort import EFFORT

pytest.register_assert_rewrite("calls", "oracle", "processes")

settings.register_profile(
    "maskwise",
    deadline=None,
    database=None,
    derandomize=EFFORT <= 1,
    print_blob=True,
    suppress_health_check=list(HealthCheck),  # `isa` is meant to last for all of a test's examples.
)
settings.load_profile("maskwise")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        metavar="cuda|FILE",
        help="run the kernels' tests on the GPU, or on the emulated one of this extension module",
    )


def pytest_configure(config):
    gpus.choose(config.getoption("gpu"))


def pytest_runtest_logreport(report):
    """A run on a GPU may be ended at a deadline, and then never prints its summary."""
    if report.failed and gpus.chosen == "cuda" and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


class _SkippableModule(pytest.Module):
    """A machine with a GPU may lack packages that only other tests need."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                pytest.skip(str(error.__cause__), allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _SkippableModule.from_parent(parent, path=module_path) if gpus.chosen == "cuda" else None


def pytest_generate_tests(metafunc):
    from maskwise import _core

    if "isa" in metafunc.fixturenames:
        names = ["cuda"] if gpus.chosen else _core.instruction_sets()
        metafunc.parametrize("isa", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    from maskwise._cli.check import BFLOAT16_SETS

    def is_wanted(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("isa") in BFLOAT16_SETS:  # For other dtypes they are AVX-512 again.
            takes_it = any(value is torch.bfloat16 for value in given.values())
            return takes_it or item.get_closest_marker("bfloat16") is not None
        if item.get_closest_marker("gpu_code"):
            return config.getoption("markexpr") == "gpu_code"
        if item.get_closest_marker("gpu"):
            return gpus.chosen == "cuda"
        if not gpus.chosen:
            return "cuda" not in item.fixturenames
        if item.get_closest_marker("large") and gpus.chosen != "cuda":
            return False
        on_any = "isa" in item.fixturenames and not item.get_closest_marker("cpu")
        return on_any or "cuda" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def cuda(monkeypatch):
    """Sends the calls of `calls.py` to the GPU of --gpu, and gives the device for tensors."""
    return gpus.use(monkeypatch)


@pytest.fixture
def deterministic():
    """Without it, a GPU sums gradients in any order."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test once on each instruction set of this machine, or on the GPU; gives its name."""
    if request.param == "cuda":
        gpus.use(monkeypatch)
        return request.param
    monkeypatch.setenv("MASKWISE_ISA", request.param)
    return request.param

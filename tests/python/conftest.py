"""Fixtures and Hypothesis settings that all tests share."""

import pytest
from hypothesis import HealthCheck, settings

import gpus
from effort import EFFORT

pytest.register_assert_rewrite("calls", "oracle", "processes")

settings.register_profile(
    "maskwise",
    deadline=None,
    database=None,
    derandomize=EFFORT is None,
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


def pytest_generate_tests(metafunc):
    from maskwise import _core

    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", ["cuda"] if gpus.chosen else _core.instruction_sets(), True)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("gpu"):
            return gpus.chosen == "cuda"
        if not gpus.chosen:
            return "cuda" not in item.fixturenames
        on_any = "isa" in item.fixturenames and not item.get_closest_marker("cpu")
        return on_any or "cuda" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def cuda(monkeypatch):
    """Sends the calls of `calls.py` to the GPU of --gpu, and gives the device for tensors."""
    return gpus.use(monkeypatch)


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test once on each instruction set of this machine, or on the GPU; gives its name."""
    if request.param == "cuda":
        gpus.use(monkeypatch)
        return request.param
    monkeypatch.setenv("MASKWISE_ISA", request.param)
    return request.param

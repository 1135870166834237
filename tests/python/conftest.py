"""Fixtures and Hypothesis settings that all tests share."""

import pytest
from hypothesis import HealthCheck, settings

from effort import EFFORT
from maskwise import _core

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


@pytest.fixture(params=_core.instruction_sets())
def isa(request, monkeypatch):
    """Runs a test once on each instruction set of this machine, and gives its name."""
    monkeypatch.setenv("MASKWISE_ISA", request.param)
    return request.param

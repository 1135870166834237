"""MASKWISE_TEST_EFFORT=10 gives property tests ten times their examples, drawn at random.

A number below 1 gives them fewer of the usual ones.
"""

import os

from hypothesis import settings

EFFORT = float(os.environ.get("MASKWISE_TEST_EFFORT", "1"))


def examples(count):
    return settings(max_examples=max(1, round(count * EFFORT)))

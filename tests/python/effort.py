"""MASKWISE_TEST_EFFORT=10 gives property tests ten times their examples, drawn at random."""

import os

from hypothesis import settings

EFFORT = os.environ.get("MASKWISE_TEST_EFFORT")


def examples(count):
    return settings(max_examples=max(1, round(count * float(EFFORT or 1))))

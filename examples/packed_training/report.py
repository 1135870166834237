"""Prints the demo's findings."""

from collections.abc import Mapping, Sequence, Sized
from statistics import median

import torch

import maskwise as mw

from .contenders import Maskwise

Readings = dict[str, float]
"""The seconds that each part of one step took."""


def print_row(row: Sequence[Sized], unit: str, heads: int, head_size: int) -> None:
    length = sum(map(len, row))
    q = torch.empty(1, heads, length, head_size)
    found = mw.explain(q, q, q, Maskwise(row).mask)
    paragraphs = f"{len(row)} paragraph{'s' * (len(row) > 1)}"
    print(f"Row      {paragraphs} packed into the first row, {length:,} {unit} in all")
    print(f"Mask     documents & causal: {found.visible:.1%} of the query-key pairs are visible")
    print(f"Kernel   {found.kernel}, which computes {found.computed:.1%} of the pairs")
    print(f"Threads  {torch.get_num_threads()}", flush=True)


def print_times(readings: Mapping[str, Sequence[Readings]]) -> None:
    """Takes each step's readings, for maskwise and then for its peer."""
    (our_name, our_steps), (their_name, their_steps) = readings.items()
    print(f"\n{'Median time per step':<24}{our_name:>14}{their_name:>16}{'speed-up':>11}")
    for part in our_steps[0]:
        ours, theirs = (median(step[part] for step in steps) for steps in (our_steps, their_steps))
        print(
            f"  {part:<22}{ours * 1e3:>11,.1f} ms{theirs * 1e3:>13,.1f} ms{theirs / ours:>10.2f}x"
        )

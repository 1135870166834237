"""Joins softmaxes over separate sets of keys, by the statistics that the kernels save.

Statistics are `[B, H, L, 2]`: a row's largest score, and its sum of exp(score - largest), which is
0 if it sees nothing. One log-sum-exp would lose the sum beside a score such as `finfo.min`.
"""

import torch
from torch import Tensor


def join(first: Tensor, second: Tensor) -> Tensor:
    """The statistics of both sets of keys together."""
    largest = torch.maximum(_largest(first), _largest(second))
    return torch.stack((largest, _total(first, largest) + _total(second, largest)), -1)


def share(part: Tensor, whole: Tensor) -> Tensor:
    """How much of each row's probability lies in the part, as `[B, H, L, 1]`."""
    largest, total = whole.unbind(-1)
    return (_total(part, largest) / total.where(total != 0, 1)).unsqueeze(-1)


def of_sinks(sinks: Tensor, statistics: Tensor) -> Tensor:
    """A sink is one more key, of value 0, in each row that sees anything."""
    counts = sees_keys(statistics).to(statistics.dtype)
    return torch.stack((sinks.to(counts.dtype)[:, None].expand_as(counts), counts), -1)


def sees_keys(statistics: Tensor) -> Tensor:
    return statistics[..., 1] != 0


def log_sum_exp(statistics: Tensor) -> Tensor:
    return statistics[..., 0] + statistics[..., 1].log()


def _largest(statistics: Tensor) -> Tensor:
    return statistics[..., 0].where(sees_keys(statistics), torch.finfo(statistics.dtype).min)


def _total(statistics: Tensor, largest: Tensor) -> Tensor:
    return statistics[..., 1] * (_largest(statistics) - largest).exp()

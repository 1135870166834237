"""Makes sure that all ranks are about to do the same thing, before any tokens travel.

An exchange whose sizes don't match hangs or aborts the process, and so does one that a rank never
joins because it raised an error. So each operation starts with one collective of fixed size, which
every rank reaches whatever its arguments are.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

_FAULT = "fault"


@dataclass
class Proposal:
    terms: dict[str, str] = field(default_factory=dict)
    """What must be the same on all ranks, by the name that an error gives it."""
    number: int = 0
    """Anything of 63 bits. Once the ranks agree, it is the first rank's."""


@contextmanager
def agreement(group: dist.ProcessGroup | None, operation: str) -> Iterator[Proposal]:
    """The body checks this rank's arguments. All ranks raise if any body does, or terms differ."""
    proposal = Proposal({"what to do next": operation})
    try:
        yield proposal
    except Exception as error:
        _compare(group, Proposal({_FAULT: f"{type(error).__name__}: {error}"}))
        raise
    if everyone := _compare(group, proposal):
        raise ValueError(f"{operation}: {_describe(everyone)}")


def _compare(group: dist.ProcessGroup | None, proposal: Proposal) -> list[dict[str, str]]:
    """Returns each rank's terms if they differ, and otherwise nothing."""
    digest = hashlib.blake2b(repr(proposal.terms).encode(), digest_size=7).digest()
    ranks = dist.get_world_size(group)
    own = torch.tensor([int.from_bytes(digest, "little"), proposal.number], device=_device(group))
    gathered = own.new_empty(ranks, 2)
    dist.all_gather(list(gathered), own, group)
    digests, numbers = gathered.T.tolist()
    proposal.number = numbers[0]
    if len(set(digests)) == 1:
        return []
    everyone = [proposal.terms] * ranks
    dist.all_gather_object(everyone, proposal.terms, group)
    return everyone


def _device(group: dist.ProcessGroup | None) -> str:
    """The host if the group serves it, because reading an answer from a GPU waits for that GPU."""
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def _describe(everyone: list[dict[str, str]]) -> str:
    for rank, terms in enumerate(everyone):
        if _FAULT in terms:
            return f"rank {rank} failed with {terms[_FAULT]}"
    first = everyone[0]
    name, rank = next(
        (name, rank)
        for name in first
        for rank, terms in enumerate(everyone)
        if terms.get(name) != first[name]
    )
    return (
        f"the ranks disagree about {name}: rank 0 has {first[name]}, and rank {rank} has "
        f"{everyone[rank][name]}. All ranks of the group must make the same calls, in one order."
    )

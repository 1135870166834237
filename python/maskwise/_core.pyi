"""The compiled library. include/maskwise documents what each function means."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._base.arrays import Descriptor
from ._base.options import Options, Shape
from ._base.threads import Gpu, Threads

_Maybe: TypeAlias = Descriptor | None
_Inputs: TypeAlias = tuple[Descriptor, Descriptor, Descriptor, _Maybe, _Maybe]  # and bias, sinks
_Processor: TypeAlias = Threads | Gpu
_Node: TypeAlias = tuple[str, tuple[int, ...], int]
_Picture: TypeAlias = tuple[int, int, NDArray[np.uint8], NDArray[np.uint8]]
_Linear: TypeAlias = tuple[Descriptor, _Maybe, Int8Weight | None]
_Norm: TypeAlias = tuple[_Maybe, _Maybe, float, int, bool]
_Layer: TypeAlias = tuple[Sequence[_Linear | None], Sequence[_Norm | None], int]
_Rotary: TypeAlias = tuple[Descriptor, Descriptor, bool, bool]

class DictSnapshot:
    def __init__(self, dicts: list[Any], /) -> None: ...
    def is_current(self) -> bool: ...

class Int8Weight:
    def resembles(self, weight: Descriptor, /) -> bool: ...

class Layers:
    def __init__(
        self,
        layers: list[_Layer],
        heads: int,
        key_heads: int,
        scale: float | None,
        norms_first: bool,
        tables_and_norm: tuple[list[Descriptor], _Norm] | None,
        /,
    ) -> None: ...
    def resemble_their_weights(self) -> bool: ...

class Mask: ...

class Plan:
    def to_dense(self) -> NDArray[np.bool_]: ...

def mask(nodes: tuple[_Node, ...], arrays: list[_Maybe | Mask], /) -> Mask: ...
def predicate(
    answer: Callable[[Sequence[int], Sequence[int]], Descriptor],
    answer_list: Callable[[Sequence[NDArray[np.int64]]], Descriptor],
    /,
) -> Mask: ...
def smallest_shape(mask: Mask, queries: int, keys: int, /) -> Shape: ...
def plan(mask: Mask, shape: Shape, processor: _Processor, /) -> Plan: ...
def count_pairs(plan: Plan, pairs: NDArray[np.int64], /) -> None: ...
def line_up(plan: Plan, order: NDArray[np.int32], shared: NDArray[np.int64], /) -> None: ...
def mark_seen(plan: Plan, queries: NDArray[np.int32], seen: NDArray[np.bool_], /) -> None: ...
def restricted(
    plan: Plan, batch: int, heads: int, queries: NDArray[np.int32], keys: NDArray[np.int32], /
) -> Plan: ...
def fingerprint(plan: Plan, /) -> int: ...
def host_plan(
    inputs: _Inputs, mask: Mask | Plan, options: Options, processor: _Processor, /
) -> Plan: ...
def takes_table(plan: Plan, /) -> bool: ...
def seen_keys(
    plan: Plan, first: Sequence[int], size: Sequence[int], /
) -> tuple[NDArray[np.int64], int, bool, list[int]]: ...
def write_addends(
    plan: Plan, first: Sequence[int], keys: NDArray[np.int64], out: NDArray[np.floating], /
) -> None: ...
def write_distances(
    plan: Plan, first: Sequence[int], keys: NDArray[np.int64], out: NDArray[np.int64], /
) -> None: ...
def write_kept(
    dropout: float,
    seed: int,
    first: Sequence[int],
    keys: NDArray[np.int64],
    out: NDArray[np.bool_],
    /,
) -> None: ...
def check(inputs: _Inputs, options: Options, mask: Mask | Plan, /) -> None: ...
def forward(
    inputs: _Inputs,
    mask: Mask | Plan,
    options: Options,
    seed: int | Descriptor,
    processor: _Processor,
    out_lse_statistics: tuple[Descriptor, _Maybe, _Maybe],
    /,
) -> Plan | None: ...  # Only with the statistics.
def backward(
    inputs: _Inputs,
    mask: Mask | Plan,
    options: Options,
    seed: int | Descriptor,
    processor: _Processor,
    out_statistics_and_upstream: tuple[Descriptor, Descriptor, Descriptor, _Maybe],
    gradients: _Inputs,
    /,
) -> None: ...
def explain(
    inputs: _Inputs, mask: Mask | Plan, options: Options, processor: _Processor, /
) -> tuple[str, float, float, str, Shape, list[_Picture]]: ...
def quantize(weight: Descriptor, threads: Threads, /) -> Int8Weight: ...
def encode(
    layers: Layers,
    index_left_right_rotary: Sequence[tuple[int, int | None, int | None, _Rotary | None]],
    inputs: tuple[Descriptor, _Maybe, Mask, _Maybe, bool, list[Descriptor]],
    threads: Threads,
    outputs: list[Descriptor],
    /,
) -> None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def xla_handlers() -> Sequence[tuple[str, str, object]]: ...  # Only if built with jaxlib.
def cuda_architectures() -> str: ...
def cuda_versions() -> tuple[int, int, int]: ...
def gpu_obstacle(gpu: Gpu | int, /) -> str: ...
def default_threads() -> int: ...
def measure_fma_peak(threads: Threads, /) -> float: ...

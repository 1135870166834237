"""Inference on a CPU: the whole stack in one call of the compiled library."""

import threading
import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core
from ..._base.arrays import Descriptor, describe_optional, describe_tensor
from ..._base.threads import torch_threads
from ..._masks import NO_MASK, lower
from ._activations import activation_code
from ._batch import Batch, Reach
from ._families import Parts
from ._layers import LINEAR_PARTS, Layer, Stack
from ._stock import NORMS

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_version = attrgetter("_version")


class Library:
    """One model's layers as the library takes them, with their int8 copies if it has those."""

    def __init__(self, is_int8: bool) -> None:
        self.is_int8 = is_int8
        self._lock = threading.Lock()
        self._described: _Described | None = None

    def run(
        self, stack: Stack, indices: range, hidden: Tensor, batch: Batch, results: int
    ) -> list[Tensor]:
        """Returns the states after each of the last `results` layers."""
        with self._lock:
            described = self._described
            if described is None or not described.is_current(stack):
                self._described = described = _Described(stack, self.is_int8, described)
        mask = batch.mask(batch.ids)
        native_mask, _held = NO_MASK if mask is None else lower(mask, hidden)
        reaches = {kind: _describe_reach(reach) for kind, reach in batch.reaches.items()}
        bias = batch.bias if batch.table is None else batch.table[:, None]
        outputs = [hidden.new_empty(hidden.shape) for _ in range(results)]
        _core.encode(
            described.layers,
            [(index, *reaches[batch.kind_of(index)]) for index in indices],
            (
                describe_tensor(hidden, "hidden_states"),
                describe_optional(batch.real, "attention_mask"),
                native_mask,
                describe_optional(bias, "position_bias"),
                batch.table is not None,
                [describe_tensor(ids, "input_ids") for ids in batch.lookups],
            ),
            torch_threads(),
            [describe_tensor(output, "output") for output in outputs],
        )
        return outputs


class _Described:
    """An int8 copy is made again if PyTorch counts a write to its weight, or a sample differs."""

    def __init__(self, stack: Stack, is_int8: bool, before: "_Described | None") -> None:
        self._stack = weakref.ref(stack)
        self._is_int8 = is_int8
        self._counted = [
            x for x in stack.weights if is_int8 and x.ndim == 2 and not x.is_inference()
        ]
        self._versions = list(map(_version, self._counted))
        self._copies: dict[object, _core.Int8Weight] = {}
        self._earlier = {} if before is None else before._copies
        self.layers = _core.Layers(
            [self._layer(layer, stack.family.parts) for layer in stack.layers],
            *(stack.heads, stack.key_heads, stack.scale, stack.family.norms_first),
            _embeddings(stack),
        )
        self._earlier = {}

    def is_current(self, stack: Stack) -> bool:
        return (
            self._stack() is stack
            and list(map(_version, self._counted)) == self._versions
            and self.layers.resemble_their_weights()
        )

    def _layer(self, layer: Layer, parts: Parts) -> Any:
        paths = [getattr(parts, role) for role in Layer._fields[LINEAR_PARTS]]
        linears = [
            path and self._linear(module, paths[:index].count(path), paths.count(path))
            for index, (path, module) in enumerate(zip(paths, layer.linears(), strict=True))
        ]
        norms = [None if norm is None else _norm(norm) for norm in layer.norms()]
        return linears, norms, activation_code(layer.activation)

    def _linear(self, module: nn.Linear, share: int, shares: int) -> Any:
        weight = _describe(module.weight, share, shares)
        bias = None if module.bias is None else _describe(module.bias, share, shares)
        if not self._is_int8:
            return weight, bias, None
        key = weight[:4], module.weight.is_inference() or _version(module.weight)
        copy = self._copies.get(key) or self._earlier.pop(key, None)
        if copy is None or not copy.resembles(weight):
            copy = _core.quantize(weight, torch_threads())
        self._copies[key] = copy
        return weight, bias, copy


def _describe(weight: Tensor, share: int = 0, shares: int = 1) -> Descriptor:
    return describe_tensor(weight.detach().chunk(shares)[share], "a layer's weight")


def _embeddings(stack: Stack) -> Any:
    if stack.embeddings is None:
        return None
    return list(map(_describe, stack.embedding_weights[:3])), _norm(stack.embeddings.LayerNorm)


def _norm(module: nn.Module) -> Any:
    kind = NORMS[type(module).__name__]
    arrays = map(module._parameters.get, (kind.weight, "bias"))
    weight, bias = (None if array is None else _describe(array) for array in arrays)
    return weight, bias, getattr(module, kind.epsilon or "", 0), kind.code, kind.adds_one


def _describe_reach(reach: Reach) -> tuple[int | None, int | None, Any]:
    if reach.rotary is None:
        return reach
    tables = (describe_tensor(table, "position_embeddings") for table in reach.rotary[:2])
    return reach.left, reach.right, (*tables, *reach.rotary[2:])

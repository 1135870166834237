"""Carries tensors between a batch's slots and the one row of its distinct tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.generic import ModelOutput

from .._forward import UnsharedError
from ._trie import Trie


class Layout:
    """The backward pass of `spread` adds up the rows' gradients, which makes training exact."""

    def __init__(self, trie: Trie, device: torch.device) -> None:
        self.shape = trie.nodes.shape
        self.count = len(trie.slots)
        nodes, slots = torch.from_numpy(trie.nodes).flatten(), torch.from_numpy(trie.slots)
        self._has_blank = bool(nodes.min() < 0)
        if self._has_blank:  # All slots that are left out share one more node.
            slots = torch.cat([slots, nodes.argmin()[None]])
            nodes = torch.where(nodes < 0, self.count, nodes)
        self.nodes, self._slots = nodes.to(device), slots.to(device)

    def pick(self, values: Tensor) -> Tensor:
        """From ``[B, L, ...]`` to ``[1, nodes, ...]``, with the blank node if there is one."""
        return values.flatten(0, 1).index_select(0, self._slots.to(values.device))[None]

    def spread(self, values: Tensor, axis: int = 0) -> Tensor:
        """Turns the axis of nodes into two, ``[B, L]``. A blank that is missing holds zeros."""
        if self._has_blank and values.shape[axis] == self.count:
            values = torch.cat([values, torch.zeros_like(values.narrow(axis, 0, 1))], axis)
        values = values.index_select(axis, self.nodes.to(values.device))
        return torch.unflatten(values, axis, self.shape)

    def spread_output(self, output: Any, known: dict[int, Any]) -> Any:
        """`known` has what objects stand for, by their ids, so that one tensor stays one."""
        if output is None or id(output) in known:
            return known.get(id(output))
        if isinstance(output, ModelOutput):
            return type(output)(**{x: self.spread_output(y, known) for x, y in output.items()})
        if type(output) in (tuple, list):
            return type(output)(self.spread_output(x, known) for x in output)
        known[id(output)] = spread = self._spread_tensor(output)
        return spread

    def fill(self, cache: Cache, distinct: Cache) -> None:
        """Gives each row the keys and values that the distinct tokens have left."""
        for index, layer in enumerate(distinct.layers):
            pair: list[Any] = [getattr(layer, name, None) for name in ("keys", "values")]
            if pair[0] is not None:
                keys, values = (self.spread(x[0].transpose(0, 1)).transpose(1, 2) for x in pair)
                cache.update(keys, values, index)

    def _spread_tensor(self, values: Any) -> Tensor:
        shape = values.shape if isinstance(values, Tensor) and values.is_floating_point() else ()
        for axis in range(len(shape) - 1):
            if shape[axis : axis + 2] == (1, self.count):
                return self.spread(values.squeeze(axis), axis)
        if len(shape) == 2 and shape[0] == self.count:  # As a router's logits are.
            return self.spread(values).flatten(0, 1)
        raise UnsharedError("it returns something that is not a state of each token")

"""One forward pass of a fused model.

The model keeps its own loop over the layers. The first layer's turn runs them all, and each then
hands out its result, so embeddings, hidden states and return types stay the model's business.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...torch._mode import PLAIN_TYPES
from ...torch._routing import is_usable
from . import _graphs, _native, _packed
from ._batch import Batch, Rotary, read_mask
from ._families import Reads
from ._layers import Layer, Stack, follow
from ._packing import Packing
from ._stock import UnservedError

_OUT_OF_TURN = "it doesn't simply pass its states from each layer to the next"


class Call:
    def __init__(
        self,
        owner: nn.Module,
        stack: Stack,
        ids: Tensor | None,
        reads: Reads,
        wants_all_states: bool,
        graphs: _graphs.Graphs,
    ) -> None:
        family = stack.family
        self.route = "packed"
        self.notice: str | None = None
        self._stack = stack
        self._ids = ids
        self._reads = reads
        self._wants_all_states = wants_all_states
        self._graphs = graphs
        is_training = stack.is_training or owner.training
        self._runs_layers_apart = bool(
            (family.layer_drop and is_training and follow(owner, family.layer_drop))
            or (family.adds_between_layers and follow(owner, family.adds_between_layers))
        )
        self._batch: Batch | None = None
        self._packing: Packing | None = None
        self._waiting: list[tuple[Layer, Tensor]] = []
        self._handed_out: Tensor | None = None

    def turn(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes a layer's arguments, and returns what that layer would."""
        family = self._stack.family
        if not args:
            raise UnservedError(_OUT_OF_TURN)
        hidden = args[0].transpose(0, 1) if family.is_fairseq else args[0]
        if not self._waiting:
            if self._batch is None:
                self._batch = self._read_batch(module, hidden, args, kwargs)
                # A returned state is in the graph only if the next layer starts from it.
                is_learning = self._is_learning(hidden, self._batch)
                self._runs_layers_apart |= self._wants_all_states and is_learning
            layers = self._stack.layers
            if self._runs_layers_apart:
                layers = [next(layer for layer in layers if layer.module is module)]
            results = self._run(layers, hidden, self._batch)
            # Unless they were asked for, what earlier layers return goes to the next one only.
            results = [hidden] * (len(layers) - len(results)) + results
            self._waiting = list(zip(layers, results, strict=True))[::-1]
        elif hidden is not self._handed_out and not family.is_fairseq:
            raise UnservedError(_OUT_OF_TURN)
        layer, result = self._waiting.pop()
        if layer.module is not module:
            raise UnservedError(_OUT_OF_TURN)
        self._handed_out = result = result.transpose(0, 1) if family.is_fairseq else result
        return (result, None) if _returns_weights(type(module).forward) else result

    def finish(self, output: Any) -> Any:
        if self._waiting:
            raise UnservedError(_OUT_OF_TURN)
        keys = None if self._batch is None else self._batch.keys
        if keys is None or self._reads is not Reads.POOLED:
            return output
        states = torch.where(keys[..., None], output[0], 0)
        if isinstance(output, tuple):
            return states, *output[1:]
        output["last_hidden_state"] = states
        return output

    def zero_padding(self, states: Tensor) -> Tensor:
        real = None if self._batch is None else self._batch.real
        return states if real is None else torch.where(real[..., None], states, 0)

    def _read_batch(
        self, module: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Batch:
        family = self._stack.family
        if not (hidden.is_cpu or (hidden.is_cuda and is_usable(hidden.device))):
            raise UnservedError(f"maskwise has no kernels for the device '{hidden.device.type}'")
        if type(hidden) not in PLAIN_TYPES:
            raise UnservedError(f"its states are of type {type(hidden).__name__}")
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        mask = ~mask if family.is_fairseq and mask is not None else mask
        batch = read_mask(mask, hidden, self._reads)
        batch.ids = None if self._ids is None else self._ids.to(hidden.device)
        if family.positions == "bias":
            batch.bias = args[2]
        elif family.positions == "rotary":
            sines, cosines = args[2][0, 0].chunk(2, -1)
            batch.rotary = Rotary(sines, cosines, follow(module, "attention.self.rotary_value"))
        return batch

    def _run(self, layers: Sequence[Layer], hidden: Tensor, batch: Batch) -> list[Tensor]:
        stack = self._stack
        results = len(layers) if self._wants_all_states else 1
        is_inference = self._is_plain_inference(hidden, batch)
        if is_inference and hidden.is_cpu and self._fits_the_library(hidden):
            self.route = "library"
            return _native.run(stack, layers, hidden, batch, results)

        packing = self._packing = self._packing or Packing(batch, hidden)
        tokens = packing.pack(hidden)
        is_whole = len(layers) == len(stack.layers) and results == 1
        if is_inference and is_whole and packing.is_plain and _graphs.suits(tokens):
            replayed = self._graphs.run(stack, tokens, packing.offsets)
            if replayed is not None:
                self.route = "graph"
                return [packing.unpack(replayed)]
        return list(
            map(packing.unpack, _packed.run(stack, layers, tokens, packing.attend, results))
        )

    def _is_plain_inference(self, hidden: Tensor, batch: Batch) -> bool:
        stack = self._stack
        if stack.is_training or stack.has_loose_weights:
            return False
        if stack.has_adapters:
            self.notice = (
                "drops its padding, but runs its own linear modules, because they have adapters. "
                "Merge those for full speed"
            )
            return False
        return not self._is_learning(hidden, batch)

    def _is_learning(self, hidden: Tensor, batch: Batch) -> bool:
        stack = self._stack
        may_learn = stack.has_learned_weights or stack.has_adapters or stack.has_loose_weights
        return torch.is_grad_enabled() and (
            may_learn or hidden.requires_grad or batch.needs_gradient
        )

    def _fits_the_library(self, hidden: Tensor) -> bool:
        if hidden.dtype not in _native.DTYPES or torch.is_autocast_enabled("cpu"):
            return False
        for layer in self._stack.layers:
            if _native.activation_code(layer.activation) is None:
                self.notice = (
                    "drops its padding, but runs its own linear modules, because maskwise has no "
                    f"kernel for the activation {layer.activation}"
                )
                return False
        return True


@functools.cache
def _returns_weights(forward: Any) -> bool:
    """Release by release, layers lose this parameter, and with it the tuple that they return."""
    return "output_attentions" in inspect.signature(forward).parameters

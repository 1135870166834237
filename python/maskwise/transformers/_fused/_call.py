"""One forward pass of a fused model.

The model keeps its own loop over the layers. The first layer's turn runs them all, and each then
hands out its result, so embeddings, hidden states and return types stay the model's business.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from ...torch._mode import PLAIN_TYPES
from ...torch._routing import is_usable
from .._forward import Forward
from .._internals import NAME, implementation
from . import _graphs, _lookups, _native, _packed, _positions
from ._batch import Batch, read_mask
from ._families import follow
from ._layers import Stack
from ._packing import Packing
from ._readers import Reads
from ._stock import UnservedError

_OUT_OF_TURN = "it doesn't simply pass its states from each layer to the next"


class UnfilledCache(DynamicCache):
    """What a decoder returns when it made a cache only because its configuration says so."""

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            "maskwise: this cache is empty, because it comes from a fused call. To go on from a "
            "call, pass use_cache=True to it."
        )


class Call:
    def __init__(
        self,
        forward: Forward,
        stack: Stack,
        reads: Reads,
        library: _native.Library,
        graphs: _graphs.Graphs,
    ) -> None:
        family, owner = stack.family, forward.model
        self.route = "packed"
        self.notice: str | None = None
        self.builds_own_masks = family.has_windows and not _positions.can_state_windows(
            forward, reads
        )
        """Then each layer is run under the mask that it is given."""
        self._forward = forward
        self._stack = stack
        self._reads = reads
        self._wants_all_states = bool(forward.option("output_hidden_states"))
        self._is_causal = stack.is_causal and forward.option("is_causal") in (None, True)
        self._library, self._graphs = library, graphs
        is_training = stack.is_training or owner.training
        self._runs_layers_apart = bool(
            self.builds_own_masks
            or (family.layer_drop and is_training and follow(owner, family.layer_drop))
            or (family.adds_between_layers and follow(owner, family.adds_between_layers))
        )
        self._batch: Batch | None = None
        self._packing: Packing | None = None
        self._waiting: list[tuple[int, Tensor]] = []
        self._handed_out: Tensor | None = None

    def run_whole(self) -> Any:
        """The usual call of a BERT, with only the pooler of its own code. None for any other."""
        forward, stack = self._forward, self._stack
        lookups = _lookups.ids_of(forward, stack)
        if lookups is None or self._wants_all_states or torch.is_grad_enabled():
            return None
        words = stack.embedding_weights[0]
        hidden = torch.empty(*lookups[0].shape, words.shape[1], dtype=words.dtype, device="cpu")
        batch = read_mask(forward.arguments.get("attention_mask"), hidden, self._reads)
        if not (self._is_plain_inference(hidden, batch) and self._fits_the_library(hidden)):
            return None
        batch.lookups = lookups
        try:
            [states] = self._run(range(len(stack.layers)), hidden, batch)
        except ValueError:  # The model's own code has the error that its users know.
            return None
        self._batch, pooler = batch, forward.model._modules.get("pooler")
        pooled = None if pooler is None else pooler(states)
        return BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=states, pooler_output=pooled
        )

    def turn(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes a layer's arguments, and returns what that layer would."""
        family, layers = self._stack.family, self._stack.layers
        if not args:
            raise UnservedError(_OUT_OF_TURN)
        hidden = args[0].transpose(0, 1) if family.is_fairseq else args[0]
        if not self._waiting:
            if self._batch is None or self.builds_own_masks:
                self._batch, self._packing = self._read_batch(hidden, args, kwargs), None
                # A returned state is in the graph only if the next layer starts from it.
                is_learning = self._is_learning(hidden, self._batch)
                self._runs_layers_apart |= self._wants_all_states and is_learning
            indices = range(len(layers))
            if self._runs_layers_apart:
                indices = indices[[layer.module for layer in layers].index(module) :][:1]
            results = self._run(indices, hidden, self._batch)
            # Unless they were asked for, what earlier layers return goes to the next one only.
            results = [hidden] * (len(indices) - len(results)) + results
            self._waiting = list(zip(indices, results, strict=True))[::-1]
        elif hidden is not self._handed_out and not family.is_fairseq:
            raise UnservedError(_OUT_OF_TURN)
        index, result = self._waiting.pop()
        if layers[index].module is not module:
            raise UnservedError(_OUT_OF_TURN)
        self._handed_out = result = result.transpose(0, 1) if family.is_fairseq else result
        if family.positions == "own bias":
            return result, None, None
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

    def _read_batch(self, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        family, ids = self._stack.family, self._forward.ids
        if not (hidden.is_cpu or (hidden.is_cuda and is_usable(hidden.device))):
            raise UnservedError(f"maskwise has no kernels for the device '{hidden.device.type}'")
        if type(hidden) not in PLAIN_TYPES:
            raise UnservedError(f"its states are of type {type(hidden).__name__}")
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        mask = ~mask if family.is_fairseq and mask is not None else mask
        if not self.builds_own_masks:
            batch = read_mask(mask, hidden, self._reads)
        elif getattr(mask, "ndim", 0) == 4 or (
            mask is None and _shows_all(self._forward, self._is_causal)
        ):
            batch = read_mask(mask, hidden, None)
        else:
            raise UnservedError("its attention applies a part of its mask by itself")
        batch.ids = None if ids is None else ids.to(hidden.device)
        _positions.read_positions(batch, self._stack, hidden, args, kwargs)
        if family.has_windows and not self.builds_own_masks:
            _positions.state_windows(batch, self._forward, hidden, self._is_causal)
        for cache in kwargs.values() if family.is_decoder else ():
            if isinstance(cache, Cache):
                cache.__class__ = UnfilledCache
        return batch

    def _run(self, indices: range, hidden: Tensor, batch: Batch) -> list[Tensor]:
        stack = self._stack
        results = len(indices) if self._wants_all_states else 1
        is_inference = self._is_plain_inference(hidden, batch)
        if is_inference and hidden.is_cpu and self._fits_the_library(hidden):
            self.route = "int8" if self._library.is_int8 else "library"
            return self._library.run(stack, indices, hidden, batch, results)

        packing = self._packing = self._packing or Packing(batch, hidden)
        tokens = packing.pack(hidden)
        is_whole = len(indices) == len(stack.layers) and results == 1
        if is_inference and is_whole and packing.is_plain and _graphs.suits(tokens):
            replayed = self._graphs.run(stack, tokens, packing.offsets)
            if replayed is not None:
                self.route = "graph"
                return [packing.unpack(replayed)]
        return list(
            map(packing.unpack, _packed.run(stack, indices, tokens, packing.attend, results))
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
        return torch.is_grad_enabled() and (
            stack.has_adapters
            or stack.has_loose_weights
            or batch.needs_gradient
            or any(x.requires_grad for x in (hidden, *stack.weights))
        )

    def _fits_the_library(self, hidden: Tensor) -> bool:
        if hidden.dtype not in _native.DTYPES or torch.is_autocast_enabled("cpu"):
            return False
        if (activation := self._stack.unknown_activation) is not None:
            self.notice = (
                "drops its padding, but runs its own linear modules, because maskwise has no "
                f"kernel for the activation {activation}"
            )
        return activation is None


def _shows_all(forward: Forward, is_causal: bool) -> bool:
    """Whether a layer that gets no mask sees every token."""
    return not is_causal and implementation(forward.config) in ("eager", "sdpa", NAME)


@functools.cache
def _returns_weights(forward: Any) -> bool:
    """Release by release, layers lose this parameter, and with it the tuple that they return."""
    return "output_attentions" in inspect.signature(forward).parameters

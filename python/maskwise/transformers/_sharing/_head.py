"""Runs a language head, and its loss, on the distinct tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from ... import _pickles
from ..._base import torch_private
from .._forward import Forward, innermost_forward
from ._layout import Layout


class Head:
    """One call of a language model. It stays the model's own code that calls the head and the loss.

    A head that is given anything but all of the backbone's states, as under ``logits_to_keep``,
    runs on what it is given.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._layout: Layout | None = None
        self._states: Tensor | None = None
        self._is_running = False
        self._logits: tuple[Tensor, int, Tensor] | None = None

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        """These hooks run last, so FSDP's see the logits that the loss is made of."""
        self._forward.head = self
        try:
            with (
                module.register_forward_pre_hook(self._pick),
                module.register_forward_hook(self._spread),
            ):
                yield
        finally:
            self._forward.head = None

    def expect(self, states: Tensor, layout: Layout) -> None:
        self._states, self._layout = states, layout

    def distinct_logits(self, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """``[nodes, vocabulary]`` and each slot's node, if the logits are as the head gave them."""
        if self._logits is None or self._layout is None:
            return None
        given, version, distinct = self._logits
        is_same = logits is given and torch_private.version(logits) == version
        return (distinct, self._layout.nodes) if is_same else None

    def _pick(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if innermost_forward() is not self._forward:  # Another thread's call.
            return None
        if self._states is None or self._layout is None or len(args) != 1:
            return None
        self._is_running = isinstance(args[0], Tensor) and args[0].is_set_to(self._states)
        return (self._layout.pick(args[0]),) if self._is_running else None

    def _spread(self, module: nn.Module, args: Any, distinct: Tensor) -> Tensor | None:
        if innermost_forward() is not self._forward or not self._is_running:
            return None
        assert self._layout is not None
        self._is_running, distinct = False, distinct.squeeze(0)
        logits = self._layout.spread(distinct)
        if not logits.is_inference():  # Nothing would tell of a change to those.
            self._logits = logits, torch_private.version(logits), distinct
        return logits


class SharedLoss:
    """Transformers' loss for causal models, with one softmax for each distinct token."""

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        head = getattr(innermost_forward(), "head", None)
        found = None if head is None else head.distinct_logits(logits)
        if found is not None:
            (distinct, nodes), targets = found, shift_labels
            if targets is None:
                targets = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
            targets = targets.flatten().to(distinct.device)
            counted = targets != ignore_index
            # Labels that make no sense get Transformers' own error.
            if targets.shape == nodes.shape and not (counted & (targets < 0)).any():
                chosen = nodes.to(distinct.device)[counted], targets[counted].long()
                losses = -distinct.float().log_softmax(-1)[chosen]
                if num_items_in_batch is None:
                    return losses.mean()
                return losses.sum() / torch.as_tensor(num_items_in_batch, device=losses.device)
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduce("SharedLoss")

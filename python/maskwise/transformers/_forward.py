"""Watches a model's forward pass, to tell the mask hook of documents that Transformers drops.

Transformers looks for packing only without a cache and a padding mask, and not in every model.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ._documents import find_documents, is_packed, places_in_documents
from ._models import NAME, first_position, obstacle_to_packing

_thread = threading.local()


class Forward:
    """One call of a model that is in progress."""

    def __init__(self, config: object, has_own_attention: bool, outer: Forward | None) -> None:
        self.config = config
        self.has_own_attention = has_own_attention
        self.outer = outer
        self.ids: Tensor | None = None
        self.is_served = False

    def take_documents(self, batch: int, length: int) -> Tensor | None:
        """The ids of the call's documents, for a caller that will keep them apart.

        A packed call in which nobody takes them ends in an error.
        """
        if self.ids is None or self.ids.shape != (batch, length):
            return None
        self.is_served = True
        return self.ids


def current_forward(config: object) -> Forward | None:
    """The innermost call on this thread, if it is of a model with that configuration."""
    forward: Forward | None = getattr(_thread, "forward", None)
    return forward if forward is not None and forward.config is config else None


def watch(model: PreTrainedModel, has_own_attention: bool) -> None:
    if any(isinstance(hook, _Watcher) for hook in model._forward_pre_hooks.values()):
        return
    names = tuple(inspect.signature(type(model).forward).parameters)[1:]
    if "input_ids" in names:
        model.register_forward_pre_hook(_Watcher(names, has_own_attention), with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


class _Watcher:
    def __init__(self, names: tuple[str, ...], has_own_attention: bool) -> None:
        self.names = names
        self.has_own_attention = has_own_attention

    def __call__(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        outer = getattr(_thread, "forward", None)
        forward = _thread.forward = Forward(model.config, self.has_own_attention, outer)
        if model.config._attn_implementation != NAME and not self.has_own_attention:
            return args, kwargs
        arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        ids = _documents_of(arguments)
        if ids is None:
            return args, kwargs
        obstacle = obstacle_to_packing(model, arguments)
        if obstacle is not None:
            if is_packed(ids):
                raise _refusal(model, obstacle)
            return args, kwargs
        forward.ids = ids
        if "position_ids" not in self.names:
            return args, kwargs
        positions = _right_positions(model, arguments.get("position_ids"), ids)
        index = self.names.index("position_ids")
        if index < len(args):
            return (*args[:index], positions, *args[index + 1 :]), kwargs
        return args, {**kwargs, "position_ids": positions}


def _leave(model: PreTrainedModel, args: Any, output: Any) -> None:
    forward = current_forward(model.config)
    if forward is None:  # An earlier hook raised before ours ran.
        return
    _thread.forward = forward.outer
    if forward.is_served:
        if forward.outer is not None:
            forward.outer.is_served = True
    elif output is not None and is_packed(forward.ids):
        raise _refusal(model, "it makes its masks itself")


def _documents_of(arguments: dict[str, Any]) -> Tensor | None:
    tokens = arguments.get("input_ids")
    if tokens is None:
        embeddings = arguments.get("inputs_embeds")
        shape = embeddings.shape[:-1] if isinstance(embeddings, Tensor) else ()
    else:
        shape = tokens.shape if isinstance(tokens, Tensor) else ()
    return find_documents(arguments, shape[0], shape[1]) if len(shape) == 2 else None


def _right_positions(model: PreTrainedModel, given: Tensor | None, ids: Tensor) -> Tensor:
    first = first_position(model)
    if given is None:
        return places_in_documents(ids).to(model.device) + first
    if first > 0 and is_packed(ids * (given.amin() == 0)):
        warnings.warn(
            f"The documents' position_ids start at 0, but {model.config.model_type} counts from "
            f"{first}, so maskwise adds that. A batch of one document can't be told from an "
            f"unpacked one: give DataCollatorWithFlattening position_ids_start={first}, or "
            f"PackingCollator first_position={first}.",
            stacklevel=2,
        )
        return given + first
    return given


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(
        f"The batch is packed, but {type(model).__name__} can't keep documents apart: {reason}. "
        "Give each example a row of its own."
    )

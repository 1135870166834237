"""Watches a model's forward pass, to tell the mask hook of documents that Transformers drops.

Transformers looks for packing only without a cache and a padding mask, and not in every model.
"""

from __future__ import annotations

import inspect
import threading
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..torch._mode import is_eager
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
        self.began_eagerly = is_eager()

    def take_documents(self, batch: int, length: int) -> Tensor | None:
        """The ids of the call's documents, for a caller that will keep them apart.

        A packed call in which nobody takes them ends in an error.
        """
        if self.ids is None or self.ids.shape != (batch, length):
            return None
        self.is_served = True
        return self.ids


def current_forward(config: object) -> Forward | None:
    """The innermost call on this thread, if that configuration is its model's or its text's."""
    forward: Forward | None = getattr(_thread, "forward", None)
    if forward is None:
        return None
    if forward.config is not config and getattr(forward.config, "text_config", 0) is not config:
        return None
    # KeyboardInterrupt skips `_leave`, and so leaves calls behind that are over.
    is_checkable = forward.began_eagerly and is_eager()
    return None if is_checkable and not _is_inside_module() else forward


def unwatched_forward(config: object, padding: Tensor | None) -> Forward | None:
    """PEFT, among others, calls ``model.forward`` itself, which runs no hooks.

    Its arguments are then read off the stack, which a compiled graph doesn't have.
    """
    for frame, _ in traceback.walk_stack(None) if is_eager() else ():
        variables = frame.f_locals if frame.f_code.co_name == "forward" else {}
        model = variables.get("self")
        if isinstance(model, PreTrainedModel) and model.config is config:
            forward, names = Forward(config, False, None), _parameters(model)
            arguments = {**variables, **variables.get("kwargs", {}), "attention_mask": padding}
            forward.ids = _documents_of(model, arguments, names) if "input_ids" in names else None
            return forward
    return None


def watch(model: PreTrainedModel, has_own_attention: bool) -> None:
    if any(isinstance(hook, _Watcher) for hook in model._forward_pre_hooks.values()):
        return
    names = _parameters(model)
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
        ids = forward.ids = _documents_of(model, arguments, self.names)
        if ids is None or "position_ids" not in self.names:
            return args, kwargs
        positions = _right_positions(model, arguments, ids)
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


def _parameters(model: PreTrainedModel) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


def _is_inside_module() -> bool:
    call = nn.Module.__call__.__code__
    return any(frame.f_code is call for frame, _ in traceback.walk_stack(None))


def _documents_of(
    model: PreTrainedModel, arguments: dict[str, Any], names: Sequence[str]
) -> Tensor | None:
    """Raises if the call is packed, and the model would not hold to that."""
    tokens = arguments.get("input_ids")
    if tokens is None:
        embeddings = arguments.get("inputs_embeds")
        shape = embeddings.shape[:-1] if isinstance(embeddings, Tensor) else ()
    else:
        shape = tokens.shape if isinstance(tokens, Tensor) else ()
    ids = find_documents(arguments, shape[0], shape[1]) if len(shape) == 2 else None
    obstacle = None if ids is None else obstacle_to_packing(model, arguments, names)
    if obstacle is None:
        return ids
    if is_packed(ids):
        raise _refusal(model, obstacle)
    return None


def _right_positions(model: PreTrainedModel, arguments: dict[str, Any], ids: Tensor) -> Tensor:
    first = first_position(model)
    given: Tensor | None = arguments.get("position_ids")
    if given is None:
        ids = ids.to(model.device)
        caches = [value for value in arguments.values() if isinstance(value, Cache)]
        cached = caches[0].get_seq_length() if caches else 0
        return places_in_documents(ids) + cached * (ids == 0) + first
    if first == 0:
        return given
    starts_too_low = ids.any().to(given.device) & (given.amin() == 0)
    if given.is_cpu and is_eager() and starts_too_low:
        warnings.warn(
            f"The documents' position_ids start at 0, but {model.config.model_type} counts from "
            f"{first}, so maskwise adds that. A batch of one document can't be told from an "
            f"unpacked one: give DataCollatorWithFlattening position_ids_start={first}, or "
            f"PackingCollator first_position={first}.",
            stacklevel=2,
        )
    return given + first * starts_too_low


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(
        f"The batch is packed, but maskwise can't keep documents apart in {type(model).__name__}: "
        f"{reason}. Give each example a row of its own."
    )

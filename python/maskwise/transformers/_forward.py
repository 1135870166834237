"""Reads a model's call from its arguments, for every route: what is packed, and at which positions.

Transformers shows its attention hooks none of them, and itself looks for a packing only without a
cache and a padding mask, and not in every model.
"""

from __future__ import annotations

import threading
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache

from .. import Mask, Plan
from ..torch._mode import is_eager
from ._arrays import to_array
from ._documents import find_documents, is_readable, places_in_documents, real_tokens, refuse_if
from ._internals import NAME, implementation
from ._models import (
    first_position,
    has_own_attention,
    obstacle_to_masking,
    obstacle_to_packing,
    parameters,
)
from ._replacement import Replacement, replacements_in

_thread = threading.local()
_BOUNDARY = "_maskwise_first_boundary"


class UnsharedError(Exception):
    """A call can't run as a tree of its distinct tokens. The text says why."""


class Forward:
    """One call of a model that is in progress. Making it puts its arguments right."""

    def __init__(
        self, model: Any, watch: Watch | _Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.model, self.config = model, getattr(model, "config", None)
        self.names, self.has_own_attention = watch.names, watch.has_own_attention
        self.is_hooked = isinstance(watch, _Watcher)
        self.args, self.kwargs = args, kwargs
        self.arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        self.ids: Tensor | None = None
        self.mask: Mask | Plan | None = None
        """The caller's own, which stands for every mask that the model asks for."""
        self.tree: Mask | None = None
        """Of the distinct tokens, while they are run in the place of the batch."""
        self.is_served = self.is_in_backbone = False
        self.fused_call: Any = None
        self.head: Any = None
        outer = innermost_forward()
        # Our hook may have begun this same call, or one that an interrupt has ended since.
        is_repeat = outer is not None and outer.is_hooked and outer.model is model
        self.outer: Forward | None = outer.outer if outer is not None and is_repeat else outer
        is_enabled = implementation(self.config) == NAME
        given = self.arguments.get("attention_mask")
        if outer is not None:
            self.tree, self.is_in_backbone = outer.tree, outer.is_in_backbone
            if outer.mask is not None and outer.arguments["attention_mask"] is given:
                self.mask = outer.mask
        if isinstance(given, Mask | Plan):
            self._read_mask(given, watch.is_fused)
        if self.mask is not None:
            self._check_mask_is_enough()
        elif self.tree is None and (is_enabled or self.has_own_attention or watch.is_fused):
            self._read(outer, is_enabled, watch.is_fused)

    @property
    def tokens(self) -> Tensor | None:
        """``[batch, length]`` ids, or their embeddings."""
        tokens, axes = self.arguments.get("input_ids"), 2
        if tokens is None:
            tokens, axes = self.arguments.get("inputs_embeds"), 3
        return tokens if isinstance(tokens, Tensor) and tokens.ndim == axes else None

    @property
    def cache(self) -> Cache | None:
        return _cache_in(self.arguments)

    def take_masks(self) -> tuple[Mask | Plan | None, Mask | None]:
        """`mask` and `tree`, for a caller that will attend by them."""
        self.is_served = self.is_served or self.mask is not None or self.tree is not None
        return self.mask, self.tree

    def option(self, name: str) -> Any:
        """The argument, or failing that the configuration's setting."""
        value = self.arguments.get(name)
        return getattr(self.config, name, None) if value is None else value

    def take_documents(self, batch: int, length: int) -> Tensor | None:
        """The ids of the call's documents, for a caller that will keep them apart.

        A packed call in which nobody takes them ends in an error.
        """
        if self.ids is None or self.ids.shape != (batch, length):
            return None
        self.is_served = True
        return self.ids

    def given(self, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with these changes, each by position or by name as it came."""
        args = [changes.pop(name, x) for name, x in zip(self.names, self.args, strict=False)]
        return (*args, *self.args[len(args) :]), {**self.kwargs, **changes}

    def refuse_packing(self, reason: str) -> None:
        if self.ids is not None:
            refuse_if(
                self.ids,
                "The batch is packed, but maskwise can't keep documents apart in "
                f"{type(self.model).__name__}: {reason}. Give each example a row of its own.",
            )

    def end(self, output: Any) -> None:
        if not self.is_served:
            if self.mask is not None:
                self._refuse_mask("it makes its masks itself")
            self.refuse_packing("it makes its masks itself")
        elif self.outer is not None and self.outer.mask is self.mask:
            self.outer.is_served = True
        cache = None if self.ids is None else _cache_in(output)
        if cache is not None and self.ids is not None and is_readable(self.ids) and self.ids.any():
            later = int((self.ids > 0).sum(1).max())
            setattr(cache, _BOUNDARY, int(cache.get_seq_length()) - later)

    def _read_mask(self, mask: Mask | Plan, is_fused: bool) -> None:
        """The model is shown a mask without padding, and the mask hook then takes this one."""
        tokens, cache = self.tokens, self.cache
        if tokens is None:
            self._refuse_mask("the call has no input_ids of shape [batch, length]")
        batch, length = tokens.shape[:2]
        if is_fused:  # Its layers read arrays.
            shown = to_array(mask, (batch, length, length), self.config).to(tokens.device)
            zero = torch.zeros((), dtype=self.model.dtype, device=tokens.device)
            stand_in = torch.where(shown, zero, torch.finfo(zero.dtype).min)
        else:
            self.mask = mask
            keys = length + (0 if cache is None else int(cache.get_seq_length()))
            stand_in = torch.ones(batch, keys, dtype=torch.int64, device=tokens.device)
        self.args, self.kwargs = self.given(attention_mask=stand_in)
        self.arguments["attention_mask"] = stand_in

    def _check_mask_is_enough(self) -> None:
        if implementation(self.config) != NAME:
            self._refuse_mask(f"its attention is {implementation(self.config)!r}")
        if getattr(self.cache, "is_compileable", False):
            self._refuse_mask("a static cache has keys past the last token")
        for name in ("cu_seq_lens_q", "seq_idx"):
            if self.arguments.get(name) is not None:
                self._refuse_mask(f"it was also given {name}; join the documents to the mask")
        if obstacle := obstacle_to_masking(self.model, self.arguments, self.names):
            self._refuse_mask(obstacle)

    def _refuse_mask(self, reason: str) -> NoReturn:
        raise ValueError(
            "attention_mask is a Mask or a Plan, but maskwise can't apply one to "
            f"{type(self.model).__name__}: {reason}."
        )

    def _read(self, outer: Forward | None, is_enabled: bool, is_fused: bool) -> None:
        arguments, tokens = self.arguments, self.tokens
        if tokens is None:
            return
        (batch, length), mask = tokens.shape[:2], arguments.get("attention_mask")
        cache = self.cache
        if hasattr(cache, _BOUNDARY) and not (isinstance(mask, Tensor) and mask.ndim == 4):
            _check_cache(cache)
        # A head hands its mask on, which by then has lost any numbers of documents.
        if mask is not None and outer is not None and outer.arguments.get("attention_mask") is mask:
            self.ids = outer.ids
        if self.ids is None or self.ids.shape != (batch, length):
            if "global_attention_mask" in self.names and isinstance(mask, Tensor):
                arguments = {**arguments, "attention_mask": mask.bool()}  # There 2 means global.
            is_enabled = is_enabled or not is_fused
            self.ids = find_documents(arguments, batch, length, is_enabled=is_enabled)
        if self.ids is None:
            return
        obstacle = obstacle_to_packing(self.model, arguments, self.names, is_fused)
        if obstacle is not None:
            self.refuse_packing(obstacle)
            self.ids = None
            return
        self.ids = self.ids.to(tokens.device)
        changes = {}
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = changes["attention_mask"] = (mask != 0).to(mask.dtype)
        elif mask is None and cache is None and isinstance(arguments.get("seq_idx"), Tensor):
            # A loss that has no labels, such as a router's, knows padding only from the mask.
            is_real = arguments["seq_idx"].expand(batch, length) >= 0
            mask = changes["attention_mask"] = is_real.to(tokens.device, torch.int64)
        changes["position_ids"] = self._positions(self.ids, real_tokens(mask, batch, length), cache)
        changes = {name: x for name, x in changes.items() if name in self.names}
        self.args, self.kwargs = self.given(**changes)
        self.arguments.update(changes)

    def _positions(self, ids: Tensor, real: Tensor | None, cache: Cache | None) -> Tensor:
        first = first_position(self.model)
        given: Tensor | None = self.arguments.get("position_ids")
        if given is None:
            cached = 0 if cache is None else cache.get_seq_length()
            return places_in_documents(ids, real) + cached * (ids == 0) + first
        if first == 0:
            return given
        is_zero = given == 0 if real is None else (given == 0) & real.to(given.device)
        # Only a graph has ids for rows whose positions show no packing.
        starts_too_low = is_zero.any() & (is_readable(ids) | ids.any().to(given.device))
        if is_readable(given) and starts_too_low:
            warnings.warn(
                f"The documents' position_ids start at 0, but {self.model.config.model_type} "
                f"counts from {first}, so maskwise adds that. A batch of one document can't be "
                "told from an unpacked one: give DataCollatorWithFlattening "
                f"position_ids_start={first}, or PackingCollator first_position={first}.",
                stacklevel=2,
            )
        return given + first * starts_too_low


class Watch(Replacement):
    """A model's `forward`. Unlike a hook, it sees direct calls, and the end of one cut off."""

    is_fused = False

    def __init__(self, module: nn.Module, *more: Any) -> None:
        super().__init__(module, *more)
        self.names = parameters(type(module))
        self.has_own_attention = has_own_attention(type(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = _thread.forward = Forward(self.module, self, args, kwargs)
        try:
            output = self.run(forward)
        finally:
            _thread.forward = forward.outer
        forward.end(output)
        return output

    def run(self, forward: Forward, **changes: Any) -> Any:
        args, kwargs = forward.given(**changes)
        return self.original(*args, **kwargs)


def innermost_forward() -> Forward | None:
    return getattr(_thread, "forward", None)


def current_forward(config: object) -> Forward | None:
    """The innermost call on this thread, if that configuration is its model's or its text's."""
    forward = innermost_forward()
    if forward is None or forward.config is config:
        return forward
    return forward if getattr(forward.config, "text_config", 0) is config else None


def watch(model: nn.Module) -> None:
    if "input_ids" not in parameters(type(model)):
        return
    if not any(isinstance(each, Watch) for each in replacements_in(model)):
        Watch.install(model)
    if not is_watched(model):
        model.register_forward_pre_hook(_Watcher(type(model)), with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def is_watched(model: nn.Module) -> bool:
    return any(isinstance(hook, _Watcher) for hook in model._forward_pre_hooks.values())


# Pickles name these two hooks, and hold the first one's attributes.
class _Watcher:
    """Stands in for `Watch` where others have replaced `forward`, or a pickle has none."""

    is_fused = False

    def __init__(self, model_class: type) -> None:
        self.names = parameters(model_class)
        self.has_own_attention = has_own_attention(model_class)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(model.forward, Watch):
            return None
        if is_eager() and "forward" not in vars(model):
            Watch.install(model)  # Too late for this call.
        forward = _thread.forward = Forward(model, self, args, kwargs)
        return forward.given()


def _leave(model: nn.Module, args: Any, output: Any) -> None:
    forward = innermost_forward()
    if forward is not None and forward.is_hooked and forward.model is model:
        _thread.forward = forward.outer
        if output is not None:
            forward.end(output)


def _cache_in(values: Any) -> Cache | None:
    if not isinstance(values, tuple):
        values = values.values() if isinstance(values, dict) else ()
    found = [x for x in values if isinstance(x, Cache)]
    return found[0] if found else None


def _check_cache(cache: Any) -> None:
    if cache.get_seq_length() > getattr(cache, _BOUNDARY):
        raise ValueError(
            "maskwise: the cache holds packed documents, and new tokens would see them all. Give "
            "each prompt a row of its own."
        )
    delattr(cache, _BOUNDARY)  # It has been cropped or reset.

"""The mask hook, and the object that it hands to every layer in place of an L x L array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

from .. import Mask, Plan, plan
from .._base import torch_private
from .._masks import map_arrays
from .._masks.expression import needs_gradient
from ..torch._mode import is_eager
from ._documents import find_documents, is_readable
from ._forward import UnsharedError, current_forward
from ._internals import MaskFunction
from ._structure import Request, plain_causality, translate


def make_mask(
    *,
    batch_size: int,
    kv_length: int,
    q_length: int = 0,
    q_offset: int | Tensor = 0,
    cache_position: Tensor | None = None,
    kv_offset: int = 0,
    mask_function: MaskFunction | None = None,
    attention_mask: Tensor | LayerMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    **unused: Any,
) -> LayerMask | Tensor | None:
    """Transformers calls this once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, LayerMask):  # `generate` builds a static cache's masks itself.
        return attention_mask
    if q_length == 0 and cache_position is not None:  # As the first releases of Transformers 5 ask.
        q_length, device = len(cache_position), cache_position.device
        q_offset = cache_position[0] if torch.compiler.is_compiling() else int(cache_position[0])
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # The cache adds to it in place.
    forward = current_forward(config)
    ids = None if forward is None else forward.take_documents(batch_size, q_length)
    given, tree = (None, None) if forward is None else forward.take_masks()
    request = Request(
        mask_function or masking_utils.causal_mask_function,
        use_vmap,
        _real_keys(attention_mask, kv_length, kv_offset),
        batch_size,
        q_length,
        kv_length,
        q_offset,
        kv_offset,
        device,
        None if ids is None else ids.to(device),
        given,
        tree,
        config,
    )
    mask = LayerMask(request, dtype, knows_packing=forward is not None and forward.ids is ids)
    if mask.structure is None and attention_mask is None and allow_is_bidirectional_skip:
        return None
    return mask.as_tensor() if forward is not None and forward.has_own_attention else mask


def _real_keys(padding: Tensor | None, keys: int, offset: int) -> Tensor | None:
    """`padding` goes by absolute position, and ends before a static cache does."""
    if padding is None:
        return None
    if padding.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(padding.shape)}; expected [batch, keys] or "
            "[batch, heads, queries, keys]. For [batch, queries, keys], pass mask[:, None]."
        )
    real = torch.nn.functional.pad(padding.bool(), (-offset, offset + keys - padding.shape[1]))
    return None if is_readable(real) and real.all() else real


def _on_tensor(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: LayerMask, *others: Any) -> Any:
        operands = (self.as_tensor(), *others)
        return function(*(operands[::-1] if reflected else operands))

    return method


class LayerMask:
    """A mask with its plans, shared by the layers of one forward pass.

    Some models compute with their mask before attention sees it. To them this is the float tensor
    that eager attention would get, which is built when first touched.
    """

    ndim = 4

    def __init__(self, request: Request, dtype: torch.dtype, knows_packing: bool) -> None:
        self.request = request
        self.dtype = dtype
        self.shape = torch.Size((request.batch, 1, request.queries, request.keys))
        self.knows_packing = knows_packing
        self.structure = translate(request)
        self.plain_causality = plain_causality(request)
        self.tensor: Tensor | None = None
        self.gave_weights = False
        self._plans: dict[object, Plan] = {}
        self._packed: LayerMask | None = None

    def for_inputs(self, query: Tensor, key: Tensor) -> Mask | Plan | None:
        if self.structure is None:
            return None
        # A graph can't make a plan, and a plan passes no gradient on: each layer plans for itself.
        if not is_eager() or (isinstance(self.structure, Mask) and needs_gradient(self.structure)):
            return self.structure
        kind = (query.shape[:2], query.device)
        if kind not in self._plans:
            self._plans[kind] = plan(self.on_device(query.device), query, key)
        return self._plans[kind]

    @property
    def is_as_asked(self) -> bool:
        """Whether its function and its padding are all that there is to it."""
        return self.request.ids is None and not self.request.is_stated and self.tensor is None

    def along(self, tree: Mask, real: Tensor) -> LayerMask:
        """The same mask for a row of distinct tokens, of which `real` tells the visible keys."""
        count, padding = real.shape[1], _real_keys(real, real.shape[1], 0)
        request = replace(self.request, padding=padding, batch=1, queries=count, keys=count)
        request = replace(request, query_offset=0, key_offset=0, tree=tree)
        return LayerMask(request, self.dtype, knows_packing=True)

    def check_fit(self, query: Tensor, key: Tensor) -> None:
        if self.structure is not None and (query.shape[2], key.shape[2]) != self.shape[2:]:
            raise ValueError(
                f"The model made a mask for {self.shape[2]} queries and {self.shape[3]} keys, but "
                f"attends with {query.shape[2]} and {key.shape[2]}. Check that attention_mask "
                "covers the cached tokens and the new ones."
            )

    def on_device(self, device: torch.device) -> Mask | Plan | None:
        """The layers of one model may lie on several devices."""
        mask = self.structure
        if not isinstance(mask, Mask):
            return mask
        return map_arrays(mask, lambda x: x.to(device) if isinstance(x, Tensor) else x)

    def packed(self, arguments: dict[str, Any]) -> LayerMask:
        """For a mask made without sight of the model's arguments, once a layer has some."""
        batch, _, queries, keys = self.shape
        if self.knows_packing or queries != keys:
            return self
        if self._packed is not None:
            return self._packed
        ids = find_documents({**arguments, "attention_mask": self.request.padding}, batch, queries)
        packed = None
        if ids is not None:
            request = replace(self.request, ids=ids.to(self.request.device))
            packed = LayerMask(request, self.dtype, knows_packing=True)
        if is_eager():  # A compiled checkpoint may not change what lies outside it.
            self._packed, self.knows_packing = packed, packed is None
        return self if packed is None else packed

    def as_tensor(self, *, is_for_model: bool = True) -> Tensor:
        if is_for_model and self.request.tree is not None:
            raise UnsharedError("it computes with its mask as an array")
        if self.tensor is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.request.device)
            self.tensor = torch.where(self.request.to_array(), zero, torch.finfo(self.dtype).min)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> LayerMask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> LayerMask | Tensor:
        """Accelerate sends every layer's arguments to its device, which needs no array."""
        is_move = len(args) == 1 and isinstance(args[0], (torch.device, str, int))
        if is_move and "dtype" not in kwargs and self.tensor is None:
            return self
        return self.as_tensor().to(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps the last queries alone for its later layers, which needs no array."""
        parts = index if isinstance(index, tuple) and len(index) == 4 else [None] * 4
        start, request = getattr(parts[2], "start", None), self.request
        if isinstance(start, int) and start <= 0 and all(isinstance(x, slice) for x in parts):
            whole = slice(None)
            is_tail = parts == (whole, whole, slice(start, None), whole) and self.tensor is None
            if is_tail and request.is_stated and start == 0:
                return self
            if is_tail and not request.is_stated:
                queries = min(-start or request.queries, request.queries)
                offset = request.query_offset + request.queries - queries
                request = replace(request, queries=queries, query_offset=offset)
                return LayerMask(request, self.dtype, self.knows_packing)
        return self.as_tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is checkpoint:  # It only passes the mask on, and comes here only if compiled.
            with torch_private.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = torch_private.tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    __setitem__ = _on_tensor(operator.setitem)
    __neg__ = _on_tensor(operator.neg)
    __add__ = __radd__ = _on_tensor(operator.add)
    __mul__ = __rmul__ = _on_tensor(operator.mul)
    __sub__ = _on_tensor(operator.sub)
    __rsub__ = _on_tensor(operator.sub, reflected=True)
    __truediv__ = _on_tensor(operator.truediv)
    __eq__ = _on_tensor(operator.eq)
    __ne__ = _on_tensor(operator.ne)
    __lt__ = _on_tensor(operator.lt)
    __le__ = _on_tensor(operator.le)
    __gt__ = _on_tensor(operator.gt)
    __ge__ = _on_tensor(operator.ge)
    __hash__ = object.__hash__

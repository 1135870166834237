"""The methods that a fused model has in place of its own."""

import warnings
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...torch._mode import is_eager
from .._documents import find_documents, is_packed
from .._forward import current_forward
from .._models import NAME
from ._call import Call
from ._families import family_of
from ._graphs import Graphs
from ._layers import Stack, UnservedError
from ._replacement import Replacement

_call: ContextVar[Call | None] = ContextVar("maskwise_fused_call", default=None)

_NOT_EAGER = "it is being compiled, traced or transformed"


class ModelForward(Replacement):
    """Decides whether a call can be fused, and starts it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        family = family_of(module)
        assert family is not None
        self._family = family
        parameters = self.__signature__.parameters.values()
        self._names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self._graphs = Graphs()
        self._noticed: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            _warn_while_compiling(type(self.module).__name__)
            return self.original(*args, **kwargs)
        names = self._names
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            return self.original(*args, **kwargs)  # Which raises the usual TypeError.
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        ids = self._documents(arguments) if is_eager() else None
        try:
            return self._run_fused(arguments, ids)
        except UnservedError as reason:
            self._notice(f"runs through its own layers, because {reason}")
        if ids is not None and is_packed(ids):
            arguments["attention_mask"] = _between_documents(ids, arguments, self.module)
        return self.original(**arguments)

    def _run_fused(self, arguments: dict[str, Any], ids: Tensor | None) -> Any:
        if not is_eager():
            raise UnservedError(_NOT_EAGER)
        if self._option(arguments, "output_attentions"):
            raise UnservedError("output_attentions asks for weights that maskwise never forms")
        if self._option(arguments, "is_causal"):
            raise UnservedError("is_causal is set")
        if arguments.get("cache", arguments.get("past_key_values")) is not None:
            raise UnservedError("it was given a cache")
        stack = Stack(self.module, self._family)
        wants_all_states = bool(self._option(arguments, "output_hidden_states"))
        mask = arguments.get("attention_mask")
        if mask is None and ids is not None:
            mask = torch.ones_like(ids, dtype=torch.bool)
        if self._family.passes_mask_on and isinstance(mask, Tensor) and mask.ndim == 2:
            # Transformers hands a 4-D mask on as it is, and would make L x L entries of a 2-D one.
            arguments = {**arguments, "attention_mask": mask.bool()[:, None, None]}
        token = _call.set(
            Call(self.module, stack, ids, wants_all_states, self._graphs, self._notice)
        )
        try:
            return self.original(**arguments)
        finally:
            _call.reset(token)

    def _option(self, arguments: dict[str, Any], name: str) -> Any:
        value = arguments.get(name)
        if value is None:
            return getattr(getattr(self.module, "config", None), name, None)
        return value

    def _documents(self, arguments: dict[str, Any]) -> Tensor | None:
        """Beside a padding mask, positions that restart mean a packing only if `enable` says so."""
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        can_pack = "position_ids" in self._names
        if not (self._family.passes_mask_on and can_pack and isinstance(tokens, Tensor)):
            return None
        if tokens.ndim < 2:
            return None
        forward = current_forward(self.module.config)
        ids = None if forward is None else forward.take_documents(*tokens.shape[:2])
        if ids is None:
            is_enabled = self._option({}, "_attn_implementation") == NAME
            if arguments.get("attention_mask") is not None and not is_enabled:
                arguments = {**arguments, "position_ids": None}
            ids = find_documents(arguments, *tokens.shape[:2])
        return None if ids is None or (ids.is_cpu and not is_packed(ids)) else ids

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            _warn(type(self.module).__name__, message)


class LayerForward(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _current_call()
        if call is None:
            return self.original(*args, **kwargs)
        return call.turn(self.module, args, kwargs)


class FinalNormForward(Replacement):
    def __call__(self, states: Tensor) -> Any:
        call = _current_call()
        states = self.original(states)
        return states if call is None else call.zero_padding(states)


class PositionBias(Replacement):
    """MPNet would repeat its ``[H, L, L]`` bias for every row of the batch."""

    method = "compute_position_bias"

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.original(states if _current_call() is None else states[:1], *args, **kwargs)


def _current_call() -> Call | None:
    return None if is_dynamo_compiling() else _call.get()


def _between_documents(ids: Tensor, arguments: dict[str, Any], model: Any) -> Tensor:
    """The float mask by which a model's own layers keep documents apart."""
    shown = (ids[:, None, :, None] == ids[:, None, None, :]).to(model.device)
    given = arguments.get("attention_mask")
    zero = torch.zeros((), dtype=model.dtype, device=model.device)
    if given is not None and given.ndim == 4 and given.is_floating_point():
        zero = given
    elif given is not None:
        shown = shown & (given[:, None, None] if given.ndim == 2 else given).bool()
    return torch.where(shown, zero, torch.finfo(zero.dtype).min)


def _warn(name: str, message: str) -> None:
    warnings.warn(f"maskwise: the fused {name} {message}.", stacklevel=3)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_compiling(name: str) -> None:
    """Runs while Dynamo traces, and leaves nothing in its graph."""
    _warn(name, f"runs through its own layers, because {_NOT_EAGER}")

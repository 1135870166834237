"""The methods that a fused model has in place of its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...torch._mode import is_eager
from .._forward import Forward, Watch, innermost_forward
from .._internals import NAME, implementation, takes_4d_masks
from .._replacement import Replacement
from .._structure import warn
from ._call import Call
from ._families import Family, family_of, source_of
from ._graphs import Graphs
from ._layers import Stack
from ._native import Library
from ._readers import Reads, read_in
from ._stock import UnservedError

# Arguments that a model passes on to its attention, where they may change the result.
_UNSERVED = (
    *("cache", "past_key_values", "head_mask", "indices", "position_bias"),
    *("s_aux", "sinks", "sliding_window", "softcap"),
)
_NO_INT8 = (
    "computes in the model's dtype, because int8 is for inference on a CPU: in eval mode, with no "
    "gradient to record, and without autocast or float64"
)


class Route(NamedTuple):
    """How a fused encoder computed a call."""

    name: str
    """``"int8"``, ``"library"``, ``"graph"``, ``"packed"``, or ``"unfused"`` for its own layers."""
    reason: str | None = None
    """The notice, if something kept the call from a faster route."""


class HeadForward(Watch):
    """A head's arguments are read too: it may keep a packing or labels from its encoder."""

    is_fused = True


class ModelForward(Watch):
    """Decides whether a call can be fused, and starts it."""

    is_fused = True

    def __init__(
        self,
        module: nn.Module,
        previous: Any,
        reads: int = Reads.POOLED,
        precision: str | None = None,
    ) -> None:
        super().__init__(module, previous, int(reads), precision)
        self.route: Route | None = None
        self._reads = Reads(reads)
        self._takes_4d_masks = takes_4d_masks(source_of(type(module)).__module__)
        self._stack: Stack | None = None
        self._library = Library(is_int8=precision == "int8")
        self._graphs = Graphs()
        self._noticed: set[str] = set()

    def run(self, forward: Forward, **changes: Any) -> Any:
        family = family_of(forward.model)
        passes_mask_on = family is not None and family.passes_mask_on and self._takes_4d_masks
        reason = "it is being compiled, traced or transformed"
        if is_eager():
            try:
                return self._run_fused(forward, family, passes_mask_on)
            except UnservedError as error:
                reason = str(error)
        message = f"runs through its own layers, because {reason}"
        self._take(Route("unfused", message))
        name = implementation(forward.config)
        if forward.ids is None or name == NAME:
            return super().run(forward)
        if not passes_mask_on or name not in ("eager", "sdpa") or (family and family.has_windows):
            forward.refuse_packing(f"it {message}")
            return super().run(forward)
        forward.is_served = True
        return super().run(forward, attention_mask=_between_documents(forward.ids, forward))

    def _run_fused(self, forward: Forward, family: Family | None, passes_mask_on: bool) -> Any:
        model, arguments, ids = forward.model, forward.arguments, forward.ids
        if family is None:
            raise UnservedError("it has been set up as a decoder, or its class has changed")
        if forward.option("output_attentions"):
            raise UnservedError("output_attentions asks for weights that maskwise never forms")
        if family.is_decoder and arguments.get("use_cache"):
            raise UnservedError("use_cache asks for keys and values that maskwise doesn't keep")
        for name in _UNSERVED:
            if arguments.get(name) is not None:
                raise UnservedError(f"it was given {'a cache' if name == 'cache' else name}")
        stack, self._stack = self._stack, None
        if (
            stack is None
            or stack.family is not family
            or not stack.is_current(model, self.previous)
        ):
            stack = Stack(model, family, self.previous)
        self._stack = stack
        if forward.option("is_causal") and not stack.is_causal:
            raise UnservedError("is_causal is set")
        reads = read_in(forward, family, self._reads)
        call = forward.fused_call = Call(forward, stack, reads, self._library, self._graphs)
        try:
            output = call.run_whole() if self.previous is None else None
            if output is None:
                mask = _mask_for_layers(forward, family) if passes_mask_on else None
                changes = {} if mask is None or call.builds_own_masks else {"attention_mask": mask}
                output = super().run(forward, **changes)
            output = call.finish(output)
        finally:
            forward.fused_call = None
        forward.is_served = ids is not None
        self._take(Route(call.route, call.notice))
        return output

    def _take(self, route: Route) -> None:
        if self._library.is_int8 and route.name != "int8":
            reason = f"{route.reason}. So it doesn't compute in int8" if route.reason else _NO_INT8
            route = Route(route.name, reason)
        self.route = route
        if route.reason is not None and (
            is_dynamo_compiling() or route.reason not in self._noticed
        ):
            warn(f"maskwise: the fused {type(self.module).__name__} {route.reason}.")
            if not is_dynamo_compiling():  # A graph would be compiled anew for the changed set.
                self._noticed.add(route.reason)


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
    """MPNet would make its bias for every pair of every row. It is the same from 128 apart on."""

    method = "compute_position_bias"

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.original(
            states if _current_call() is None else states[:1, :129], *args, **kwargs
        )


def _current_call() -> Call | None:
    return None if is_dynamo_compiling() else getattr(innermost_forward(), "fused_call", None)


def _mask_for_layers(forward: Forward, family: Family) -> Tensor | None:
    """Transformers hands a 4-D mask on as it is, and would make L x L entries of any other."""
    arguments = forward.arguments
    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if mask is None and tokens is not None and (forward.ids is not None or family.has_windows):
        mask = tokens.new_ones(tokens.shape[:2])
    return mask.bool()[:, None, None] if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _between_documents(ids: Tensor, forward: Forward) -> Tensor:
    """The float mask by which a model's own layers keep documents apart."""
    shown = ids[:, None, :, None] == ids[:, None, None, :]
    given = forward.arguments.get("attention_mask")
    zero = torch.zeros((), dtype=forward.model.dtype, device=ids.device)
    if given is not None and given.ndim == 4 and given.is_floating_point():
        zero = given
    elif given is not None:
        shown = shown & (given[:, None, None] if given.ndim == 2 else given).bool()
    return torch.where(shown, zero, torch.finfo(zero.dtype).min)

"""Defines the two passes as PyTorch operators, on real and on fake tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._lowering import NO_MASK, Lowered
from .._masks import Mask
from .._options import Options
from .._plan import find_plan, lower_argument
from . import _native

PLAN = "plan"  # The `steps` of a Plan, whose one array is its token. No mask at all is "".


class Call(NamedTuple):
    """The arguments of `attention`, which are also the last ones of `attention_backward`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    arrays: Sequence[Tensor | None]
    steps: str
    numbers: Sequence[int]
    layout: int
    scale: float | None
    softcap: float | None
    dropout: float

    @property
    def inputs(self) -> _native.Inputs:
        return self.q, self.k, self.v, self.bias, self.sinks

    @property
    def options(self) -> Options:
        return self.layout, self.scale, self.softcap, self.dropout

    @property
    def mask(self) -> Mask:
        return Mask(self.steps, tuple(self.numbers), tuple(self.arrays))


_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? seed, Tensor?[] arrays, "
    "str steps, SymInt[] numbers, int layout, float? scale, float? softcap, float dropout"
)
# Results follow their inputs' order in memory, so a compiler must not change that.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("maskwise", "DEF")
library.define(f"attention({_CALL}) -> (Tensor out, Tensor lse, Tensor statistics)", tags=_TAGS)
library.define(
    "attention_backward(Tensor out, Tensor statistics, Tensor out_gradient, Tensor? lse_gradient, "
    f"bool for_bias, bool for_sinks, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
attention = torch.ops.maskwise.attention.default
attention_backward = torch.ops.maskwise.attention_backward.default


def _forward(*arguments: Any) -> Any:
    call = Call(*arguments)
    native, _held = _lower(call)
    return _native.forward(call.inputs, native, call.options, _seed(call), True, True)[:3]


def _fake_forward(*arguments: Any) -> Any:
    call = Call(*arguments)
    for name, tensor in zip(Call._fields, call.inputs, strict=False):
        if tensor is not None and tensor.device != call.q.device:
            raise ValueError(
                f"{name} is on device '{tensor.device}' but q on '{call.q.device}'; expected one "
                "device. Move it with .to()."
            )
    return _native.empty_results(call.inputs, call.layout, True, True)


def _backward(*arguments: Any) -> Any:
    upstream, call = arguments[:6], Call(*arguments[6:])
    native, _held = _lower(call)
    gradients = _native.backward(call.inputs, native, call.options, _seed(call), *upstream)
    return _fill_blanks(gradients)


def _fake_backward(*arguments: Any) -> Any:
    (for_bias, for_sinks), call = arguments[4:6], Call(*arguments[6:])
    gradients = _native.empty_gradients(call.inputs, call.layout, for_bias, for_sinks)
    return _fill_blanks(_native.fit_gradients(gradients, call.inputs))


def _fill_blanks(gradients: _native.Inputs) -> tuple[Tensor, ...]:
    """An operator can't return None, so a gradient that wasn't asked for is an empty tensor."""
    return tuple(gradients[0].new_empty(0) if x is None else x for x in gradients)


def _lower(call: Call) -> Lowered:
    if call.steps == PLAN:
        return find_plan(call.arrays[0]), None
    return lower_argument(call.mask, call.q) if call.steps else NO_MASK


def _seed(call: Call) -> int | Tensor:
    return 0 if call.seed is None else call.seed


library.impl(attention, _forward, "CompositeExplicitAutograd")
library.impl(attention_backward, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _fake_forward, lib=library)
torch.library.register_fake(attention_backward, _fake_backward, lib=library)

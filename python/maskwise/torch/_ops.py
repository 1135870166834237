"""Defines the two passes and their derivatives as operators, on real and on fake tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._base.arrays import Array
from .._base.options import Options
from .._calls.plan import Plan, find_plan, lower_argument
from .._masks import Mask
from .._masks.expression import is_read_by_host, write_flat
from . import _derivatives, _native

PLAN = "plan"  # The `steps` of a Plan, whose first array is its ticket. No mask at all is "".


class Call(NamedTuple):
    """The arguments of `attention`, which are also the last ones of the other operators.

    Exported programs store them. So a new one goes at the end, with a default.
    """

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
        return Options._make(self[-len(Options._fields) :])

    @property
    def mask(self) -> Mask | None:
        return None if self.steps in ("", PLAN) else Mask(self.steps, self.numbers, self.arrays)


class Request(NamedTuple):
    """The first arguments of `attention_derivative`. `_derivatives.differentiate` explains them."""

    out_gradient: Tensor | None
    lse_gradient: Tensor | None
    # The first direction stands apart, since autograd's own vmap can't map a tensor in a list.
    along_q: Tensor | None
    along_k: Tensor | None
    along_v: Tensor | None
    along_bias: Tensor | None
    along_sinks: Tensor | None
    other_directions: Sequence[Tensor | None]
    wanted: Sequence[bool]

    @classmethod
    def of(
        cls, upstream: Sequence[Any], directions: Sequence[Sequence[Any]], wanted: Sequence[bool]
    ) -> "Request":
        others = [x for direction in directions[1:] for x in direction]
        return cls._make((*upstream, *directions[0], others, list(wanted)))

    def read(self) -> tuple[Sequence[Any], Sequence[Sequence[Any]], Sequence[bool]]:
        """What `of` was given."""
        along = (*self[2:7], *self.other_directions)
        return self[:2], [along[at : at + 5] for at in range(0, len(along), 5)], self.wanted


def write_call(
    inputs: _native.Inputs, mask: Mask | Plan | None, options: Options, seed: int | Tensor | None
) -> Call:
    steps: str = ""
    numbers: Sequence[int] = ()
    tensors: list[Tensor | None] = []
    if isinstance(mask, Plan):
        ticket = mask._ticket  # Never a copy, which would not keep the plan alive.
        steps, tensors = PLAN, [ticket if isinstance(ticket, Tensor) else torch.from_numpy(ticket)]
    elif mask is not None:
        steps, numbers, arrays = write_flat(mask)
        tensors = [None if x is None else to_tensor(x) for x in arrays]
    seed = _seed_tensor(seed, inputs[0].device) if options.dropout > 0 else None
    return Call(*inputs, seed, tensors, steps, numbers, *options)


def to_tensor(array: Array) -> Tensor:
    """Copies a NumPy array, since autograd would not notice a change to it before backward."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    return torch.from_numpy(array.copy())


def draw_seed(device: torch.device) -> Tensor:
    """From the device's own generator, so that each replay of a CUDA graph draws anew."""
    return torch.randint(2**63 - 1, (), device=device)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if isinstance(seed, Tensor):
        return seed
    if seed is None:
        return draw_seed(device)
    if not -(2**63) <= seed < 2**63:
        seed = (seed + 2**63) % 2**64 - 2**63
    return torch.full((), seed, dtype=torch.int64, device=device)


def operators_for(call: Call) -> tuple[Any, Any, Any]:
    """The forward one, the backward one, and that of their derivatives."""
    if call.q.is_cpu:
        return DEFAULT
    has_host_array = any(x is not None and x.is_cpu for x in call.arrays)
    return HOST_MASK if has_host_array or is_read_by_host(call.steps) else DEFAULT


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
    return _fill_blanks(gradients, call.q)


def _fake_backward(*arguments: Any) -> Any:
    (for_bias, for_sinks), call = arguments[4:6], Call(*arguments[6:])
    gradients = _native.empty_gradients(call.inputs, call.layout, for_bias, for_sinks)
    return _fill_blanks(_native.fit_gradients(gradients, call.inputs), call.q)


def _derivative(*arguments: Any) -> Any:
    request, call = Request(*arguments[:9]), Call(*arguments[9:])
    native, _held = _lower(call)
    known = call.inputs, native, call.options, int(_seed(call)) % 2**64
    return _fill_blanks(_derivatives.differentiate(*known, *request.read()), call.q)


def _fake_derivative(*arguments: Any) -> Any:
    wanted, call = Request(*arguments[:9]).wanted, Call(*arguments[9:])
    return _fill_blanks(_derivatives.empty_results(call.inputs, call.layout, wanted), call.q)


def _fill_blanks(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator can't return None, so a result that wasn't asked for is an empty tensor."""
    return tuple(like.new_empty(0) if x is None else x for x in results)


def _lower(call: Call) -> tuple[_core.Mask | _core.Plan, object]:
    if call.steps == PLAN:
        return find_plan(call.arrays[0]), None
    return lower_argument(call.mask, call.q)


def _seed(call: Call) -> int | Tensor:
    return 0 if call.seed is None else call.seed


def _define(overload: str, *more_tags: torch.Tag) -> tuple[Any, Any, Any]:
    call = (
        "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? seed, "
        "Tensor?[] arrays, str steps, SymInt[] numbers, "
        "int layout, float? scale, float? softcap, float dropout"
    )
    forward = f"({call}) -> (Tensor out, Tensor lse, Tensor statistics)"
    backward = (
        "(Tensor out, Tensor statistics, Tensor out_gradient, Tensor? lse_gradient, bool for_bias, "
        f"bool for_sinks, {call}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    derivative = (
        "(Tensor? out_gradient, Tensor? lse_gradient, Tensor? along_q, Tensor? along_k, "
        "Tensor? along_v, Tensor? along_bias, Tensor? along_sinks, Tensor?[] other_directions, "
        f"bool[] wanted, {call}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    # Results follow their inputs' order in memory, so a compiler must not change that.
    tags = {torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *more_tags}

    def define(name: str, schema: str, real: Any, fake: Any, *own_tags: torch.Tag) -> Any:
        full_name = f"{name}.{overload}".removesuffix(".default")
        library.define(full_name + schema, tags=tuple(tags.union(own_tags)))
        operator = getattr(getattr(torch.ops.maskwise, name), overload)
        library.impl(operator, real, "CompositeExplicitAutograd")
        torch.library.register_fake(operator, fake, lib=library)
        return operator

    return (
        define("attention", forward, _forward, _fake_forward),
        define("attention_backward", backward, _backward, _fake_backward),
        # It reads the plan on the host, whatever the mask.
        define(
            "attention_derivative",
            derivative,
            _derivative,
            _fake_derivative,
            torch.Tag.cudagraph_unsafe,
        ),
    )


library = torch.library.Library("maskwise", "DEF")
DEFAULT = _define("default")
# A CUDA graph replays only the device's work. It would read a plan's ticket, or an array on the
# host, once while it is captured, and go on using that mask.
HOST_MASK = _define("host_mask", torch.Tag.cudagraph_unsafe)

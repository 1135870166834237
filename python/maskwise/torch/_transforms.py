"""Teaches autograd and vmap the operators."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._base import torch_private
from ._derivatives import BIAS, RESULTS, Q
from ._learned_masks import is_learned, move_to_bias
from ._ops import DEFAULT, HOST_MASK, Call, Request, library, operators_for, write_call

Tensors: TypeAlias = Sequence[Tensor | None]

# torch.library.register_autograd fails under torch.func.grad, and drops forward-mode tangents in
# silence. A single-level function acts as a built-in operator's formula does, once for each nested
# transform. It takes a closure that runs the operator, and then every tensor that it must watch.


def _record(formula: type, run: Callable[[], Any], point: "_Point") -> Any:
    with torch_private.allow_single_level():
        return _function(formula).apply(run, point, *point.tensors())


@cache
def _function(formula: type) -> Any:
    return type(formula.__name__, (formula, torch_private.SingleLevelFunction), {})


class _Point(NamedTuple):
    """The arguments of any of the operators. The two passes are derivatives along no direction."""

    call: Call
    upstream: Tensors = (None, None)
    directions: Sequence[Tensors] = ()
    wanted: Sequence[bool] = (True, True, False, False, False, False, False)

    def tensors(self) -> list[Any]:
        along = [x for direction in self.directions for x in direction]
        return [*self.upstream, *self.call.inputs, *along, self.call.seed, *self.call.arrays]

    def holding(self, tensors: Sequence[Any]) -> "_Point":
        """The same with other values in the places of its tensors."""
        rest = iter(tensors)
        upstream, inputs = tuple(islice(rest, 2)), tuple(islice(rest, 5))
        directions = [tuple(islice(rest, 5)) for _ in self.directions]
        call = Call._make((*inputs, next(rest), list(rest), *self.call[7:]))
        return _Point(call, upstream, directions, self.wanted)

    def without(self, index: int) -> list[Tensors]:
        return [*self.directions[:index], *self.directions[index + 1 :]]


class _Derivative:
    """A derivative's own derivatives are others of its kind, so there are those of every order."""

    @staticmethod
    def forward(ctx: Any, run: Any, point: _Point, *tensors: Tensor | None) -> Any:
        results = run()
        _remember(ctx, point, tensors)
        ctx.first = len(RESULTS) - len(results)  # The backward pass has only the last five.
        blanks = [x for result, x in enumerate(results, ctx.first) if not point.wanted[result]]
        ctx.mark_non_differentiable(*blanks)
        return results

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(_tangents(ctx, tangents[2:])[ctx.first :])

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Any:
        point = ctx.point.holding(ctx.saved_tensors)
        needs = ctx.point.holding(ctx.needs_input_grad[2:])
        arriving = (None,) * ctx.first + arriving
        at_results, at_gradients = arriving[:Q], arriving[Q:]

        def pulled(directions: Sequence[Tensors], wanted: Sequence[bool]) -> list[Tensor | None]:
            through_results = (point.call, at_results, directions, [False, False, *wanted[Q:]])
            through_gradients = (point.call, point.upstream, [at_gradients, *directions], wanted)
            return _sum([_Point(*through_results), _Point(*through_gradients)])

        found = pulled(point.directions, [*needs.upstream, *needs.call.inputs])
        for index, wanted in enumerate(needs.directions):
            found += pulled(point.without(index), [False, False, *wanted])[Q:]
        return None, None, *found, *[None] * (1 + len(point.call.arrays))


class _Attention:
    @staticmethod
    def forward(ctx: Any, run: Any, point: _Point, *tensors: Tensor | None) -> Any:
        out, lse, statistics = run()
        _remember(ctx, point, tensors, out, statistics)
        ctx.mark_non_differentiable(statistics)
        return out, lse, statistics

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return *_tangents(ctx, tangents[2:])[:Q], None

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        *tensors, out, statistics = ctx.saved_tensors
        call = ctx.point.holding(tensors).call
        needs = ctx.point.holding(ctx.needs_input_grad[2:]).call
        found = gradients(call, out, statistics, *upstream[:2], needs.bias, needs.sinks)
        return None, None, None, None, *found, *[None] * (1 + len(call.arrays))


def _remember(ctx: Any, point: _Point, tensors: Tensors, *results: Tensor) -> None:
    ctx.point = point.holding([None] * len(tensors))
    ctx.save_for_backward(*tensors, *results)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _tangents(ctx: Any, given: Tensors) -> list[Tensor | None]:
    tangents = ctx.point.holding(given)
    if any(x is not None for x in tangents.call.arrays):
        raise NotImplementedError(
            "mask holds a float array that has a tangent, which a compiled graph can't pass on. "
            "Give it to attention as bias."
        )
    # Autograd turns forward mode off here, but an outer jvp still needs it.
    with torch_private.set_forward_grad_enabled(True):
        point = ctx.point.holding([_primal(x) for x in ctx.saved_tensors])
        moved = [
            point._replace(directions=[tangents.call.inputs, *point.directions]),
            point._replace(upstream=tangents.upstream, wanted=[False, False, *point.wanted[Q:]]),
        ]
        for index, direction in enumerate(tangents.directions):
            moved.append(point._replace(directions=[direction, *point.without(index)]))
        return _sum(moved)


def _primal(x: Tensor | None) -> Tensor | None:
    return unpack_dual(x, level=0).primal if x is not None and x.is_floating_point() else x


def _sum(points: Sequence[_Point]) -> list[Tensor | None]:
    """For each result, the sum of its derivatives at these points. None is zero."""
    total: list[Tensor | None] = [None] * len(RESULTS)
    for point in points:
        for result, x in enumerate(_derivative(*point)):
            if x is not None:
                total[result] = x if (before := total[result]) is None else before + x
    return total


def _derivative(
    call: Call, upstream: Tensors, directions: Sequence[Tensors], wanted: Sequence[bool]
) -> Tensors:
    if all(x is None for x in upstream):
        wanted = [*wanted[:Q], *[False] * len(wanted[Q:])]
    if not any(wanted) or any(all(x is None for x in direction) for direction in directions):
        return ()
    forward, _, derivative = operators_for(call)
    if directions:
        found = derivative(*Request.of(upstream, directions, wanted), *call)
    else:
        out, lse, statistics = forward(*call)
        found = out, lse, *gradients(call, out, statistics, *upstream, *wanted[BIAS:])
    return [x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True)]


def gradients(call: Call, *upstream: Any) -> tuple[Tensor | None, ...]:
    """Those of q, k, v, bias and sinks, from the backward operator's first arguments."""
    out, statistics, out_gradient, lse_gradient, for_bias, for_sinks = upstream
    if out_gradient is None:
        out_gradient = out.new_zeros(()).expand_as(out)
    dq, dk, dv, dbias, dsinks = operators_for(call)[1](
        out, statistics, out_gradient, lse_gradient, for_bias, for_sinks, *call
    )
    return dq, dk, dv, dbias if for_bias else None, dsinks if for_sinks else None


def _run(kind: int, operator: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """`kind` is the operator's place among `operators_for`."""
    own, call = arguments[: -len(Call._fields)], Call(*arguments[-len(Call._fields) :])
    if kind == 0:
        point = _Point(call)
    elif kind == 1:  # The output and the statistics follow from the inputs, and are not watched.
        point = _Point(call, own[2:4], (), (False, False, True, True, True, *own[4:]))
    else:
        point = _Point(call, *Request(*own).read())
    # Only here is it known which arrays are learned: vmap hides requires_grad.
    if not any(map(is_learned, call.arrays)) or (mask := call.mask) is None:
        formula = _Attention if kind == 0 else _Derivative
        return _record(formula, _below_autograd(operator, keys, arguments), point)
    rest, bias = move_to_bias(mask, call.bias)
    moved = write_call(call._replace(bias=bias).inputs, rest, call.options, call.seed)
    results = list(operators_for(moved)[kind](*own, *moved))
    if point.wanted[BIAS] and call.bias is not None:
        place = BIAS - len(RESULTS)
        results[place] = results[place].sum_to_size(call.bias.shape).to(call.bias.dtype)
    return tuple(results)


def _below_autograd(operator: Any, keys: torch.DispatchKeySet, arguments: tuple[Any, ...]) -> Any:
    """A function's forward turns both modes of AD off, but outer transforms still need them."""
    reverse_mode, forward_mode = torch.is_grad_enabled(), torch_private.is_forward_grad_enabled()

    def run() -> Any:
        with (
            torch.set_grad_enabled(reverse_mode),
            torch_private.set_forward_grad_enabled(forward_mode),
            torch_private.BelowAutograd(),
        ):
            return operator.redispatch(keys & torch_private.keys_after_autograd, *arguments)

    return run


def _map(operator: Any, info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
    """One call for each sample: masks, plans and dropout all count on the sample's own batch."""
    if info.batch_size == 0:
        raise ValueError("maskwise can't vmap over an axis of size 0; expected 1 sample or more.")
    results = [operator(*_sample(arguments, axes, index)) for index in range(info.batch_size)]
    stacked = tuple(torch.stack(samples) for samples in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)


def _sample(value: Any, axis: Any, index: int) -> Any:
    if axis is None:
        return value
    if isinstance(value, Tensor):
        return value.select(axis, index)
    return [_sample(*pair, index) for pair in zip(value, axis, strict=True)]


for _operators in (DEFAULT, HOST_MASK):
    for _kind, _operator in enumerate(_operators):
        library.impl(_operator, partial(_run, _kind, _operator), "Autograd", with_keyset=True)
        torch.library.register_vmap(_operator, partial(_map, _operator), lib=library)

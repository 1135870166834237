"""Teaches autograd and vmap the operators."""

from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base import torch_private
from ._learned_masks import move_to_bias
from ._ops import DEFAULT, HOST_MASK, Call, library, operators_for, write_call

# torch.library.register_autograd fails under torch.func.grad, and drops forward-mode tangents in
# silence. A single-level function acts as a built-in operator's formula does, once for each nested
# transform. It takes a closure that runs the operator, and then every tensor that it must watch.


def _record(formula: type, *arguments: Any) -> Any:
    with torch_private.allow_single_level():
        return _function(formula).apply(*arguments)


@cache
def _function(formula: type) -> Any:
    return type(formula.__name__, (formula, torch_private.SingleLevelFunction), {})


class _Formula:
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "maskwise has no forward-mode derivative (jvp, jacfwd, hessian). Use reverse mode: "
            "backward, grad, vjp or jacrev."
        )


class _Attention(_Formula):
    @staticmethod
    def forward(ctx: Any, run: Any, call: Call, *tensors: Tensor | None) -> Any:
        out, lse, statistics = run()
        ctx.constants = call[7:]
        ctx.save_for_backward(out, statistics, *tensors)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return out, lse, statistics

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        out, statistics, *tensors = ctx.saved_tensors
        call = Call._make((*tensors[:6], tensors[6:], *ctx.constants))
        found = gradients(call, out, statistics, *upstream[:2], *ctx.needs_input_grad[5:7])
        return None, None, *found, *[None] * (len(tensors) - len(found))


class _AttentionBackward(_Formula):
    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: Tensor | None) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> NoReturn:
        raise NotImplementedError(
            "maskwise has no double backward: its gradients can't be differentiated again. For "
            "second derivatives, use PyTorch's attention under sdpa_kernel(SDPBackend.MATH)."
        )


def gradients(call: Call, *upstream: Any) -> tuple[Tensor | None, ...]:
    """Those of q, k, v, bias and sinks, from the backward operator's first arguments."""
    out, statistics, out_gradient, lse_gradient, for_bias, for_sinks = upstream
    if out_gradient is None:
        out_gradient = out.new_zeros(()).expand_as(out)
    dq, dk, dv, dbias, dsinks = operators_for(call)[1](
        out, statistics, out_gradient, lse_gradient, for_bias, for_sinks, *call
    )
    return dq, dk, dv, dbias if for_bias else None, dsinks if for_sinks else None


def _record_forward(operator: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    call = Call(*arguments)
    # Only here is it known which arrays are learned: vmap hides requires_grad.
    is_learned = any(x is not None and x.requires_grad for x in call.arrays)
    if is_learned and torch.is_grad_enabled() and (mask := call.mask) is not None:
        rest, bias = move_to_bias(mask, call.bias)
        call = write_call(call._replace(bias=bias).inputs, rest, call.options, call.seed)
        return operators_for(call)[0](*call)
    run = _below_autograd(operator, keys, arguments)
    return _record(_Attention, run, call, *call[:6], *call.arrays)


def _record_backward(operator: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    run = _below_autograd(operator, keys, arguments)
    return _record(_AttentionBackward, run, *[x for x in arguments if isinstance(x, Tensor)])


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


for _operator, _kernel in zip(
    DEFAULT + HOST_MASK, (_record_forward, _record_backward) * 2, strict=True
):
    library.impl(_operator, partial(_kernel, _operator), "Autograd", with_keyset=True)
    torch.library.register_vmap(_operator, partial(_map, _operator), lib=library)

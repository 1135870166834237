"""Calls the compiled library on plain tensors, and allocates its results."""

from typing import TypeAlias

import torch
from torch import Tensor

from .. import _core
from .._base.arrays import Descriptor, describe_inputs, describe_tensor
from .._base.options import Options, for_each_batch_row, lse_shape, row_shape
from .._base.threads import torch_processor
from .._calls.checks import LARGE

Inputs: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
"""q, k, v, bias and sinks; or their gradients."""


def forward(
    inputs: Inputs,
    mask: _core.Mask | _core.Plan,
    options: Options,
    seed: int | Tensor,
    with_lse: bool,
    with_statistics: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, _core.Plan | None]:
    """Returns the output, the log-sum-exp, and for backward the statistics and the plan."""
    described = describe_inputs(inputs, describe_tensor)
    q = inputs[0]
    _, code, shape, _, _ = described[0]
    is_usual = shape == described[2][2] and len(shape) == 4 and options.layout == 0
    if not 0 < (size := q.numel()) * (size if is_usual else inputs[2].numel()) <= LARGE:
        _core.check(described, options, mask)
    if is_usual:  # Spares microseconds.
        out = torch.empty_like(q)
        lse = _empty_sums(q, shape[:3]) if with_lse else None
        statistics = _empty_sums(q, (shape[0], shape[1], shape[2], 2)) if with_statistics else None
    else:
        out, lse, statistics = empty_results(inputs, options.layout, with_lse, with_statistics)
        shape = out.shape
    outputs = (
        (out.data_ptr(), code, shape, out.stride(), out),
        None if lse is None else describe_tensor(lse, "lse"),
        None if statistics is None else describe_tensor(statistics, "statistics"),
    )
    plan = _core.forward(described, mask, options, _read(seed), torch_processor(q), outputs)
    return out, lse, statistics, plan


def backward(
    inputs: Inputs,
    mask: _core.Mask | _core.Plan,
    options: Options,
    seed: int | Tensor,
    out: Tensor,
    statistics: Tensor,
    out_gradient: Tensor,
    lse_gradient: Tensor | None,
    for_bias: bool,
    for_sinks: bool,
) -> Inputs:
    """Returns each gradient in its input's shape and dtype."""
    q, k, v, _, _ = described = describe_inputs(inputs, describe_tensor)
    upstream = (
        describe_tensor(out, "out"),
        describe_tensor(statistics, "statistics"),
        describe_tensor(out_gradient, "the output's gradient"),
        None if lse_gradient is None else describe_tensor(lse_gradient, "the gradient of lse"),
    )
    call = described, mask, options, _read(seed), torch_processor(out), upstream
    # The usual call needs nothing summed or converted, and the fewest questions asked.
    if not (for_bias or for_sinks) and options.layout < 2 and q[2][0] == k[2][0] == v[2][0]:
        dq, dk, dv = _empty_twin(q), _empty_twin(k), _empty_twin(v)
        _core.backward(*call, (dq, dk, dv, None, None))
        return dq[4], dk[4], dv[4], None, None
    gradients = empty_gradients(inputs, options.layout, for_bias, for_sinks)
    _core.backward(*call, describe_inputs(gradients, describe_tensor))
    return fit_gradients(gradients, inputs)


def empty_results(
    inputs: Inputs, layout: int, with_lse: bool, with_statistics: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    q, _, v, _, _ = inputs
    # As PyTorch's attention does, follow q's order in memory: merging the heads is then free.
    same_size = q.dim() == 0 or v.dim() == 0 or q.shape[-1] == v.shape[-1]
    out = torch.empty_like(q) if same_size else q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse = _empty_sums(q, lse_shape(q.shape, layout)) if with_lse else None
    statistics = _empty_sums(q, (*row_shape(q.shape, layout), 2)) if with_statistics else None
    return out, lse, statistics


def empty_gradients(inputs: Inputs, layout: int, for_bias: bool, for_sinks: bool) -> Inputs:
    """The gradients as the library writes them; see `fit_gradients`."""
    q, k, v, bias, sinks = inputs
    return (
        torch.empty_like(q),
        _empty_for_batch(k, q, layout),
        _empty_for_batch(v, q, layout),
        _empty_sums(q, bias.shape) if for_bias and bias is not None else None,
        _empty_sums(q, sinks.shape) if for_sinks and sinks is not None else None,
    )


def fit_gradients(gradients: Inputs, inputs: Inputs) -> Inputs:
    _, k, v, bias, sinks = inputs
    dq, dk, dv, dbias, dsinks = gradients
    return (
        dq,
        dk if dk.shape == k.shape else dk.sum_to_size(k.shape),
        dv if dv.shape == v.shape else dv.sum_to_size(v.shape),
        None if dbias is None or bias is None else dbias.to(bias.dtype),
        None if dsinks is None or sinks is None else dsinks.to(sinks.dtype),
    )


def _read(seed: int | Tensor) -> int | Descriptor:
    return seed if isinstance(seed, int) else describe_tensor(seed, "seed")


def _empty_twin(described: Descriptor) -> Descriptor:
    twin = torch.empty_like(described[4])
    return twin.data_ptr(), described[1], described[2], twin.stride(), twin


def _empty_for_batch(keys: Tensor, q: Tensor, layout: int) -> Tensor:
    if row_shape(keys.shape, layout)[0] == row_shape(q.shape, layout)[0]:
        return torch.empty_like(keys)
    return keys.new_empty(for_each_batch_row(keys.shape, q.shape, layout))


def _empty_sums(q: Tensor, shape: tuple[int, ...]) -> Tensor:
    return q.new_empty(shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)

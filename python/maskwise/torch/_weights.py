"""Attention's weights for PyTorch tensors, as `attention_weights` derives them from both passes."""

import torch
from torch import Tensor

from .._base.arrays import Inputs
from .._base.options import Options, as_rows, scores_shape
from .._calls.plan import Plan
from .._masks import Mask
from . import _ops
from ._attend import attend, operator_call, prepare
from ._transforms import gradients

__all__ = ["attend", "weights"]


def weights(inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None) -> Tensor:
    call = operator_call(prepare(inputs), mask, options, seed)
    q, k, _, bias, _ = call.inputs
    shape = scores_shape(q.shape, k.shape, options.layout)
    sum_type = torch.promote_types(q.dtype, torch.float32)
    bias = q.new_zeros((), dtype=sum_type) if bias is None else bias
    call = call._replace(v=k.new_ones((*k.shape[:-1], 1)), bias=bias)
    out, _, statistics = _ops.operators_for(call)[0](*call)  # It checks the bias as it came.
    call = call._replace(bias=bias.to(torch.promote_types(bias.dtype, q.dtype)).expand(shape))
    upstream = torch.ones_like(out), as_rows(out, options.layout).to(sum_type)
    found = gradients(call, out, statistics, *upstream, True, False)[3]
    assert found is not None
    return found.to(q.dtype)

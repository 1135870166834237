"""Checks the arguments that may be right on one rank and wrong on another.

The kernels check the rest. Ranks have compared their terms by then, so they all fail alike.
"""

import torch
from torch import Tensor

from .._base.arrays import Array
from .._base.options import LAYOUTS, Options, read_options, read_seed, row_shape
from ..torch._attend import as_tensor, autocast
from ..torch._native import Inputs
from ._call import token_axis
from ._indices import Indices


def read_tensor(value: Array, argument: str) -> Tensor:
    tensor = as_tensor(value, argument)
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        raise TypeError(
            f"{argument} is a {type(tensor).__name__} of layout {tensor.layout}; expected an "
            "ordinary strided tensor. For a DTensor, pass its to_local()."
        )
    return tensor


def read_axis(x: Tensor, dim: int, tokens: int, argument: str, expected: str) -> int:
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"{argument} has shape {tuple(x.shape)}, which has no dim {dim}.")
    if x.shape[dim] != tokens:
        raise ValueError(
            f"{argument} has shape {tuple(x.shape)}, with {x.shape[dim]} tokens along dim {dim}; "
            f"expected {tokens}, {expected}."
        )
    return dim % x.dim()


def read_keywords(
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
    **unknown: object,
) -> tuple[Array | None, Array | None, Options, int | None]:
    for name in unknown:
        raise TypeError(
            f"attention: there is no option {name!r}; expected bias, scale, dropout, seed, "
            "softcap, sinks, layout or return_lse. The mask is ContextParallel's own."
        )
    seed = None if seed is None else read_seed(seed)
    return bias, sinks, read_options(layout, scale, softcap, dropout), seed


def read_inputs(
    given: tuple[Array, Array, Array, Array | None, Array | None],
    layout: int,
    share: Indices,
    length: int,
) -> Inputs:
    *operands, bias, sinks = given
    for name, x in zip("qkv", operands, strict=True):
        if not isinstance(x, Tensor):
            raise TypeError(f"attention: {name} is a {type(x).__name__}; expected a tensor.")
        row_shape(read_tensor(x, f"attention: {name}").shape, layout, name)
        advice = f"this rank's share, in layout '{LAYOUTS[layout]}'. See shard()"
        read_axis(x, token_axis(layout), len(share), f"attention: {name}", advice)
    q, k, v = autocast(*operands)
    if bias is not None:
        bias = _read_bias(read_tensor(bias, "attention: bias"), share, length)
    if sinks is not None:
        sinks = _read_sinks(read_tensor(sinks, "attention: sinks"), row_shape(q.shape, layout)[1])
    for name, x in (("k", k), ("v", v), ("bias", bias), ("sinks", sinks)):
        if x is not None and x.device != q.device:
            raise ValueError(f"attention: {name} is on {x.device}; expected q's, {q.device}.")
    return q, k, v, bias, sinks


def _read_bias(bias: Tensor, share: Indices, length: int) -> Tensor:
    rows, keys = torch.atleast_2d(bias).shape[-2:]
    if rows not in (1, len(share), length) or keys not in (1, length):
        raise ValueError(
            f"attention: bias has shape {tuple(bias.shape)}; expected it to broadcast to [B, H, "
            f"{len(share)}, {length}]: this rank's queries, and all keys. See shard(bias, -2)."
        )
    own: Tensor = torch.atleast_2d(bias if rows in (1, len(share)) else share.take(bias, -2))
    return own


def _read_sinks(sinks: Tensor, heads: int) -> Tensor:
    if sinks.shape != (heads,) or not sinks.is_floating_point():
        raise ValueError(
            f"attention: sinks has shape {tuple(sinks.shape)} and dtype {sinks.dtype}; expected "
            f"({heads},) floats, one for each query head."
        )
    return sinks


def describe(x: Tensor, *token_axes: int) -> str:
    """All that ranks must agree on about a tensor: its token count is their own."""
    sizes = ("*" if axis in token_axes else str(size) for axis, size in enumerate(x.shape))
    gradient = " that needs a gradient" * (x.requires_grad and torch.is_grad_enabled())
    return f"{x.dtype} [{', '.join(sizes)}] on {x.device.type}{gradient}"


def attention_terms(inputs: Inputs, options: Options, seed: int | None) -> dict[str, str]:
    q, k, v, bias, sinks = inputs
    axis = token_axis(options.layout)
    return {
        **{name: str(value) for name, value in options._asdict().items()},
        "layout": LAYOUTS[options.layout],
        "q": describe(q, axis),
        "k": describe(k, axis),
        "v": describe(v, axis),
        "bias": "None" if bias is None else describe(bias, bias.dim() - 2),
        "sinks": "None" if sinks is None else describe(sinks),
        "seed": str(seed if options.dropout > 0 else None),
    }

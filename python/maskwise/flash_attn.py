"""The functions of flash-attn 2, for PyTorch tensors of any float dtype, on any device we serve.

Masks are bottom-right, and in ``window_size`` ends are included and a negative side is unbounded.
A query that sees no key gives 0, and a log-sum-exp of +inf.
"""

import functools
import math
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from typing import Any, ParamSpec

from ._base.frameworks import require

require("maskwise.flash_attn", "torch", "torch")

import torch
from torch import Tensor

from ._attention import attention, plan
from ._base.options import read_window_size
from ._masks import Bias, Mask, alibi, ragged, window
from .torch._arguments import check_tensors
from .torch._routing import is_on_gpu, is_usable

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

_Arguments = ParamSpec("_Arguments")
_HAS_ORIGINAL = PathFinder.find_spec("flash_attn") is not None


def _or_original(ours: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """On a GPU that we can't use, flash-attn's function runs if it is installed."""

    @functools.wraps(ours)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Any:
        q = arguments[0] if arguments else options.get("q")
        if isinstance(q, Tensor) and is_on_gpu(q) and not is_usable(q.device, "flash-attn"):
            original = getattr(__import__("flash_attn"), ours.__name__)
            if original is not call:  # A program may have put ours in its place.
                return original(*arguments, **options)
        return ours(*arguments, **options)

    return call if _HAS_ORIGINAL else ours


@_or_original
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on ``[B, L, H, D]``. ``alibi_slopes`` is ``[H]`` or ``[B, H]``."""
    check_tensors(4, q=q, k=k, v=v)
    slopes = _read_slopes(alibi_slopes, q.shape[0], q.shape[2])
    options = _options(q, dropout_p, softmax_scale, softcap, deterministic, return_attn_probs)
    results = attention(
        q, k, v, _band(causal, window_size), bias=_bias(slopes), layout="bshd", **options
    )
    return _with_lse(*results) if return_attn_probs else results


@_or_original
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on ``[T, H, D]``. ``alibi_slopes`` is ``[H]`` or ``[sequences, H]``.

    ``max_seqlen_q`` and ``max_seqlen_k`` size flash-attn's launch, and have no bearing on results.
    """
    if block_table is not None:
        raise ValueError("block_table is given, but maskwise has no paged keys; expected None.")
    check_tensors(3, q=q, k=k, v=v)
    sequences = ragged(cu_seqlens_q, cu_seqlens_k)
    slopes = _read_slopes(alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1])
    options = _options(q, dropout_p, softmax_scale, softcap, deterministic, return_attn_probs)
    band = _band(causal, window_size)
    if slopes is not None and slopes.dim() == 2 and len(slopes) != 1:
        results = _one_by_one(q, k, v, cu_seqlens_q, cu_seqlens_k, band, slopes, options)
    else:
        results = attention(q, k, v, sequences & band, bias=_bias(slopes), layout="thd", **options)
    return _with_lse(*results) if return_attn_probs else results


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on ``[B, L, 3, H, D]``."""
    q, k, v = _unpack(qkv, "qkv", "B, L")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *rest, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values in ``[B, L, 2, H, D]``."""
    k, v = _unpack(kv, "kv", "B, L")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *rest, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on ``[T, 3, H, D]``."""
    q, k, v = _unpack(qkv, "qkv", "T")
    inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*inputs, *rest, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values in ``[T, 2, H, D]``."""
    k, v = _unpack(kv, "kv", "T")
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*inputs, *rest, return_attn_probs)


def _unpack(packed: Tensor, name: str, leading: str) -> Sequence[Tensor]:
    """Views. Their gradients are stacked once, where slices would each fill a whole tensor."""
    check_tensors(leading.count(",") + 4, **{name: packed})
    if packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}; expected [{leading}, {len(name)}, H, D]."
        )
    return packed.unbind(-3)


def _read_slopes(slopes: Tensor | None, batch: int, heads: int) -> Tensor | None:
    if slopes is None:
        return None
    if not (isinstance(slopes, Tensor) and slopes.is_floating_point()):
        kind = getattr(slopes, "dtype", type(slopes).__name__)
        raise TypeError(f"alibi_slopes is of type {kind}; expected a tensor of floats.")
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; expected ({heads},) or "
            f"({batch}, {heads})."
        )
    return slopes.detach()  # They get no gradient in flash-attn either.


def _band(causal: bool, window_size: Sequence[int]) -> Mask:
    left, right = (None if side < 0 else side for side in read_window_size(window_size))
    return window(left, 0 if causal else right, "bottom_right")


def _bias(slopes: Tensor | None) -> Bias | None:
    return None if slopes is None else alibi(slopes, "bottom_right")


def _options(
    q: Tensor, dropout: float, scale: float | None, softcap: float, deterministic: bool, lse: bool
) -> dict[str, Any]:
    if lse and dropout > 0:
        raise ValueError(
            "return_attn_probs with dropout_p above 0 asks for the matrix of probabilities, which "
            "maskwise never stores. Without dropout, it gives the log-sum-exp."
        )
    if deterministic and not (q.is_cpu or torch.are_deterministic_algorithms_enabled()):
        raise ValueError(
            "deterministic is True, which on a GPU maskwise takes from PyTorch's own setting. "
            "Call torch.use_deterministic_algorithms(True)."
        )
    capped = softcap if softcap > 0 else None
    return {"dropout": dropout, "scale": scale, "softcap": capped, "return_lse": lse}


def _one_by_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    band: Mask,
    slopes: Tensor,
    options: dict[str, Any],
) -> Any:
    """The kernels take slopes for each batch row, so sequences with their own are calls apart."""
    cuts, key_cuts = (torch.as_tensor(x).tolist() for x in (offsets, key_offsets))
    plan(ragged(cuts, key_cuts), q, k, layout="thd")  # Checks the offsets.
    nothing = ~window(None, None), None  # For the tokens before and after all sequences.
    scores = [nothing, *((band, _bias(row)) for row in slopes), nothing]
    inputs = zip(_split(q, cuts), _split(k, key_cuts), _split(v, key_cuts), strict=True)
    results = [
        attention(*piece, mask, bias=bias, layout="thd", **options)
        for piece, (mask, bias) in zip(inputs, scores, strict=True)
    ]
    if not options["return_lse"]:
        return torch.cat(results)
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def _split(tokens: Tensor, cuts: list[int]) -> Any:
    return tokens.split([b - a for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True)])


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last is the probabilities, which flash-attn too leaves empty without dropout."""
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)

"""The attention hook: one layer's attention, as Transformers calls for it."""

from typing import Any

import torch
from torch import Tensor, nn

from .._attention import attention
from .._calls.plan import Plan
from .._masks import Mask, causal, dense, documents, ragged, select
from ._documents import from_offsets, from_positions
from ._forward import current_forward
from ._layer_mask import LayerMask

# Arguments that change the result, and that the kernels have no counterpart of.
_REFUSED = {
    "output_attentions": "never forms the attention weights",
    "head_mask": "has no weights to scale by head",
    "block_indices": "takes top-k indices of keys, not of blocks",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes ``[B, H, L, D]`` and returns ``[B, L, H, D]``.

    `s_aux` has a sink logit for each head, and `sinks` one for each query. ``sliding_window`` is
    not read: the mask holds it, and the two differ by one in ModernBERT.
    """
    for name, reason in _REFUSED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(
                f"{type(module).__name__} was given {name}, but maskwise {reason}. For this call, "
                'use model.set_attn_implementation("eager").'
            )
    if query.shape[0] == 1 and key.shape[0] > 1:  # Learned queries, shared by the batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    mask = _mask_of_call(module, query, key, attention_mask, kwargs)
    options: dict[str, Any] = {
        "bias": position_bias,
        "scale": scaling,
        "dropout": dropout,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if sinks is None:
        out = attention(query, key, value, mask, **options)
    else:
        out, lse = attention(query, key, value, mask, return_lse=True, **options)
        out = out * torch.sigmoid(lse[..., None] - sinks).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _mask_of_call(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    given: LayerMask | Tensor | None,
    kwargs: dict[str, Any],
) -> Mask | Plan | None:
    indices = kwargs.get("indices")
    if kwargs.get("cu_seq_lens_q") is not None:
        forward = current_forward(getattr(module, "config", None))
        if forward is not None and not forward.is_served:
            forward.take_documents(query.shape[0], key.shape[2])
    if isinstance(given, LayerMask) and given.tensor is not None:
        given = given.tensor  # The model may have changed it in place.
    if isinstance(given, LayerMask):
        if not given.knows_packing:
            given = _packed(given, kwargs)
        if indices is None:
            return given.for_inputs(query, key)
        mask = given.on_device(query.device)
    else:
        mask = _from_arguments(module, query, key, given, kwargs)
    return mask if indices is None else _both(mask, _selection(indices, query, key))


def _packed(mask: LayerMask, kwargs: dict[str, Any]) -> LayerMask:
    batch, _, queries, keys = mask.shape
    if queries != keys:
        return mask
    offsets, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if offsets is not None:
        return mask.packed(lambda: from_offsets(offsets, batch, queries))
    return mask.packed(lambda: from_positions(positions, mask.request.padding, batch, queries))


def _from_arguments(
    module: nn.Module, query: Tensor, key: Tensor, array: Tensor | None, kwargs: dict[str, Any]
) -> Mask | None:
    """The mask of a call that comes with a user's array, or with nothing."""
    offsets = kwargs.get("cu_seq_lens_q")
    mask = None if offsets is None else _sequences(offsets, kwargs.get("cu_seq_lens_k"), query)
    if array is not None:
        return _both(mask, dense(array[..., : key.shape[2]].to(query.device)))
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if is_causal and query.shape[2] > 1:
        return _both(mask, causal("top_left" if offsets is None else "bottom_right"))
    return mask


def _sequences(offsets: Any, key_offsets: Any, query: Tensor) -> Mask:
    if query.shape[0] == 1:
        return ragged(offsets, key_offsets)
    return documents(from_offsets(offsets, query.shape[0], query.shape[2]))


def _selection(indices: Tensor, query: Tensor, key: Tensor) -> Mask:
    indices = torch.where(indices < key.shape[2], indices, -1)
    if indices.ndim == 3:
        return select(indices[:, None])
    groups = indices.shape[1]
    return select(indices.repeat_interleave(query.shape[1] // groups, 1) if groups > 1 else indices)


def _both(first: Mask | None, second: Mask) -> Mask:
    return second if first is None else first & second

"""The attention hook: one layer's attention, as Transformers calls for it."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import Mask, Plan, attention, causal, dense, documents, ragged, select
from .._masks import map_arrays
from ..torch._routing import reason_to_leave
from ._documents import from_offsets
from ._forward import UnsharedError, current_forward
from ._layer_mask import LayerMask
from ._weights import asks_for_weights, attend_by_weights

# Arguments that change the result, and that the kernels have no counterpart of.
_REFUSED = {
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
) -> tuple[Tensor, Tensor | None]:
    """Takes ``[B, H, L, D]`` and returns ``[B, L, H, D]``, and the weights if they are asked for.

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
    is_tree = isinstance(attention_mask, LayerMask) and attention_mask.request.tree is not None
    if is_tree and (position_bias is not None or kwargs.get("indices") is not None):
        raise UnsharedError("its attention depends on where a token lies in its row")
    given, added, plain = _masks_of_call(module, query, key, attention_mask, kwargs)
    extras = {"softcap": softcap, "s_aux": s_aux, "sinks": sinks, "position_bias": position_bias}
    extras = {name: x for name, x in extras.items() if x is not None}
    gives_weights = asks_for_weights(module, attention_mask, kwargs)
    is_plain = plain is not None and not extras
    is_causal = is_plain and plain is True
    if not gives_weights and reason_to_leave(
        query, key, value, is_plain=is_plain, is_causal=is_causal, dropout=dropout
    ):
        array = None if is_plain else _as_array(given, added, query, key)
        return _leave(module, (query, key, value, array), dropout, scaling, is_causal, extras), None
    if isinstance(given, LayerMask) and added is None:
        mask = given.for_inputs(query, key)
    elif isinstance(given, LayerMask):
        structure = given.on_device(query.device)
        if isinstance(structure, Plan):
            raise ValueError(
                f"attention_mask is a Plan, but maskwise has to join {type(module).__name__}'s "
                "choice of keys to it; expected its Mask."
            )
        mask = _both(structure, added)
    else:
        mask = _both(added, None if given is None else dense(given))
    options: dict[str, Any] = {
        "bias": position_bias,
        "scale": scaling,
        "dropout": dropout,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if gives_weights:
        return attend_by_weights(query, key, value, mask, sinks, options)
    if sinks is None:
        out = attention(query, key, value, mask, **options)
    else:
        out, lse = attention(query, key, value, mask, return_lse=True, **options)
        out = out * torch.sigmoid(lse[..., None] - sinks).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _masks_of_call(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    given: LayerMask | Tensor | None,
    kwargs: dict[str, Any],
) -> tuple[LayerMask | Tensor | None, Mask | None, bool | None]:
    """The model's mask, what the arguments add to it, and SDPA's ``is_causal`` if that says all."""
    offsets, indices = kwargs.get("cu_seq_lens_q"), kwargs.get("indices")
    forward = None if offsets is None else current_forward(getattr(module, "config", None))
    if forward is not None and not forward.is_served:
        forward.take_documents(query.shape[0], key.shape[2])
    if isinstance(given, LayerMask) and given.tensor is not None:
        given = given.tensor  # The model may have changed it in place.
    added = None if indices is None else _selection(indices, query, key)
    if isinstance(given, LayerMask):
        given.check_fit(query, key)
        given = given.packed(kwargs)
        return given, added, given.plain_causality if added is None else None
    if offsets is not None:
        added = _both(_sequences(offsets, kwargs.get("cu_seq_lens_k"), query), added)
    if given is not None:
        return given[..., : key.shape[2]].to(query.device), added, None
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    plain = None if added is not None else False
    if is_causal and query.shape[2] > 1:
        plain = None if added is not None else True
        added = _both(added, causal("top_left" if offsets is None else "bottom_right"))
    return None, added, plain


def _as_array(
    given: LayerMask | Tensor | None, added: Mask | None, query: Tensor, key: Tensor
) -> Tensor:
    """The float mask that eager attention takes."""
    array = given
    if isinstance(array, LayerMask):
        array = array.as_tensor(is_for_model=False).to(query.device)
    zero, lowest = query.new_zeros(1, 1, 1, 1), torch.finfo(query.dtype).min
    if array is not None and not array.is_floating_point():
        array = torch.where(array.bool(), zero, lowest)
    array = zero if array is None else array.to(query.dtype).clamp(min=lowest)
    if added is None:
        return array
    added = map_arrays(added, lambda x: x.cpu() if isinstance(x, Tensor) else x)
    shown = torch.from_numpy(added.to_dense(query.shape[2], key.shape[2]))
    return torch.where(shown.to(query.device), array, lowest)


def _leave(
    module: nn.Module,
    inputs: tuple[Any, ...],
    dropout: float,
    scale: float | None,
    is_causal: bool,
    extras: dict[str, Any],
) -> Tensor:
    """To SDPA, or where that lacks an option, to the model's eager attention."""
    query, key, value, array = inputs
    if any(name != "position_bias" for name in extras):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        out: Tensor = eager(module, *inputs, dropout=dropout, scaling=scale, **extras)[0]
        return out
    array = array + extras["position_bias"].to(array.dtype) if extras else array
    is_grouped = query.shape[1] != key.shape[1]
    out = functional.scaled_dot_product_attention(
        query, key, value, array, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return out.transpose(1, 2).contiguous()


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


def _both(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first & second

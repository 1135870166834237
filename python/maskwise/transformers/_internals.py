"""Transformers' private names, and the forms of its mask functions. Each is looked up when used."""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import masking_utils

NAME = "maskwise"

MaskFunction: TypeAlias = Callable[[Any, Any, Any, Any], Any]

# The mask functions that we can read, and the factories of such, with what their closures hold.
_FORMS = {
    "causal_mask_function": (),
    "bidirectional_mask_function": (),
    "and_masks": ("mask_functions",),
    "or_masks": ("mask_functions",),
    "sliding_window_overlay": ("sliding_window",),
    "sliding_window_bidirectional_overlay": ("sliding_window",),
    "chunked_overlay": ("chunk_size", "left_padding"),
    "blockwise_overlay": ("block_sequence_ids",),
    "packed_sequence_mask_function": ("packed_sequence_mask",),
    "remap_positions_for_packed_sequence": ("mask_function", "position_ids"),
}
_LOOKED_UP = (
    *("apply_rotary_pos_emb", "eager_attention_forward", "repeat_kv", "rotate_half"),
    *("create_bidirectional_mask", "create_bidirectional_sliding_window_mask"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)
_LIBRARIES = ("kernels.", "maskwise.", "peft.", "torch.", "transformers.")
_stock: dict[int, object] = {}


def read_mask_function(function: MaskFunction) -> tuple[str | None, list[Any]]:
    """Its name in `_FORMS` and the values that it holds, or None for one that we don't know."""
    form = _form_of(getattr(function, "__code__", None))
    cells = () if form is None else function.__closure__ or ()
    return form, [cell.cell_contents for cell in cells]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form_of(code: CodeType | None) -> str | None:
    return _forms_by_code().get(code)


@functools.cache
def _forms_by_code() -> dict[CodeType | None, str]:
    """A factory makes all its closures from one code object, which tells them apart."""
    codes = {name: getattr(vars(masking_utils).get(name), "__code__", None) for name in _FORMS}
    return {
        code: name
        for name, outer in codes.items()
        if outer is not None and is_stock(vars(masking_utils)[name])
        for code in (outer, *outer.co_consts)
        if getattr(code, "co_argcount", None) == 4 and code.co_freevars == _FORMS[name]
    }


def implementation(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str | None) -> None:
    """For this configuration alone, and whether or not its model says that it can change."""
    config._attn_implementation_internal = name


def has_eager_only(model_class: Any) -> bool:
    """A model that is made of others declares what those have."""
    if getattr(model_class.config_class, "sub_configs", None):
        return True
    kinds = ("sdpa", "flash_attn", "flash_attn_2", "flex_attn")
    return not any(getattr(model_class, f"_supports_{kind}", False) for kind in kinds)


def checkpoint_function(layer: Any) -> Callable[..., Any] | None:
    is_on = layer.training and getattr(layer, "gradient_checkpointing", False)
    return layer._gradient_checkpointing_func if is_on else None


def is_checkpointing(model: nn.Module) -> bool:
    return model.training and any(vars(x).get("gradient_checkpointing") for x in model.modules())


def collects_outputs(hook: object) -> bool:
    """Transformers leaves hooks of its own, which collect the hidden states that layers return."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def has_adapters_by_row(module: nn.Module) -> bool:
    """During a call, PEFT hands a layer its rows' adapters, tasks or offsets by a hook."""
    hooks = (getattr(hook, "func", hook) for hook in module._forward_pre_hooks.values())
    return any((getattr(hook, "__module__", None) or "").startswith("peft.") for hook in hooks)


def is_stock(function: object) -> bool:
    """Whether it, and all that it wraps, comes from a library whose meaning we know."""
    if id(function) in _stock:
        return True
    scope = getattr(function, "__globals__", None)  # `functools.wraps` copies `__module__`.
    source = getattr(function, "__module__", None) if scope is None else scope.get("__name__")
    inner = getattr(function, "__wrapped__", None)
    is_known = (source or "").startswith(_LIBRARIES)
    if not is_known or not (inner is None or is_stock(inner)):
        return False
    if scope is not None and not hasattr(function, "__self__"):  # It holds no model.
        _stock[id(function)] = function
    return True


def takes_4d_masks(source: str) -> bool:
    """Release by release, the models of more files make their masks by the function that does."""
    scope = vars(sys.modules[source])
    return "create_bidirectional_mask" in scope or "create_causal_mask" in scope


def has_plain_windows(source: str) -> bool:
    """Earlier releases lay functions of their own over a causal mask, to make it bidirectional."""
    return not hasattr(sys.modules[source], "_bidirectional_window_overlay")


@functools.cache
def is_at_least(version: str) -> bool:
    return Version(transformers.__version__).release >= Version(version).release


def attention_functions(source: str, name: str | None) -> list[object]:
    """All by which the models of that file mask and attend under that name. None is a gap."""
    scope, name = vars(sys.modules[source]), name or "eager"
    found = [scope[x] for x in _LOOKED_UP if x in scope]
    if name in scope.get("ALL_ATTENTION_FUNCTIONS", ()):
        found.append(scope["ALL_ATTENTION_FUNCTIONS"][name])
    if name == "sdpa":
        found.append(nn.functional.scaled_dot_product_attention)
    return [*found, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name)]

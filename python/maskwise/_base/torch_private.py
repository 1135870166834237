"""PyTorch's private names, as attributes of this module that are looked up on first use.

A release of PyTorch may drop any of them. That must cost one feature, and never the import.
"""

import warnings
from functools import partial
from pkgutil import resolve_name
from typing import Any

# Each says whether a call must go through our operator, which is slower but always right. So one
# that is missing says yes.
QUESTIONS = {
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "forward_level": "torch.autograd.forward_ad:_current_level",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_in_dispatch_mode": "torch.utils._python_dispatch:_is_in_torch_dispatch_mode",
    "is_legacy_batched": "torch._C:_functorch.is_legacy_batchedtensor",
    "is_tracing": "torch._C:_is_tracing",
}

# By the feature that needs them.
TOOLS = {
    "attention under a compiler or a function transform": {
        "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
        "allow_single_level": "torch._functorch.utils:enable_single_level_autograd_function",
        "BelowAutograd": "torch._C:_AutoDispatchBelowAutograd",
        "keys_after_autograd": "torch._C:_after_autograd_keyset",
        "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
        "set_forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    },
    "planning under a compiler or a function transform": {
        "clear_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
        "restore_transforms": "torch._functorch.pyfunctorch:temporarily_restore_interpreter_stack",
        "disable_modes": "torch.utils._python_dispatch:_disable_current_modes",
        "graph_break": "torch._dynamo:graph_break",
        "is_batched": "torch._C:_functorch.is_batchedtensor",
        "is_fake": "torch._subclasses.fake_tensor:is_fake",
        "is_tracking_gradients": "torch._C:_functorch.is_gradtrackingtensor",
        "level_of": "torch._C:_functorch.maybe_get_level",
        "unwrap": "torch._C:_functorch.get_unwrapped",
    },
    "attention on a GPU": {"current_raw_stream": "torch._C:_cuda_getCurrentRawStream"},
    "a check inside a graph": {
        "assert_async": "torch:_assert_async",
        "is_transformed": "torch._C:_functorch.is_functorch_wrapped_tensor",
    },
    "the fused encoder": {
        "backward_hooks": "torch.nn.modules.module:_global_backward_hooks",
        "backward_pre_hooks": "torch.nn.modules.module:_global_backward_pre_hooks",
        "forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
        "forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
        "function_modes": "torch.overrides:_get_current_function_mode_stack",
    },
    "patch_sdpa": {
        "after_backward": "torch.autograd:Variable._execution_engine.queue_callback",
        "current_graph_task": "torch._C:_current_graph_task_id",
        "current_node": "torch._C:_current_autograd_node",
        "is_overrideable_sdp_enabled": "torch._C:_get_overrideable_sdp_enabled",
        "next_node_number": "torch._C:_autograd._get_sequence_nr",
        "scoped_library": "torch.library:_scoped_library",
        "top_saving_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    },
    "a Transformers model that computes with its mask": {
        "tree_map_only": "torch.utils._pytree:tree_map_only",
        "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    },
}


def __getattr__(name: str) -> Any:
    globals()[name] = _find_question(QUESTIONS[name]) if name in QUESTIONS else _find_tool(name)
    return globals()[name]


def _find_question(path: str) -> Any:
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError):
        warnings.warn(f"maskwise: this PyTorch has no {path}, so calls cost more.", stacklevel=3)
        return lambda *_: True
    module, _, variable = path.partition(":")
    return found if callable(found) else partial(getattr, resolve_name(module), variable)


def _find_tool(name: str) -> Any:
    for feature, paths in TOOLS.items():
        if name in paths:
            try:
                return resolve_name(paths[name])
            except (ImportError, AttributeError) as error:
                raise NotImplementedError(
                    f"maskwise: {feature} needs {paths[name]}, which this PyTorch doesn't have. "
                    "Run: pip install --upgrade maskwise"
                ) from error
    raise AttributeError(name)


def version(tensor: Any) -> int:
    """It counts the tensor's changes in place."""
    return tensor._version  # type: ignore[no-any-return]


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def clear_dispatch_cache(operator: Any) -> None:
    operator._dispatch_cache.clear()


def jagged_axis(tensor: Any) -> int:
    return tensor._ragged_idx  # type: ignore[no-any-return]


def jagged_length_bounds(tensor: Any) -> tuple[int | None, int | None]:
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen

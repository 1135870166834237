"""The `forward` of a model that shares prefixes.

The backbone does the sharing, and returns what it would have. So a head, or a trainer that calls
the backbone itself, needs to know nothing of it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, QuantizedCache, StaticCache
from transformers.loss.loss_utils import ForCausalLMLoss

from ... import Mask, tree
from ...torch._mode import is_eager
from .._documents import is_readable
from .._forward import Forward, UnsharedError, Watch
from .._internals import NAME, implementation, is_checkpointing
from .._structure import warn
from ._batch import Batch
from ._head import Head, SharedLoss
from ._layout import Layout
from ._obstacles import FOR_THE_HEAD, obstacle_in_call, obstacle_in_model
from ._trie import Trie

_LEAST_SAVING = 0.02  # Of the slots. Less would not pay for gathering the results.
_PLAIN_CACHES = (DynamicCache, QuantizedCache, StaticCache)


class SharingHead(Watch):
    def run(self, forward: Forward, **changes: Any) -> Any:
        module = forward.model.get_output_embeddings() if is_eager() else None
        if module is None:
            return super().run(forward)
        has_labels = forward.arguments.get("labels") is not None
        if has_labels and forward.model.loss_function is ForCausalLMLoss:
            forward.model.loss_function = SharedLoss()
        with Head(forward).watching(module):
            return super().run(forward)


class SharingBackbone(Watch):
    def __init__(self, module: nn.Module, *more: Any) -> None:
        super().__init__(module, *more)
        self.given = self.computed = 0
        self._noticed: set[str] = set()

    def run(self, forward: Forward, **changes: Any) -> Any:
        tokens = forward.tokens
        if not is_eager():
            if tokens is not None and tokens.shape[0] > 1 and tokens.shape[1] > 1:
                self._notice("it is being compiled, traced or transformed")
            return super().run(forward)
        if forward.is_in_backbone:  # The model around this one has decided.
            if forward.tree is not None and (obstacle := obstacle_in_model(forward)):
                raise UnsharedError(obstacle)
            return super().run(forward)
        forward.is_in_backbone = True
        if tokens is None:
            self._notice("the call has no input_ids of shape [batch, length]")
            return super().run(forward)
        slots = tokens.shape[0] * tokens.shape[1]
        self.given += slots
        try:
            found = self._merge(forward, tokens)
            if found is not None:
                output = self._run_distinct(forward, *found)
                self.computed += len(found[1].slots)
                return output
        except UnsharedError as error:
            if len(tokens) > 1:
                self._notice(str(error))
        finally:
            forward.tree = None
        self.computed += slots
        return super().run(forward)

    def _merge(self, forward: Forward, tokens: Tensor) -> tuple[Batch, Trie] | None:
        """None if there is nothing to gain."""
        batch, length = tokens.shape[:2]
        is_alone = batch == 1 and forward.arguments.get("attention_mask") is None
        if is_alone or batch == 0 or length < 2:
            return None
        if implementation(forward.config) != NAME and not forward.has_own_attention:
            raise UnsharedError(f"its attention is {implementation(forward.config)!r}")
        if forward.mask is not None:
            raise UnsharedError("its attention_mask is not one number for each token")
        if obstacle := obstacle_in_model(forward) or obstacle_in_call(forward):
            raise UnsharedError(obstacle)
        if not is_readable(tokens):
            raise UnsharedError("its tokens can't be read, on a meta device or in a CUDA graph")
        if forward.cache is not None and type(forward.cache) not in _PLAIN_CACHES:
            raise UnsharedError(f"its cache is a {type(forward.cache).__name__}")
        rows = Batch(forward, _fills_cache(forward))
        trie = rows.merge()
        if advice := rows.advice(trie):
            self._notice(advice)
        is_worth_it = 2 <= len(trie.slots) <= (1 - _LEAST_SAVING) * batch * length
        return (rows, trie) if is_worth_it else None

    def _run_distinct(self, forward: Forward, rows: Batch, trie: Trie) -> Any:
        device = forward.arguments["input_ids"].device
        arrays = {
            "input_ids": rows.ids,
            "attention_mask": rows.real,
            "position_ids": rows.positions,
            "token_type_ids": rows.types,
        }
        place = divmod(trie.slots, rows.ids.shape[1])
        changes: dict[str, Any] = {
            name: torch.from_numpy(x[place][None]).to(device, torch.int64)
            for name, x in arrays.items()
            if x is not None
        }
        for name in set(FOR_THE_HEAD).intersection(forward.arguments):
            changes[name] = 0 if name == "logits_to_keep" else None
        if "labels" in forward.names and forward.arguments.get("labels") is not None:
            changes["labels"] = changes["input_ids"]  # So that a loss of its own would show.
        # The caller's cache may drop old keys, and must stay empty if the call runs again unshared.
        cache, distinct = forward.cache, DynamicCache()
        if _fills_cache(forward):
            cache = DynamicCache(config=forward.config) if cache is None else cache
            changes[_name_of_cache(forward)] = distinct

        forward.tree = tree(trie.parents)
        if rows.prepared is not None:
            changes["attention_mask"] = _along(
                rows.prepared, forward.tree, changes["attention_mask"]
            )
            forward.is_served = True
        output = super().run(forward, **changes)
        if not forward.is_served:
            raise UnsharedError("it makes its masks itself")
        layout = Layout(trie, device)
        output = layout.spread_output(output, {id(distinct): cache})
        if cache is not None:
            layout.fill(cache, distinct)
        if forward.outer is not None and forward.outer.head is not None:
            forward.outer.head.expect(output[0], layout)
        return output

    def _notice(self, reason: str) -> None:
        if is_eager():
            if reason in self._noticed:
                return
            self._noticed.add(reason)
        warn(f"maskwise: {type(self.module).__name__} can't share prefixes, because {reason}.")


def _fills_cache(forward: Forward) -> bool:
    if forward.cache is not None:
        return True
    model, is_wanted = forward.model, forward.arguments.get("use_cache")
    if is_wanted is None:
        is_wanted = getattr(model.config.get_text_config(), "use_cache", False)
    if not is_wanted:
        return False
    return not (torch.is_grad_enabled() and is_checkpointing(model))


def _along(masks: Any, ancestry: Mask, real: Tensor) -> Any:
    if isinstance(masks, dict):
        return {kind: _along(mask, ancestry, real) for kind, mask in masks.items()}
    return masks.along(ancestry, real.bool())


def _name_of_cache(forward: Forward) -> str:
    """Transformers has renamed the argument, and takes both names for a while."""
    names = ("past_key_values", "cache")
    given = [name for name in names if forward.arguments.get(name) is not None]
    return given[0] if given else names["cache" in forward.names]

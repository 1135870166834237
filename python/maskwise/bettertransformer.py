"""A stand-in for Optimum's ``BetterTransformer``."""

import copy
from typing import TypeVar

from .transformers import enable, unfuse  # First, as it says what to install.

# isort: split
from torch import nn
from transformers import PreTrainedConfig

from .transformers._fused._families import Family
from .transformers._fused._switch import describe_model, encoders_in, fuse_encoders
from .transformers._internals import implementation, set_implementation

__all__ = ["BetterTransformer"]

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)

# The model types in which BetterTransformer swapped in PyTorch's attention, in all or in a decoder.
_ATTENTION_ONLY = frozenset(
    (
        *("bark", "bart", "blenderbot", "blip-2", "bloom", "codegen", "gpt2", "gpt_neo"),
        *("gpt_neox", "gptj", "m2m_100", "marian", "opt", "pegasus", "t5"),
    )
)
_BEFORE = "_attention_before_maskwise"


class BetterTransformer:
    """Has the two functions of ``optimum.bettertransformer.BetterTransformer``."""

    @staticmethod
    def transform(model: _ModuleT, keep_original_model: bool = False) -> _ModuleT:
        """Fuses the model's encoders, and gives its decoders our attention, as `enable` does.

        Args:
            keep_original_model: Change and return a copy, and leave `model` as it is.

        Raises:
            ValueError: For a model that BetterTransformer didn't know. It is left as it was.
        """
        swaps_attention = any(config.model_type in _ATTENTION_ONLY for config in _configs(model))
        if not (_encoders(model) or swaps_attention):
            raise ValueError(
                f"transform: {describe_model(model)} is none of the models that BetterTransformer "
                "changed. For faster attention in any model, use maskwise.transformers.enable."
            )
        if keep_original_model:
            model = copy.deepcopy(model)
        fuse_encoders(model, _encoders(model))
        if swaps_attention:
            before = [(config, implementation(config)) for config in _configs(model)]
            vars(enable(model)).setdefault(_BEFORE, before)
        return model

    @staticmethod
    def reverse(model: _ModuleT) -> _ModuleT:
        """Undoes `transform`, in place, and returns the model. Saving doesn't need it."""
        for config, name in vars(unfuse(model)).pop(_BEFORE, ()):
            set_implementation(config, name)
        return model


def _encoders(model: nn.Module) -> list[tuple[nn.Module, Family]]:
    """In T5, BetterTransformer changed only the attention."""
    found = encoders_in(model, "transform")
    return [(encoder, family) for encoder, family in found if family.positions != "own bias"]


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    found = (getattr(module, "config", None) for module in model.modules())
    return [config for config in found if isinstance(config, PreTrainedConfig)]

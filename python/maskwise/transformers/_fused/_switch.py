"""Turns the fused encoder on and off."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from ._families import FAMILIES, Family, family_of
from ._layers import follow, layers_of
from ._methods import FinalNormForward, LayerForward, ModelForward, PositionBias
from ._replacement import Replacement, restore

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def fuse(model: ModuleT) -> ModuleT:
    """Makes every encoder inside `model` skip its padding and run fused, in place, and returns it.

    The model keeps its class, modules and weights. Its states at padding become zeros.

    Raises:
        ValueError: If it has no encoder of a supported family. It is then left as it was.
    """
    encoders = encoders_in(model, "fuse")
    if not encoders:
        raise ValueError(
            f"fuse: {describe_model(model)} has no encoder that can be fused; expected one of "
            f"{', '.join(FAMILIES)}, not set up as a decoder. For faster attention in any model, "
            "use maskwise.transformers.enable."
        )
    changes = [change for encoder, family in encoders for change in _changes(encoder, family)]
    for replacement, module in changes:
        replacement.install(module)
    return model


def unfuse(model: ModuleT) -> ModuleT:
    """Undoes `fuse`, in place, and returns the model. One that isn't fused is left as it is."""
    for module in _modules_of(model, "unfuse"):
        restore(module)
    return model


def encoders_in(model: nn.Module, caller: str) -> list[tuple[nn.Module, Family]]:
    modules = _modules_of(model, caller)
    return [(module, family) for module in modules if (family := family_of(module)) is not None]


def describe_model(model: nn.Module) -> str:
    types = [
        each.config.model_type for each in model.modules() if isinstance(each, PreTrainedModel)
    ]
    return type(model).__name__ + (f" (model type '{types[0]}')" if types else "")


def _modules_of(model: nn.Module, caller: str) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}; expected a Transformers model, or a "
            "module that holds one. For a pipeline, pass its .model."
        )
    return list(model.modules())


def _changes(encoder: nn.Module, family: Family) -> list[tuple[type[Replacement], nn.Module]]:
    changes: list[tuple[type[Replacement], nn.Module]] = [(ModelForward, encoder)]
    try:
        changes += [(LayerForward, layer) for layer in layers_of(encoder, family)]
        if family.final_norm is not None:
            changes.append((FinalNormForward, follow(encoder, family.final_norm)))
        if family.positions == "bias":
            changes.append((PositionBias, follow(encoder, "encoder")))
    except AttributeError as error:
        raise ValueError(
            f"fuse: {describe_model(encoder)} is not laid out as expected: {error}. It has been "
            "rebuilt, or comes from a version of Transformers that maskwise doesn't know."
        ) from None
    return changes

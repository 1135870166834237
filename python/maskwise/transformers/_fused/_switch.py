"""Turns the fused encoder on and off."""

from typing import Literal, TypeVar

import transformers
from torch import nn
from transformers import PreTrainedModel

from .._forward import is_watched, watch
from .._internals import is_at_least
from .._models import models_in
from .._replacement import Replacement, replacements_in, restore
from ._families import FAMILIES, Family, family_of, follow, source_of
from ._layers import layers_of
from ._methods import FinalNormForward, HeadForward, LayerForward, ModelForward, PositionBias, Route
from ._readers import Reads, read_by

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_FASTEST_FIRST = ("int8", "library", "graph", "packed", "unfused")


def fuse(
    model: ModuleT, precision: Literal["int8"] | None = None, *, compute_padding: bool | None = None
) -> ModuleT:
    """Makes every encoder inside `model` skip its padding and run fused, in place, and returns it.

    The model keeps its class, modules and weights.

    Args:
        precision: None computes in the model's dtype. ``"int8"`` runs the linear layers of
            inference on a CPU on a quantised copy of their weights, which the first call makes.
        compute_padding: Whether the states at padding are eager attention's, or zeros, which cost
            nothing. By default they are computed where a head or a wrapper that we know reads them.

    Raises:
        ValueError: If it has no encoder of a supported family. It is then left as it was.
    """
    if precision is not None and not (isinstance(precision, str) and precision == "int8"):
        raise ValueError(f"fuse: precision is {precision!r}; expected None or 'int8'.")
    if compute_padding is not None and not isinstance(compute_padding, bool):
        raise TypeError(f"fuse: compute_padding is {compute_padding!r}; expected a bool or None.")
    encoders = encoders_in(model, "fuse")
    if not encoders:
        raise ValueError(
            f"fuse: {describe_model(model)} has no encoder that can be fused{_obstacle(model)}. "
            "For faster attention in any model, use maskwise.transformers.enable."
        )
    return fuse_encoders(model, encoders, precision, compute_padding)


def fuse_encoders(
    model: ModuleT,
    encoders: list[tuple[nn.Module, Family]],
    precision: str | None = None,
    compute_padding: bool | None = None,
) -> ModuleT:
    changes = [change for encoder, family in encoders for change in _changes(encoder, family)]
    for replacement, module in changes:
        replacement.install(module)
    for encoder, family in encoders:
        wrappers = _wrappers(model, encoder)
        reads = max(map(read_by, wrappers), default=Reads.POOLED)
        reads = Reads.ALL if family.pools_padding else reads
        if compute_padding is not None:
            reads = Reads.ALL if compute_padding else Reads.NONE
        ModelForward.install(encoder, reads, precision)
        for head in set(wrappers).intersection(models_in(model)):
            if head.config is getattr(encoder, "config", head.config):
                HeadForward.install(head)
    return model


def unfuse(model: ModuleT) -> ModuleT:
    """Undoes `fuse`, in place, and returns the model. One that isn't fused is left as it is."""
    for module in _modules_of(model, "unfuse"):
        if not is_watched(module):
            restore(module)
        elif any(isinstance(x, HeadForward | ModelForward) for x in replacements_in(module)):
            restore(module)
            watch(module)  # It stays enabled.
    return model


def is_fused(model: nn.Module) -> bool:
    """Whether `model` holds an encoder that `fuse` has changed."""
    return bool(_fused_in(model, "is_fused"))


def last_route(model: nn.Module) -> Route | None:
    """How the model's fused encoder ran its last call, on any thread, or None if it has had none.

    The result has a ``name``, and a ``reason`` that is None unless something slowed the call. Of
    several encoders' routes, it is the slowest.
    """
    routes = [each.route for each in _fused_in(model, "last_route") if each.route is not None]
    return max(routes, key=lambda route: _FASTEST_FIRST.index(route.name), default=None)


def encoders_in(model: nn.Module, caller: str) -> list[tuple[nn.Module, Family]]:
    """A decoder counts only where it stands alone. Beside an encoder it is there to generate."""
    modules = _modules_of(model, caller)
    found = [(module, family) for module in modules if (family := family_of(module)) is not None]
    return [(module, family) for module, family in found if not family.is_decoder] or found


def describe_model(model: nn.Module) -> str:
    types = [
        each.config.model_type for each in model.modules() if isinstance(each, PreTrainedModel)
    ]
    return type(model).__name__ + (f" (model type '{types[0]}')" if types else "")


def _obstacle(model: nn.Module) -> str:
    for name in (source_of(type(module)).__name__ for module in model.modules()):
        if name in FAMILIES and not is_at_least(since := FAMILIES[name].since):
            return f": {name} needs Transformers {since}, and this is {transformers.__version__}"
        if name in ("DebertaModel", "DebertaV2Model"):
            return ": DeBERTa's scores have two more products, with a vector for each distance"
    return f"; expected one of {', '.join(FAMILIES)}, not set up as a decoder"


def _modules_of(model: nn.Module, caller: str) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}; expected a Transformers model, or a "
            "module that holds one. For a pipeline, pass its .model."
        )
    return list(model.modules())


def _fused_in(model: nn.Module, caller: str) -> list[ModelForward]:
    found = (each for module in _modules_of(model, caller) for each in replacements_in(module))
    return [each for each in found if isinstance(each, ModelForward)]


def _wrappers(model: nn.Module, encoder: nn.Module) -> list[nn.Module]:
    """All the modules that hold the encoder, by any path."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = [name.split(".") for name, module in modules.items() if module is encoder and name]
    return [modules[".".join(path[:depth])] for path in paths for depth in range(len(path))]


def _changes(encoder: nn.Module, family: Family) -> list[tuple[type[Replacement], nn.Module]]:
    changes: list[tuple[type[Replacement], nn.Module]] = []
    try:
        changes += [(LayerForward, layer) for layer in layers_of(encoder, family)]
        if family.final_norm is not None:
            changes.append((FinalNormForward, follow(encoder, family.final_norm)))
        if family.positions == "bias":
            changes.append((PositionBias, follow(encoder, "encoder")))
    except AttributeError as error:
        raise ValueError(
            f"fuse: {describe_model(encoder)} is not laid out as expected: {error}. It has been "
            f"rebuilt, or maskwise can't fuse it in Transformers {transformers.__version__}."
        ) from None
    return changes

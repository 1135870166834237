"""Times an encoder case, once its engines are known to agree."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .cases import OURS, PEAK
from .encoder_peers import PEERS, SDPA, Engines
from .exports import Engine, States
from .table import Row, Settings, race
from .timing import difference, fastest, require_agreement, seconds_per_peak_flop, timed

Batches: TypeAlias = list[tuple[Tensor, Tensor]]

_engines = functools.lru_cache(maxsize=1)(Engines)  # Neighbouring cases share a model.


def rows(
    name: str,
    settings: Settings,
    model: dict[str, Any],
    batches: Sequence[Sequence[int]],
    targets: Sequence[float] = (),
    trains: bool = False,
    device: str = "cpu",
) -> Iterator[Row]:
    """A run takes each batch of texts' lengths in turn. Targets are speed-ups over PEERS."""
    engines = _engines(tuple(model.items()), settings, device)
    inputs = [_batch(lengths, engines.config.vocab_size, device) for lengths in batches]
    contenders: Mapping[str, Any] = (
        {OURS: engines.ours, SDPA: engines.theirs} if trains else engines.for_inference
    )
    present = {peer: engine for peer, engine in contenders.items() if engine is not None}
    with torch.inference_mode():
        states = {peer: engine(*inputs[0])[inputs[0][1].bool()] for peer, engine in present.items()}
    for peer, theirs in states.items():
        require_agreement(name, peer, difference([states[OURS]], [theirs]), states[OURS].dtype)
    run = _training if trains else _inference
    timers = {peer: timed(run(engine, inputs), device) for peer, engine in present.items()}
    probe = (
        {PEAK: seconds_per_peak_flop} if device == "cpu" and engines.is_bert and not trains else {}
    )
    seconds = fastest(timers | probe, settings.seconds)

    has_targets = settings.has_full_targets or device != "cpu"
    target_of = dict(zip(PEERS, targets if has_targets else (), strict=False))
    speed = ""
    if probe:
        rate = _flop([n for lengths in batches for n in lengths], engines.config) / seconds[OURS]
        speed = f"{rate / 1e9:.0f} {rate * seconds[PEAK]:4.0%}"
    stage = "step" if trains else "forward"
    for peer in (peer for peer in PEERS if peer in contenders):
        if peer in present:
            row = race(name, stage, peer, seconds[OURS], seconds[peer], target_of.get(peer))
            yield row._replace(speed=speed if peer == SDPA else "")
        else:
            yield Row(name, stage, peer, None, kernel="pip install onnx onnxruntime openvino")


def _batch(lengths: Sequence[int], vocabulary: int, device: str) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(5, vocabulary, mask.shape).to(device), mask.long().to(device)


def _inference(engine: Engine, batches: Batches) -> Callable[[], object]:
    return torch.inference_mode()(lambda: [engine(*batch) for batch in batches])


def _training(model: States, batches: Batches) -> Callable[[], object]:
    """Both passes, with dropout, and no optimiser."""

    def step() -> None:
        model.train()
        for batch in batches:
            model(*batch)[:, 0].square().mean().backward()
        model.eval().zero_grad()

    return step


def _flop(lengths: list[int], config: Any) -> int:
    width = config.hidden_size
    linears = 2 * sum(lengths) * width * (4 * width + 2 * config.intermediate_size)
    return int(config.num_hidden_layers * (linears + 4 * width * sum(n**2 for n in lengths)))

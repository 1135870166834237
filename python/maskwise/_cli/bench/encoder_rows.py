"""Times an encoder case, once its engines are known to agree."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from ..errors import CommandError
from .encoder_cases import PEERS, SDPA, EncoderCase
from .encoder_peers import OURS, Engine, Engines, States
from .measure import TOLERANCES
from .settings import Settings
from .table import RATIO, Figure, Row, duration
from .timing import fastest, seconds_per_peak_flop, timed

Batches: TypeAlias = list[tuple[Tensor, Tensor]]

_PEAK = "peak"
_engines = functools.lru_cache(maxsize=1)(Engines)  # Neighbouring cases share a model.


def encoder_rows(case: EncoderCase, settings: Settings) -> Iterator[Row]:
    device = case.device
    engines = _engines(case.architecture, settings, device)
    batches = [_batch(lengths, engines.config.vocab_size, device) for lengths in case.batches]
    contenders: Mapping[str, Engine | None] = (
        {OURS: engines.ours, SDPA: engines.theirs} if case.trains else engines.for_inference
    )
    present = {name: engine for name, engine in contenders.items() if engine is not None}
    with torch.inference_mode():
        _compare(case, present, batches)
    if case.trains:
        runs = {OURS: _training(engines.ours, batches), SDPA: _training(engines.theirs, batches)}
    else:
        runs = {name: _inference(engine, batches) for name, engine in present.items()}
    timers = {name: timed(run, device) for name, run in runs.items()}
    shows_speed = device == "cpu" and not case.trains
    seconds = fastest(
        timers | ({_PEAK: seconds_per_peak_flop} if shows_speed else {}), settings.seconds
    )

    targets = case.targets if settings.has_full_targets or device != "cpu" else ()
    target_of = dict(zip(PEERS, targets, strict=False))
    speed = ""
    if shows_speed:
        rate = _flop(case, engines) / seconds[OURS]
        speed = f"{rate / 1e9:.0f} {rate * seconds[_PEAK]:4.0%}"
    for peer in (name for name in PEERS if name in contenders):
        row = functools.partial(Row, case.name, "step" if case.trains else "forward", peer)
        if peer not in present:
            yield row(None, kernel="pip install onnx onnxruntime openvino")
            continue
        figure = Figure(seconds[peer] / seconds[OURS], RATIO, at_least=target_of.get(peer))
        yield row(figure, duration(seconds[OURS]), duration(seconds[peer]), speed)
        speed = ""


def _batch(lengths: tuple[int, ...], vocabulary: int, device: str) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(5, vocabulary, mask.shape).to(device), mask.long().to(device)


def _compare(case: EncoderCase, engines: Mapping[str, Engine], batches: Batches) -> None:
    ids, mask = batches[0]
    results = {name: engine(ids, mask)[mask.bool()] for name, engine in engines.items()}
    ours = results.pop(OURS)
    for name, theirs in results.items():
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error <= TOLERANCES[ours.dtype]:
            raise CommandError(
                f"{case.name}: our results and those of {name} differ by {error:.1e} of their "
                "size, so their times can't be compared."
            )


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


def _flop(case: EncoderCase, engines: Engines) -> int:
    config = engines.config
    width = config.hidden_size
    linears = 2 * case.tokens * width * (4 * width + 2 * config.intermediate_size)
    pairs = sum(length**2 for lengths in case.batches for length in lengths)
    return int(config.num_hidden_layers * (linears + 4 * width * pairs))

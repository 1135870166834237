"""The fused encoder on a GPU, and the logic of its graphs on the CPU."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from encoder_models import (
    MASK,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    encoder_states,
    inputs_for,
    pair,
    text,
)
from maskwise.transformers._fused import _call, _graphs, _packing

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class _FrozenRecorder:
    """Like a CUDA graph, it replays the operations that it saw, on the memory that it saw."""

    def __init__(self, device):
        pass

    def record(self, work):
        graph = make_fx(work)()
        for name, tensor in [*graph.named_parameters(), *graph.named_buffers()]:
            vars(graph)[name] = tensor.detach()
        return graph

    def turn(self):
        return contextlib.nullcontext()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def recorded(device, monkeypatch):
    """Gives the size of each graph that gets recorded."""
    if device == "cpu":
        monkeypatch.setattr(_graphs, "Recorder", _FrozenRecorder)
        monkeypatch.setattr(_graphs, "suits", lambda tokens: True)
        monkeypatch.setattr(_call.Call, "_fits_the_library", lambda *_: False)
        # A GPU plans inside the graph. Here only attention's own planning is recorded.
        monkeypatch.setattr(_packing, "plan", lambda mask, *_, layout: mask)
    sizes, record = [], _graphs._record

    def spy(recorder, stack, like, size):
        sizes.append(size)
        return record(recorder, stack, like, size)

    monkeypatch.setattr(_graphs, "_record", spy)
    with torch.no_grad():
        yield sizes


def _pair(device, model_type="bert"):
    return [model.to(device) for model in pair(model_type)]


def _on(device, inputs):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _batch(device, *lengths):
    return _on(device, text(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]))


def test_batches_share_a_graph_for_each_size(device, recorded):
    eager, fused = _pair(device)
    for lengths in [(16,), (3,), (5, 0, 9), (17,), (4, 4, 4, 4), (30, 2), (60,), (1,) * 16]:
        assert_same_states(fused, eager, _batch(device, *lengths))
    assert recorded == [16, 32, 64]


def test_a_large_batch_needs_no_graph(device, recorded):
    eager, fused = _pair(device)
    assert_same_states(fused, eager, _batch(device, *[60] * 35))
    assert recorded == []


def test_a_result_outlives_the_next_call_and_nan_does_not(device, recorded):
    eager, fused = _pair(device)
    first = fused(**_batch(device, 9))[0]
    fused(inputs_embeds=torch.full((1, 15, 32), torch.nan, device=device))
    assert_close(first, assert_same_states(fused, eager, _batch(device, 9)))
    assert recorded == [16]


def test_a_graph_sees_new_values_and_is_dropped_when_a_weight_moves(device, recorded):
    eager, fused = _pair(device)
    changes = [
        (lambda linear: None, 1),
        (lambda linear: linear.weight.data.mul_(2), 1),
        (lambda linear: setattr(linear.weight, "data", linear.weight.data * 2), 2),
        (lambda linear: setattr(linear.weight, "data", linear.weight.data.T), 3),
        (lambda linear: setattr(linear, "bias", nn.Parameter(linear.bias + 1)), 4),
    ]
    for change, graphs in changes:
        for model in (eager, fused):
            change(model.encoder.layer[1].intermediate.dense)
        assert_same_states(fused, eager, _batch(device, 7, 2))
        assert len(recorded) == graphs


def test_modes_and_copies(device, recorded):
    eager, fused = _pair(device)
    with torch.inference_mode():
        assert_same_states(fused, eager, _batch(device, 7))
    assert_same_states(fused, eager, _batch(device, 8))
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_states(twin, eager, _batch(device, 7))
    assert recorded == [16] * 3


def test_a_graph_under_autocast_sees_new_values(device, recorded):
    eager, fused = _pair(device)
    assert_same_states(fused, eager, _batch(device, 7))
    for _ in range(2):
        with torch.autocast(device, torch.float16):
            assert_same_states(fused, eager, _batch(device, 7), tolerance=1e-2)
        for model in (eager, fused):
            model.encoder.layer[1].output.dense.weight.neg_()
    assert recorded == [16, 16]


def test_packed_documents_run_in_a_graph(device, recorded):
    eager, fused = _pair(device)
    ids = _batch(device, 12)["input_ids"]
    got = fused(ids, position_ids=torch.arange(4, device=device).repeat(1, 3))[0]
    assert_close(got.view(3, 4, -1), eager(ids.view(3, 4))[0])
    assert recorded == [16]


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["bert", "mbart", "mpnet", "roformer", "vit", "wav2vec2"])
def test_families_on_a_gpu(model_type):
    eager, fused = _pair("cuda", model_type)
    inputs, real = inputs_for(model_type)
    inputs = _on("cuda", inputs)
    with torch.backends.cudnn.flags(allow_tf32=False):
        with torch.no_grad():
            assert_same_states(fused, eager, inputs, real, 1e-4)
        assert_same_gradients(fused.train(), eager.train(), inputs, real)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_short_floats_on_a_gpu_and_another_stream(dtype):
    eager, fused = (model.to("cuda", dtype) for model in pair("bert"))
    inputs = _on("cuda", text())
    plain, first = (encoder_states(model(**inputs)) for model in (eager, fused))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        second = encoder_states(fused(**inputs))
    torch.cuda.synchronize()
    assert torch.equal(first, second)
    exact = encoder_states(eager.double()(**inputs))
    assert (first - exact)[MASK.bool()].norm() <= 2 * (plain - exact)[MASK.bool()].norm()

"""Moves the tests' calls to a real GPU, or to the emulated one, whose memory is the host's."""

import importlib.util
import sys

import torch

chosen = None  # "cuda", or the path of an extension module with the emulator in it.
device = None  # Where the running test's tensors go, if it runs on a GPU.


def choose(option):
    global chosen
    chosen = option
    if option not in (None, "cuda"):
        spec = importlib.util.spec_from_file_location("maskwise._core", option)
        sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(core)
        importlib.import_module("maskwise")._core = core


def use(monkeypatch):
    # The last GPU, so that a machine with several shows whatever assumes the first.
    place = f"cuda:{torch.cuda.device_count() - 1}" if chosen == "cuda" else "cpu"
    monkeypatch.setattr(sys.modules[__name__], "device", torch.device(place))
    if chosen != "cuda":
        _pass_tensors_as_on_a_gpu(monkeypatch)
    return device


def _pass_tensors_as_on_a_gpu(monkeypatch):
    from maskwise._base import arrays, threads, torch_private

    for index, name in enumerate(arrays.DTYPES):
        monkeypatch.setitem(arrays._codes, getattr(torch, name), index + arrays.GPU_STEP)
    monkeypatch.setattr(threads, "torch_threads", lambda: threads.torch_gpu(0, "cpu"))
    monkeypatch.setitem(vars(torch_private), "current_raw_stream", lambda index: 0)


def moved(value):
    """A tensor's copy on the test's GPU, with its strides; anything else as it is."""
    if device is None or not torch.is_tensor(value):
        return value
    if value.layout != torch.strided or value.numel() == 0:
        return value.to(device)
    reach = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    size = value.storage_offset() + reach + 1
    if size < 2**24:
        memory = value.as_strided([size], [1], 0).to(device, copy=True)
    else:  # The gigabytes between a spread-out tensor's entries stay untouched.
        memory = torch.empty(size, dtype=value.dtype, device=device)
        memory.as_strided(value.shape, value.stride(), value.storage_offset()).copy_(value)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())

"""One call to attention as a value: making it, running it, and checking it against the oracle."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import maskwise as mw
from gpus import moved
from mask_specs import Spec
from maskwise._masks import map_arrays
from oracle import Oracle, sum_type

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LAYOUTS = ("bhsd", "bshd", "sbhd", "thd")


@dataclass(repr=False)
class Call:
    """Tensors have the axes [B, H, L, D] whatever the layout, and any strides."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out_gradient: torch.Tensor
    mask: Spec | None = None
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    lse_gradient: torch.Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    layout: str = "bhsd"
    threads: int = 2
    planned: bool = False
    return_lse: bool = True
    formula: Callable | None = None
    """Makes the bias that the product gets from `bias`. The oracle doesn't know of it."""

    @property
    def shape(self):
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def dtype(self):
        return self.q.dtype

    @property
    def group(self):
        return self.q.shape[1] // max(self.k.shape[1], 1)

    def differentiable(self):
        named = {name: getattr(self, name) for name in ("q", "k", "v", "bias", "sinks")}
        return {name: x for name, x in named.items() if x is not None}

    def __repr__(self):
        def text(x):
            return f"<{x.dtype} {tuple(x.shape)} by {x.stride()}>" if torch.is_tensor(x) else x

        return f"Call({', '.join(f'{name}={text(x)}' for name, x in vars(self).items())})"

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would otherwise print every tensor's entries."""
        printer.text(repr(self))


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def make_call(shape, mask=None, *, dtype=torch.float32, key_heads=None, value_size=None, **fields):
    """Random inputs for `shape`, which is (B, H, Lq, Lk, D). `fields` are those of Call."""
    batch, heads, queries, keys, size = shape
    key_heads = heads if key_heads is None else key_heads
    value_size = size if value_size is None else value_size
    tensors = {
        "q": normal(batch, heads, queries, size, dtype=dtype, seed=1),
        "k": normal(batch, key_heads, keys, size, dtype=dtype, seed=2),
        "v": normal(batch, key_heads, keys, value_size, dtype=dtype, seed=3),
        "out_gradient": normal(batch, heads, queries, value_size, dtype=dtype, seed=4),
    }
    return Call(mask=mask, **(tensors | fields))


def check(call):
    """Runs both passes, compares everything with the oracle, and returns the results."""
    results = run(call)
    with threads(1):
        Oracle(call).check(results)
    return results


def run(call):
    """The product's results by the oracle's names, with the axes [B, H, L, D]."""
    leaves = {name: moved(x.detach()).requires_grad_() for name, x in call.differentiable().items()}
    with threads(call.threads):
        results = _forward(call, leaves)
        outputs, upstream = [results["out"]], [call.out_gradient]
        if call.lse_gradient is not None:
            outputs, upstream = [*outputs, results["lse"]], [*upstream, call.lse_gradient]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), [*map(moved, upstream)])
    assert results["out"].dtype == call.dtype
    assert not call.return_lse or results["lse"].dtype == sum_type(call.dtype)
    results |= {"d" + name: x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach().cpu() for name, x in results.items()}


def run_forward(call):
    with threads(call.threads):
        return {name: x.cpu() for name, x in _forward(call, _inputs(call)).items()}


def run_numpy(call, prepare=lambda array: array):
    """The forward pass on NumPy arrays, each of which goes through `prepare`. Returns tensors."""
    arrays = {name: prepare(to_numpy(x)) for name, x in call.differentiable().items()}
    results = _forward(call, arrays)
    assert all(type(x) is np.ndarray for x in results.values())
    assert results["out"].dtype == to_numpy(call.q).dtype
    return {name: torch.tensor(x.astype(np.float64)) for name, x in results.items()}


def explain(call):
    return mw.explain(**_arguments(call, _inputs(call)))


def path(call):
    """Which kernels run: "tiled", "sparse" or "tiled+sparse"."""
    return explain(call).kernel.split()[-1]


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert to_numpy(first[name]).tobytes() == to_numpy(second[name]).tobytes(), name


def to_numpy(tensor):
    """Keeps the strides."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _inputs(call):
    return {name: moved(x) for name, x in call.differentiable().items()}


def _arguments(call, arrays):
    arguments = {name: getattr(call, name) for name in ("scale", "softcap", "dropout", "seed")}
    arguments |= arrays | {name: _to_layout(arrays[name], call.layout) for name in "qkv"}
    if call.formula is not None:
        arguments["bias"] = call.formula(arguments.get("bias"))
    mask = None if call.mask is None else call.mask.build()
    if isinstance(mask, mw.Mask) and torch.is_tensor(arrays["q"]):
        mask = map_arrays(mask, moved)
    if call.planned:
        mask = mw.plan(mask, arguments["q"], arguments["k"], layout=call.layout)
    return arguments | {"mask": mask, "layout": call.layout, "return_lse": call.return_lse}


def _forward(call, arrays):
    results = mw.attention(**_arguments(call, arrays))
    if not call.return_lse:
        return {"out": _from_layout(results, call.layout)}
    out, lse = results
    return {
        "out": _from_layout(out, call.layout),
        "lse": lse[None] if call.layout == "thd" else lse,
    }


def _to_layout(x, layout):
    return x[0].swapaxes(0, 1) if layout == "thd" else _permute(x, "bhsd", layout)


def _from_layout(x, layout):
    return x.swapaxes(0, 1)[None] if layout == "thd" else _permute(x, layout, "bhsd")


def _permute(x, source, target):
    axes = [source.index(axis) for axis in target]
    return x.permute(axes) if torch.is_tensor(x) else x.transpose(axes)

"""Runs packed attention on an installed maskwise. Its arguments name the installed frameworks."""

import importlib
import sys

import numpy as np

import maskwise as mw

LENGTHS = (70, 3, 200, 27)
IDS = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
MASK = mw.documents(IDS) & mw.causal()
VISIBLE = np.tril(IDS[:, None] == IDS)
Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 2, len(IDS), 32), np.float32)
WEIGHTS = np.exp(Q.astype(np.float64) @ K.swapaxes(2, 3) / 32**0.5) * VISIBLE
WEIGHTS /= WEIGHTS.sum(-1, keepdims=True)
V_GRADIENT = np.broadcast_to(WEIGHTS.sum(2)[..., None], V.shape)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=2e-5)


def with_torch():
    import torch

    q, k, v = (torch.tensor(x, requires_grad=True) for x in (Q, K, V))
    out = mw.attention(q, k, v, MASK)
    out.sum().backward()
    close(out.detach(), WEIGHTS @ V)
    close(v.grad, V_GRADIENT)


def with_jax():
    import jax

    total = jax.jit(jax.grad(lambda v: mw.attention(Q, K, v, MASK).sum()))
    close(total(V), V_GRADIENT)


def with_transformers():
    import torch
    from transformers import AutoConfig, AutoModel

    from maskwise.transformers import enable, fuse

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    documents = torch.arange(3, 15).split([5, 7])
    positions = torch.cat([torch.arange(len(x)) for x in documents])[None]
    for kind, switch in (("llama", enable), ("bert", enable), ("bert", fuse)):
        model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).eval()
        with torch.no_grad():
            apart = torch.cat([model(x[None])[0] for x in documents], 1)
            close(switch(model)(torch.cat(documents)[None], position_ids=positions)[0], apart)


def names_its_extra(framework):
    try:
        importlib.import_module(f"maskwise.{framework}")
    except ImportError as error:
        return f"maskwise[{framework}]" in str(error)
    return False


assert "site-packages" in mw.__file__, mw.__file__
close(mw.attention(Q, K, V, MASK), WEIGHTS @ V)
for name, job in (("torch", with_torch), ("transformers", with_transformers), ("jax", with_jax)):
    if name in sys.argv[1:]:
        job()
    else:
        assert names_its_extra(name), name
print(
    "Packed attention is right on", mw.explain(Q, K, V, MASK).kernel, "with", "numpy", *sys.argv[1:]
)

"""Writes the files in `0.1.0/`, and says what the tests compute from them.

Run it with the release installed, and never with later code: the files stand for what users have
stored. Each stored object that a framework must read comes with one that maskwise had no part in,
which tells a change in the framework from a change in maskwise.
"""

import enum
import importlib
import inspect
import io
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import maskwise as mw
from maskwise.flash_attn import flash_attn_func

FOLDER = Path(__file__).parent / "0.1.0"
MODULES = (
    "",
    ".bettertransformer",
    ".distributed",
    ".flash_attn",
    ".jax",
    ".torch",
    ".transformers",
)
LENGTH = 6
TOKENS = torch.tensor([[5, 6, 7, 8, 9, 4], [9, 8, 7, 1, 1, 1]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS != 1).long()}
PACKED = {"input_ids": TOKENS[:1], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])}


def read(name):
    return lzma.decompress((FOLDER / f"{name}.xz").read_bytes())


def write(name, content):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(content))


def interface():
    """Each public name, and for those that can be called, their parameters."""
    found = {}
    for module in (importlib.import_module("maskwise" + name) for name in MODULES):
        for name in module.__all__:
            found |= _members(f"{module.__name__}.{name}", getattr(module, name))
    cp = importlib.import_module("maskwise.distributed").ContextParallel(None, 4)
    found |= _members("ContextParallel.explain()", type(cp.explain(2)), is_made_by_users=False)
    with importlib.import_module("maskwise.torch").patch_sdpa() as patch:
        found |= dict.fromkeys(f"patch_sdpa().{x}" for x in dir(patch) if not x.startswith("_"))
    return found


def _members(name, value, is_made_by_users=True):
    if not isinstance(value, type):
        return {name: _parameters(value) if inspect.isfunction(value) else None}
    is_made_by_users &= value not in (mw.Mask, mw.Plan, mw.Explanation, mw.MaskType)
    found = {name: _parameters(value) if is_made_by_users else None}
    names = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
    if issubclass(value, enum.Enum):
        names |= set(vars(value))
    for member in sorted(names):
        is_special = member in (
            "__call__",
            "__and__",
            "__rand__",
            "__or__",
            "__ror__",
            "__invert__",
        )
        if is_special or not member.startswith("_"):
            found |= _members(f"{name}.{member}", inspect.unwrap(getattr(value, member, None)))
    return found


def _parameters(function):
    return [
        f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}")
        for x in inspect.signature(function).parameters.values()
    ]


def inputs():
    """q, k and v, by a formula, since generators may change."""
    return np.sin(np.arange(3 * 2 * 2 * LENGTH * 4) ** 1.5).reshape(3, 2, 2, LENGTH, 4)


def every_other(b, h, i, j):
    return (i + j) % 2 == 0


def masks():
    i, j = np.indices((LENGTH, LENGTH))
    shown = (i * j + i) % 3 != 1
    return {
        "causal": mw.causal(),
        "window": mw.window(1, 2, "bottom_right"),
        "prefix": mw.prefix(2),
        "padding": mw.padding([6, 3], [5, 4]),
        "documents": mw.documents(torch.tensor([0, 0, 1, -1, 1, 2])),
        "ragged": mw.ragged([0, 3, 6], [0, 2, 6], lengths=[2, 3], key_lengths=[2, 3]),
        "dense": mw.dense(shown),
        "floats": mw.dense(torch.tensor(np.where(shown, i - j, -np.inf))),
        "select": mw.select(np.stack([i[:, 0] // 2, 3 - i[:, 0]], 1)),
        "joined": mw.ragged([0, 4, 6]) & (mw.window(1, 0) | ~mw.prefix([3, 1])) & mw.causal(),
        "mask type": mw.from_mask_type("padding_causal", mw.padding([4, 6]), (2, 0)),
        # No operator takes these.
        "predicate": mw.predicate(every_other),
        "sparse matrix": mw.dense(scipy.sparse.csr_matrix(shown)),
        "sparse tensor": mw.dense(torch.tensor(shown).to_sparse()),
    }


class Attention(torch.nn.Module):
    """Every kind of mask that an operator takes, and every option."""

    def __init__(self):
        super().__init__()
        self.masks = list(masks().values())[:-3]

    def forward(self, q, k, v):
        bias, sinks = k[0, :, :, :1].mT, v[0, 0, :2, 0]
        options = {"scale": 0.3, "softcap": 2.0, "dropout": 0.25, "seed": 7, "return_lse": True}
        out, lse = mw.attention(q, k, v, bias=bias, sinks=sinks, **options)
        tokens_first = [x.transpose(1, 2) for x in (q, k, v)]
        alibi = flash_attn_func(*tokens_first, causal=True, alibi_slopes=sinks.abs())
        masked = [mw.attention(q, k, v, mask) for mask in self.masks]
        return torch.stack([out + lse[..., None], alibi.transpose(1, 2), *masked])


def models():
    """Between them they hold every kind of object that maskwise leaves in a model."""
    import transformers

    from maskwise.bettertransformer import BetterTransformer
    from maskwise.transformers import enable, fuse

    def build(model_type, **more):
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=10, max_position_embeddings=10, **sizes, **more
        )
        config.initializer_range = config.init_std = 0.3
        return transformers.AutoModel.from_config(config).eval()

    bart = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1}
    bart["decoder_attention_heads"] = 2
    for name, change, model in (
        ("fused bert", fuse, build("bert", intermediate_size=8)),
        ("fused mpnet", fuse, build("mpnet", intermediate_size=8)),
        ("transformed mbart", BetterTransformer.transform, build("mbart", **bart)),
        ("enabled llama", enable, build("llama", intermediate_size=8, num_key_value_heads=2)),
    ):
        yield name, pickle.dumps(model), change(model)


def run_model(name, model):
    """The states of the real tokens."""
    with torch.no_grad():
        if name == "enabled llama":
            return model(**PACKED).last_hidden_state.numpy()
        return model(**PADDED).last_hidden_state[TOKENS != 1].numpy()


def _exported(module, arguments):
    program, file = torch.export.export(module, arguments), io.BytesIO()
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's folders.
    torch.export.save(program, file)
    return file.getvalue()


def main():
    FOLDER.mkdir(exist_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in interface().items()]
    (FOLDER / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    results = {name: mw.attention(*inputs(), mask) for name, mask in masks().items()}
    pickles = {name: pickle.dumps(mask) for name, mask in masks().items()}
    pickles["MaskType"] = pickle.dumps(mw.MaskType.PADDING_CAUSAL)
    for name, plain, model in models():
        results[name] = run_model(name, model)
        pickles[name], pickles[f"plain {name}"] = pickle.dumps(model), plain
    write("pickles", pickle.dumps(pickles))

    tensors = tuple(map(torch.tensor, inputs()))
    results["program"] = Attention()(*tensors).numpy()
    write("program.pt2", _exported(Attention(), tensors))
    write("plain.pt2", _exported(torch.nn.Tanh(), tensors[:1]))
    np.savez_compressed(FOLDER / "results.npz", **results)


if __name__ == "__main__":
    importlib.import_module("release_files").main()  # So that pickles name this module.

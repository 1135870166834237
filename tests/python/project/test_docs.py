"""The manual's Python runs, page by page, its links lead somewhere, and its site builds."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hub import skip_without
from processes import run_script
from release_files import MODULES

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# What each page leaves to its reader, and what must hold after it.
TENSORS = """
import torch, maskwise as mw
q, k, v = (torch.randn(1, 2, 64, 8, requires_grad=True) for _ in range(3))
ids, length = torch.arange(64) // 20, 64
"""
CONTEXTS = {
    "pytorch.md": (
        TENSORS
        + """
from types import SimpleNamespace
attn_mask = batch = torch.rand(64, 64) < 0.5
def model(mask):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    return SimpleNamespace(loss=out.sum())
torch.compile = __import__("functools").partial(torch.compile, backend="aot_eager")
""",
        "assert patch.calls == 1 and out.shape == q.shape",
    ),
    "transformers.md": (
        """
import os, tempfile
from types import SimpleNamespace
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
folder = tempfile.TemporaryDirectory()
os.chdir(name := folder.name)
sizes = dict(vocab_size=9, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
LlamaForCausalLM(LlamaConfig(intermediate_size=8, **sizes)).save_pretrained(name)
tokenizer = SimpleNamespace(pad_token_id=0, cls_token_id=None, mask_token_id=None)
tokenized = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
""",
        "assert trainer.train().training_loss > 0",
    ),
    "sharing.md": (
        """
import os, tempfile, datasets, tokenizers, trl, transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
folder = tempfile.TemporaryDirectory()
os.chdir(name := folder.name)
sizes = dict(vocab_size=6, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
config = transformers.LlamaConfig(intermediate_size=8, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(name)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("PBEabc", range(6)))))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="P", eos_token="E")
tokenizer.save_pretrained(name)
question, answers = "a b a", [" b", " c c"]
pairs = datasets.Dataset.from_list([dict(prompt=question, chosen=" b", rejected=" c c")])
prompts = pairs.select_columns("prompt")
texts = prompts.rename_column("prompt", "text")
options = dict(max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
def reward(completions, **others):
    return [float(len(text)) for text in completions]
""",
        "assert token_counts(scorer).saved > 0 and token_counts(trainer.model).saved > 0",
    ),
    "bettertransformer.md": (
        """
from transformers import BertConfig, BertModel
given = model = BertModel(BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1))
""",
        "assert model is given",
    ),
    "encoder.md": ("", "assert embeddings.shape == (2, 384)"),
    "tutorial.md": ("", "assert patch.calls == 1 and token_counts(model).saved > 40"),
    "recipes.md": ("", "assert best == passages[1] and mixed.isfinite().all()"),
    "jax.md": (
        """
import flax.linen, jax, numpy as np
q = k = v = jax.numpy.ones((1, 64, 2, 8))
ids, key, x = np.arange(64) // 20, jax.random.key(0), jax.numpy.ones((1, 64, 16))
weights = flax.linen.MultiHeadDotProductAttention(8).init(key, x)
""",
        "assert layer(q[0], k[0], v[0], np.array([0, 9, 64]), key).any() and y.shape == x.shape",
    ),
    "other-libraries.md": (
        TENSORS
        + "q = k = v = torch.ones(64, 2, 8); offsets, lengths, seed = [0, 9, 64], [5, 50], 1",
        "assert out[:5].any() and not out[5:9].any()",
    ),
    "distributed.md": (
        TENSORS
        + """
import os
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
""",
        "assert whole.shape == (1, 2, 64, 8); dist.destroy_process_group()",
    ),
}


def _code(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(_code, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page):
    for model in re.findall(r'\("([\w-]+/[\w-]+)"', "".join(_code(page))):
        skip_without(model)
    before, after = CONTEXTS.get(page.name, ("", ""))
    assert run_script(before, *_code(page), after, "print('the end')").endswith("the end")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_site_has_every_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    reference = (tmp_path / "api" / "index.html").read_text(encoding="utf-8")
    for module in (importlib.import_module("maskwise" + name) for name in MODULES):
        for name in module.__all__:
            assert f'id="{module.__name__}.{name}"' in reference

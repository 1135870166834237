"""A private name that PyTorch drops costs its own feature, and nothing else."""

import pkgutil

import pytest
import torch
from torch.testing import assert_close

import maskwise as mw
from calls import normal
from maskwise._base import torch_private
from maskwise.torch import patch_sdpa
from processes import run_script

TOOLS = {name: feature for feature, paths in torch_private.TOOLS.items() for name in paths}


@pytest.fixture
def drop(monkeypatch):
    def drop(name):
        table = torch_private.TOOLS[TOOLS[name]] if name in TOOLS else torch_private.QUESTIONS
        monkeypatch.setitem(table, name, "torch._C:_gone")
        monkeypatch.setitem(vars(torch_private), name, None)  # So that the undo forgets it.
        del vars(torch_private)[name]

    return drop


def assert_eager_calls_are_right():
    x = normal(1, 2, 6, 4).double().requires_grad_()
    out = mw.attention(x, x, x, mw.causal())
    wanted = (x @ x.mT / 2 + torch.full((6, 6), -torch.inf).triu(1)).softmax(-1) @ x
    assert_close(*[(y, *torch.autograd.grad(y.square().sum(), x)) for y in (out, wanted)])


def test_this_pytorch_has_them_all():
    for paths in (torch_private.QUESTIONS, *torch_private.TOOLS.values()):
        for path in paths.values():
            if torch.version.cuda or "_cuda_" not in path:
                pkgutil.resolve_name(path)


def test_importing_looks_none_up():
    script = """
        import maskwise.distributed, maskwise.flash_attn, maskwise.torch
        from maskwise._base import torch_private as names
        print(set(vars(names)) & set(names.QUESTIONS).union(*names.TOOLS.values()))
    """
    assert run_script(script) == "set()"


@pytest.mark.parametrize("name", torch_private.QUESTIONS)
def test_a_missing_question_costs_only_time(name, drop):
    drop(name)
    with pytest.warns(UserWarning, match="this PyTorch has no torch._C:_gone"):
        assert_eager_calls_are_right()


@pytest.mark.parametrize("name", TOOLS)
def test_a_missing_tool_leaves_eager_calls_alone(name, drop):
    drop(name)
    assert_eager_calls_are_right()
    with pytest.raises(NotImplementedError, match=f"{TOOLS[name]} needs torch._C:_gone"):
        getattr(torch_private, name)


def test_features_fail_apart(drop):
    x = normal(2, 1, 2, 6, 4)
    drop("scoped_library")
    drop("disable_modes")
    with pytest.raises(NotImplementedError, match="patch_sdpa needs"):
        patch_sdpa()
    with pytest.raises(NotImplementedError, match="planning under a compiler"):
        torch.vmap(lambda x: mw.attention(x, x, x, mw.plan(mw.causal(), x, x)))(x)
    assert_close(torch.vmap(mw.attention)(x, x, x)[1], mw.attention(x[1], x[1], x[1]))

"""On a GPU, the drop-ins leave plain calls to PyTorch, and all calls if we can't use that GPU.

The CPU plays the GPU here, with PyTorch's own verdict on its fused CPU kernel.
"""

import importlib.util
import sys
import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import maskwise as mw
from calls import normal
from maskwise.torch import _routing, _sdpa, patch_sdpa
from maskwise.torch import scaled_dot_product_attention as drop_in

Q, K, V = (normal(2, heads, 6, 8, dtype=torch.float32, seed=n) for n, heads in enumerate((4, 2, 2)))
PADDED = torch.arange(6)[None] < 5


def has_fused_cpu_kernel(call):
    choice = torch._fused_sdp_choice(
        call.query, call.key, call.value, None, call.dropout, enable_gqa=call.enable_gqa
    )
    return choice == SDPBackend.FLASH_ATTENTION.value


@pytest.fixture
def served(monkeypatch):
    """Lists the calls that reach our kernels."""
    calls, serve = [], _sdpa.serve
    monkeypatch.setattr(_sdpa, "serve", lambda *x, **y: calls.append(x) or serve(*x, **y))
    monkeypatch.setattr(_routing, "GPU", "cpu")
    monkeypatch.setattr(_routing, "_said", set())
    monkeypatch.setattr(_routing, "_obstacle", lambda device: "")
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", has_fused_cpu_kernel)
    return calls


@pytest.mark.parametrize(
    ("queries", "options", "is_ours"),
    [
        (6, {}, False),
        (6, {"is_causal": True}, False),
        (1, {}, False),
        (3, {"attn_mask": mw.causal()}, False),
        (1, {"attn_mask": mw.causal("bottom_right")}, False),
        (6, {"attn_mask": mw.causal("bottom_right")}, False),
        (3, {"attn_mask": causal_upper_left(3, 6)}, False),
        (3, {"attn_mask": causal_lower_right(3, 6)}, False),
        (3, {"attn_mask": mw.causal("bottom_right")}, True),
        (3, {"attn_mask": causal_lower_right(3, 6), "is_causal": True}, True),
        (6, {"is_causal": True, "scale": -1}, True),
        (6, {"attn_mask": PADDED}, True),
        (6, {"attn_mask": mw.window(2, 0)}, True),
        (6, {"attn_mask": mw.ragged([0, 2, 6]), "is_causal": True}, True),
        (6, {"attn_mask": mw.causal() & mw.padding([4, 6])}, True),
    ],
)
def test_only_calls_with_work_to_skip_are_ours(served, queries, options, is_ours):
    call = Q[:, :, :queries], K, V
    out = drop_in(*call, enable_gqa=True, **options)
    assert len(served) == is_ours
    assert_close(out, _sdpa.serve(*(x.double() for x in call), enable_gqa=True, **options).float())


def test_a_plain_call_without_a_fused_kernel_is_ours(served):
    drop_in(Q, Q, Q, dropout_p=0.5)
    drop_in(Q[0], Q[0], Q[0])
    assert len(served) == 2


def test_autocast_is_applied_before_asking(served):
    with torch.autocast("cpu"):
        assert drop_in(Q, Q, Q.bfloat16()).dtype == torch.bfloat16
    assert not served


def test_the_log_and_the_counts_say_what_went_where(served, monkeypatch, capfd):
    monkeypatch.setenv("MASKWISE_LOG", "1")
    with patch_sdpa() as patch:
        for mask in (None, None, PADDED):
            torch.nn.functional.scaled_dot_product_attention(Q, Q, Q, mask)
    assert (patch.calls, patch.left) == (1, {"on a GPU that have no work to skip": 2})
    assert capfd.readouterr().err.count("PyTorch runs the calls on a GPU that have no work") == 1


def test_an_unusable_gpu_goes_back_to_pytorch_with_one_warning(served, monkeypatch):
    monkeypatch.setattr(_routing, "_obstacle", lambda device: "Its driver is too old.")
    original = torch.nn.functional.scaled_dot_product_attention
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [drop_in(Q, Q, Q, PADDED), drop_in(Q, Q, Q, PADDED)]
        with patch_sdpa() as patch:
            results.append(original(Q, Q, Q, PADDED))
    assert ["driver is too old" in str(x.message) for x in caught] == [True]
    assert (served, patch.calls, patch.left) == ([], 0, {"on a GPU that maskwise can't use": 1})
    assert_close(results, [original(Q, Q, Q, PADDED)] * 3, atol=0, rtol=0)


@pytest.mark.parametrize("mask", [None, PADDED, mw.causal(), mw.window(2, 0)], ids=type)
def test_the_decision_compiles(monkeypatch, mask):
    wanted = drop_in(Q, Q, Q, mask)
    monkeypatch.setattr(_routing, "GPU", "cpu")
    monkeypatch.setattr(_routing, "_said", set())
    monkeypatch.setattr(_routing, "_obstacle", lambda device: "" if mask is not None else "Old.")
    torch.compiler.reset()
    compiled = torch.compile(drop_in, backend="eager", fullgraph=True, dynamic=True)
    with warnings.catch_warnings(record=True) as caught:
        assert_close(compiled(Q, Q, Q, mask), wanted)
    assert any("Old." in str(x.message) for x in caught) == (mask is None)


def test_flash_attn_goes_back_to_its_original_if_that_is_installed(served, monkeypatch, tmp_path):
    source = "flash_attn_func = flash_attn_varlen_func = lambda *x, **y: 'theirs'"
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", None)  # So that it is forgotten afterwards.
    del sys.modules["flash_attn"]
    spec = importlib.util.find_spec("maskwise.flash_attn")
    ours = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ours)
    assert torch.is_tensor(ours.flash_attn_func(Q, Q, Q))

    monkeypatch.setattr(_routing, "_obstacle", lambda device: "its driver is too old.")
    with pytest.warns(UserWarning, match="flash-attn runs calls .* too old"):
        assert ours.flash_attn_func(q=Q, k=Q, v=Q) == "theirs"
    assert ours.flash_attn_varlen_qkvpacked_func(Q[:, :3], [0, 2], 2) == "theirs"

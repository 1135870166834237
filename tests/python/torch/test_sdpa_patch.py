"""patch_sdpa catches existing code's calls, leaves PyTorch the rest, and can be undone."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close

import maskwise as mw
from calls import normal
from maskwise.torch import patch_sdpa

# The second is PyTorch's own, for its attention under vmap.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:There is a performance drop")

X = normal(2, 2, 6, 4, dtype=torch.float64)


def is_ours():
    """PyTorch lets NaN through from a hidden value, as 0 * NaN."""
    values = X.index_fill(2, torch.tensor(5), torch.nan)
    return bool(imported_earlier(X, X, values, torch.arange(6)[None] < 5).isfinite().all())


def test_a_block_and_an_exception_in_it():
    with patch_sdpa() as patch:
        assert is_ours()
    assert not is_ours()
    assert patch.calls == 1
    with pytest.raises(ValueError, match="head size"), patch_sdpa():
        imported_earlier(X, X[..., :3], X)
    assert not is_ours()


def test_patches_nest_and_are_undone_in_any_order():
    outer = patch_sdpa()
    assert is_ours()
    with patch_sdpa() as inner:
        assert is_ours()
        outer.undo()
        outer.undo()
        assert is_ours()
    assert not is_ours()
    assert (outer.calls, inner.calls) == (2, 2)


def masked(x):
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": True}
    return imported_earlier(x, x[..., :1, :, :], x[..., :1, :, :], **options)


def in_context(context):
    return lambda x: context(masked)(x)


USES = {
    "backward": lambda x: torch.autograd.grad(masked(x.requires_grad_()).square().sum(), x),
    "inference": in_context(torch.inference_mode()),
    "vmap": torch.vmap(masked),
    "grad": torch.func.grad(lambda x: masked(x).square().sum()),
    "both": torch.vmap(torch.func.grad(lambda x: masked(x).square().sum())),
    "lower right": lambda x: imported_earlier(x[:, :, :2], x, x, causal_lower_right(2, 6)),
    "aten": lambda x: torch.ops.aten.scaled_dot_product_attention(x, x, x, X[0, 0, :, :1]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_results_are_pytorchs(use):
    with patch_sdpa() as patch:
        result = use(X.clone())
    assert patch.calls == 1
    assert_close(result, use(X.clone()))


def test_autocast_and_dropout():
    x = X.float()
    torch.manual_seed(0)
    with patch_sdpa(), torch.autocast("cpu"):
        out = imported_earlier(x, x, x, dropout_p=0.5)
    torch.manual_seed(0)
    assert torch.equal(out, mw.attention(*[x.bfloat16()] * 3, dropout=0.5))


@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention(training):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).double().train(training)
    x = normal(2, 6, 8, dtype=torch.float64)
    options = {"key_padding_mask": torch.arange(6) >= torch.tensor([[4], [6]])}
    with patch_sdpa() as patch, torch.set_grad_enabled(training):
        out, _ = layer(x, x, x, need_weights=False, **options)
    assert patch.calls == 1
    assert torch.backends.mha.get_fastpath_enabled()
    assert_close(out, layer(x, x, x, need_weights=True, **options)[0])


def tangent(x):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.jvp(masked, (x,), (x,))


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (masked, X.to("meta"), "device 'meta'"),
        (masked, normal(1, 1, 2, 4097), "head size"),
        (torch.vmap(masked), normal(2, 1, 2, 4097), "head size"),
        (tangent, X[0], "forward-mode"),
    ],
)
def test_what_we_cannot_serve_stays_with_one_notice(function, x, cause):
    with patch_sdpa() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(x), function(x)]
    notices = [str(warning.message) for warning in caught if "maskwise" in str(warning.message)]
    assert len(notices) == 1
    assert cause in notices[0]
    assert patch.calls == 0
    assert_close(results, [function(x)] * 2)


def test_a_compiled_graph_stays_with_pytorch():
    torch.compiler.reset()
    with patch_sdpa() as patch, pytest.warns(UserWarning, match="being compiled"):
        out = torch.compile(masked, backend="aot_eager", fullgraph=True)(X)
    assert patch.calls == 0
    assert_close(out, masked(X))

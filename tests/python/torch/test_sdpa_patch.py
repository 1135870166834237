"""patch_sdpa catches existing code's calls, leaves PyTorch the rest, and can be undone."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskwise as mw
from calls import normal
from maskwise.torch import _patch, patch_sdpa

# Those that are ignored are PyTorch's own.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:There is a performance drop",
    "ignore:The PyTorch API of nested tensors",
    "ignore:None of the inputs have requires_grad",
)

X = normal(2, 2, 6, 4, dtype=torch.float64)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    """After a checkpointed call, the patch's kernels stay registered."""
    yield
    _patch._installed.close()
    _patch._history = None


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


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (masked, X.to("meta"), "device 'meta'"),
        (masked, normal(1, 1, 2, 4097), "head size"),
        (torch.vmap(masked), normal(2, 1, 2, 4097), "head size"),
    ],
)
def test_what_we_cannot_serve_stays_with_one_notice(function, x, cause):
    with patch_sdpa() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(x), function(x)]
    notices = [str(warning.message) for warning in caught if "maskwise" in str(warning.message)]
    assert len(notices) == 1
    assert cause in notices[0]
    assert (patch.calls, patch.left.total()) == (0, 2)
    assert_close(results, [function(x)] * 2)


def test_a_compiled_graph_stays_with_pytorch():
    torch.compiler.reset()
    with patch_sdpa() as patch, pytest.warns(UserWarning, match="being compiled"):
        out = torch.compile(masked, backend="aot_eager", fullgraph=True)(X)
    assert patch.calls == 0
    assert_close(out, masked(X))


@pytest.mark.parametrize(
    "chosen",
    [
        SDPBackend.MATH,
        SDPBackend.FLASH_ATTENTION,
        [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH],
    ],
    ids=str,
)
def test_a_chosen_back_end_runs_the_call(chosen):
    with patch_sdpa() as patch:
        with sdpa_kernel(chosen):
            assert not is_ours()
        assert is_ours()
    assert (patch.calls, patch.left) == (1, {"for which a back end was chosen": 1})


@contextlib.contextmanager
def patched_but_math():
    with patch_sdpa(), sdpa_kernel(SDPBackend.MATH):
        yield


SURROUNDINGS = {"patch": patch_sdpa, "none": contextlib.nullcontext, "math": patched_but_math}
either_checkpoint = pytest.mark.parametrize("reentrant", [True, False])


def block(x, dropout=0.3):
    x = imported_earlier(x.sin(), x, x, dropout_p=dropout, is_causal=True)
    return imported_earlier(x, x.cos(), x, dropout_p=dropout, is_causal=True).square()


def forward(surroundings, reentrant, function=block, **options):
    """Two layers from one seed. With `reentrant` None, they aren't checkpointed."""
    x = out = X.clone().requires_grad_()
    torch.manual_seed(0)
    with surroundings():
        for _ in range(2):
            if reentrant is None:
                out = function(out)
            else:
                out = checkpoint(function, out, use_reentrant=reentrant, **options)
    return x, out.sum()


def gradient(x, loss, **options):
    x.grad = None
    loss.backward(**options)
    return x.grad


@either_checkpoint
@pytest.mark.parametrize("later", SURROUNDINGS)
@pytest.mark.parametrize("first", SURROUNDINGS)
def test_a_recomputation_goes_where_its_forward_pass_went(first, later, reentrant):
    wanted = gradient(*forward(SURROUNDINGS[first], None))
    made = forward(SURROUNDINGS[first], reentrant)
    with SURROUNDINGS[later]():
        assert_close(gradient(*made, retain_graph=True), wanted)
    assert_close(gradient(*made), wanted)
    assert not is_ours()


@either_checkpoint
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_passes_with_and_without_the_patch_wait_for_backward_together(reentrant, dropout):
    order = [SURROUNDINGS[name] for name in ("none", "patch", "none", "patch", "patch", "none")]
    wanted = [gradient(*forward(x, None, lambda x: block(x, dropout))) for x in order]
    made = [forward(x, reentrant, lambda x: block(x, dropout)) for x in order]
    assert_close([gradient(*x) for x in made], wanted)


def partly_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        x = block(x)
    return block(x)


def partly_patched(x):
    with patch_sdpa():
        x = block(x)
    return block(x)


def partly_constant(x):
    with torch.no_grad():
        factor = block(x)
    return block(x) * factor


@either_checkpoint
@pytest.mark.parametrize(
    ("first", "function"),
    [("patch", partly_math), ("patch", partly_constant), ("none", partly_patched)],
)
def test_a_checkpointed_function_with_settings_of_its_own(first, function, reentrant):
    wanted = gradient(*forward(SURROUNDINGS[first], None, function))
    assert_close(gradient(*forward(SURROUNDINGS[first], reentrant, function)), wanted)


@either_checkpoint
@pytest.mark.parametrize("moved", ["forward", "backward"])
def test_nested_checkpoints_with_one_pass_on_another_thread(moved, reentrant):
    """As under DataParallel, and as in any backward pass on a GPU."""

    def nested(x):
        return checkpoint(block, block(x), use_reentrant=reentrant)

    def run(name, function, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return (
                pool.submit(function, *arguments).result()
                if name == moved
                else function(*arguments)
            )

    wanted = gradient(*forward(patch_sdpa, None, lambda x: block(block(x))))
    with patch_sdpa():
        made = run("forward", forward, contextlib.nullcontext, reentrant, nested)
    assert_close(run("backward", gradient, *made), wanted)


def test_a_checkpoint_that_does_not_restore_the_random_state():
    with patch_sdpa() as patch:
        gradient(*forward(contextlib.nullcontext, False, preserve_rng_state=False))
    assert (patch.calls, patch.left) == (8, {})


def test_kernels_that_stayed_for_a_recomputation_leave_other_calls_alone():
    forward(patch_sdpa, True)
    torch.compiler.reset()
    assert_close(torch.compile(masked, backend="aot_eager", fullgraph=True)(X), masked(X))
    assert masked(X.to("meta")).is_meta
    assert not is_ours()


PADDING = torch.arange(6) >= torch.tensor([[4], [6]])
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("masks", "counts"),
    [
        ({"src_key_padding_mask": PADDING}, (0, 2)),
        ({"src_key_padding_mask": PADDING.flip(1)}, (2, 0)),
        ({"mask": FUTURE}, (2, 0)),
        ({"mask": FUTURE, "src_key_padding_mask": PADDING}, (2, 0)),
        ({}, (2, 0)),
    ],
)
def test_transformer_encoder_keeps_its_fast_path(masks, counts):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval()
    x = normal(2, 6, 8, dtype=torch.float32)
    with torch.no_grad():
        wanted = encoder(x, **masks)
        with patch_sdpa() as patch:
            assert_close(encoder(x, **masks), wanted)
    assert (patch.calls, patch.left.total()) == counts


def test_a_bias_is_added_on_the_fast_path_too():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x, bias = normal(2, 6, 8, dtype=torch.float32), normal(6, 6, dtype=torch.float32)
    wanted = layer(x, bias)
    with torch.no_grad(), patch_sdpa() as patch:
        assert_close(layer.eval()(x, bias), wanted)
    assert patch.calls == 1

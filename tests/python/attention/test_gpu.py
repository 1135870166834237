"""What is particular to a GPU. Tests marked `gpu` need a real one; the others run emulated too."""

import pytest
import torch

import maskwise as mw
from calls import assert_identical, check, explain, make_call, normal, run
from mask_specs import Causal, Dense, Ragged
from maskwise.torch import patch_sdpa
from processes import run_script

SCATTERED = Dense(torch.rand(70, 600, generator=torch.Generator().manual_seed(0)) < 0.004)
PACKED = Ragged([0, 50, 50, 130]) & Causal()
DECODING = Causal("bottom_right")


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    ("kernel", "dtype", "shape", "mask"),
    [
        ("tensor-core tiled", torch.bfloat16, (1, 2, 130, 130, 64), PACKED),
        ("tensor-core tiled", torch.float16, (1, 2, 130, 130, 120), PACKED),
        ("tensor-core tiled", torch.float16, (1, 2, 130, 130, 256), PACKED),
        ("tensor-core tiled", torch.bfloat16, (1, 2, 130, 130, 32), PACKED),
        ("tensor-core tiled", torch.bfloat16, (1, 2, 130, 130, 80), PACKED),
        ("tensor-core split tiled", torch.float16, (1, 6, 3, 1100, 128), DECODING),
        ("plain split tiled", torch.float32, (1, 6, 3, 1100, 24), DECODING),
        ("plain tiled", torch.float32, (1, 2, 130, 130, 40), PACKED),
        ("plain tiled", torch.bfloat16, (1, 2, 130, 130, 300), PACKED),
        ("sparse", torch.float64, (1, 2, 70, 600, 24), SCATTERED),
    ],
)
def test_each_kernel(kernel, dtype, shape, mask):
    call = make_call(shape, mask, dtype=dtype, key_heads=1, dropout=0.2)
    assert explain(call).kernel.startswith("cuda ")
    assert explain(call).kernel.endswith(kernel)
    check(call)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_tf32_runs_where_pytorch_allows_it(head_size, request):
    call = make_call((1, 2, 130, 130, head_size), PACKED, key_heads=1)
    assert "tf32" not in explain(call).kernel
    exact = check(call)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert explain(call).kernel.endswith("tf32 tiled")
    rounded = run(call)
    assert not torch.equal(rounded["out"], exact["out"])
    torch.testing.assert_close(rounded, exact, atol=8e-3, rtol=2e-3)


@pytest.mark.usefixtures("cuda", "deterministic")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_deterministic_gradients(dtype):
    call = make_call((2, 2, 130, 130, 32), PACKED, dtype=dtype, bias=normal(130, 130))
    assert_identical(check(call), run(call))


def _inputs(device, length=256, dtype=torch.float16):
    return [
        normal(1, 2, length, 64, dtype=dtype, seed=n).to(device).requires_grad_() for n in range(3)
    ]


def _step(inputs, mask, **options):
    out = mw.attention(*inputs, mask, **options)
    return out, *torch.autograd.grad(out, inputs, out.detach())


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_and_new_dropout(cuda):
    with torch.cuda.device(cuda):
        inputs = _inputs(cuda)
        offsets = torch.tensor([0, 100, 256], device=cuda)
        mask = mw.ragged(offsets) & mw.causal()
        graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            _step(inputs, mask, dropout=0.5)
        with torch.cuda.graph(graph, stream=side):
            plain, dropped = _step(inputs, mask), _step(inputs, mask, dropout=0.5)
        offsets[1] = 31
        graph.replay()
        first = dropped[0].clone()
        graph.replay()
        assert not torch.equal(first, dropped[0])
        torch.testing.assert_close(plain, _step(_inputs(cuda), mask), atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
def test_a_call_does_not_wait_for_its_stream(cuda):
    with torch.cuda.device(cuda), torch.cuda.stream(torch.cuda.Stream()):
        inputs = _inputs(cuda)
        ids = torch.arange(256, device=cuda) // 50
        masks = [mw.documents(ids) & mw.causal(), ids[:, None] == ids, mw.padding([200])]
        wanted = [_step(inputs, mask)[0] for mask in masks]
        torch.cuda._sleep(2 * 10**9)
        got = [_step(inputs, mask)[0] for mask in masks]
        assert not torch.cuda.current_stream().query()
        torch.testing.assert_close(got, wanted, atol=0, rtol=0)


@pytest.mark.gpu
def test_memory_comes_from_pytorch_and_is_linear(cuda):
    inputs = _inputs(cuda, 2**16)
    torch.cuda.reset_peak_memory_stats(cuda)
    before = torch.cuda.memory_allocated(cuda)
    _step(inputs, mw.window(64, 0))
    used = torch.cuda.max_memory_allocated(cuda) - before
    assert 4 * inputs[0].nbytes < used < 10 * inputs[0].nbytes


@pytest.mark.gpu
def test_dropout_drops_what_the_cpu_does(cuda):
    options = {"dropout": 0.3, "seed": 5}
    results = [
        _step(_inputs(x, dtype=torch.float64), mw.causal(), **options) for x in (cuda, "cpu")
    ]
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.gpu
def test_two_devices_in_one_call_are_refused(cuda):
    q, k, v = _inputs(cuda)
    with pytest.raises(ValueError, match="k is on the CPU"):
        mw.attention(q, k.cpu(), v)


@pytest.mark.gpu
def test_autocast_compile_and_the_patch(cuda):
    inputs = _inputs(cuda, dtype=torch.float32)
    wanted = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    compiled = torch.compile(mw.attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, mw.causal()), wanted, atol=1e-4, rtol=0)
    with patch_sdpa() as patch, torch.autocast("cuda", torch.float16):
        got = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert patch.calls == 1
    torch.testing.assert_close(got, wanted.half(), atol=5e-3, rtol=0)


@pytest.mark.gpu
def test_jax():
    script = """
        import jax
        import numpy as np
        import maskwise as mw

        def loss(x, offsets):
            mask = mw.ragged(offsets) & mw.window(20, 0)
            return (mw.attention(x, x, x, mask, dropout=0.2, seed=3) ** 2).sum()

        given = np.random.default_rng(0).random((1, 2, 200, 32), np.float32), np.array([0, 70, 200])
        devices = jax.devices("cuda")[-1], jax.devices("cpu")[0]
        for precision in ("highest", "default"):
            with jax.default_matmul_precision(precision):
                got, wanted = (jax.jit(jax.grad(loss))(*jax.device_put(given, x)) for x in devices)
            print(np.abs(np.asarray(got) - np.asarray(wanted)).max())
    """
    exact, with_tf32 = map(float, run_script(script).split())
    assert exact < 1e-4 < with_tf32 < 5e-2

"""Memory is linear in length, and running out of it is an error that a program survives."""

import sys

import pytest

from processes import SETUP, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")

# One bit for each pair of 93,600 tokens would take 1,044 MiB. An input takes 3 MiB.
LINEAR = """
    import torch

    length, rng = 93_600, np.random.default_rng(0)
    holes = rng.random((2, 1, 1, length)) < 0.9
    scattered = mw.documents(rng.integers(0, length // 16, length))
    window = mw.window(16, 0)
    key_bias = torch.randn(length, requires_grad=True)
    cases = {
        "window": (window, {}),
        "options": (window, {"dropout": 0.1, "softcap": 9.0, "bias": key_bias}),
        "sink tokens": (window | (mw.prefix(4) & mw.causal()), {}),
        "ragged": (mw.ragged(np.arange(0, length + 1, 26)) & mw.causal(), {}),
        "scattered documents": (scattered & mw.causal(), {}),
        "two interleaved documents": (mw.documents(np.arange(length) % 2) & window, {}),
        "holes": (holes & window, {}),
        "float holes": (np.where(holes, 0, -1e9) & window, {}),
        "negation": (~(mw.dense(~holes) | ~window), {}),
        "scattered documents with holes": (scattered & holes, {}),
    }
    q, k, v = (torch.randn(2, 1, length, 4, requires_grad=True) for _ in range(3))
    small = q[:, :, :8]
    mw.attention(small, small, small).sum().backward()
    before = mebibytes("VmRSS")
    for name, (mask, options) in cases.items():
        out = mw.attention(q, k, v, mask, **options)
        out.sum().backward()
        assert out.isfinite().all() and out.any() and k.grad.isfinite().all(), name
        growth = mebibytes("VmHWM") - before
        assert growth < 200, f"{name} took {growth:.0f} MiB"
    print(len(cases))
"""


@pytest.mark.cpu
@pytest.mark.usefixtures("isa")
def test_a_narrow_window_over_93600_tokens():
    script = """
        x = np.ones((1, 1, 93_600, 4), np.float32)
        before = mebibytes("VmRSS")
        assert np.allclose(mw.attention(x, x, x, mw.window(16, 0)), 1)
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 50


def test_both_passes_over_93600_tokens_take_linear_memory():
    assert run_script(SETUP, LINEAR) == "10"


LISTED = """
    import scipy.sparse
    import torch

    length, rng = 93_600, np.random.default_rng(0)
    keys = rng.integers(0, length, (length, 4))
    pairs = np.stack([np.arange(length).repeat(4), keys.ravel()])
    floats = scipy.sparse.coo_array((rng.random(keys.size, np.float32), pairs), (length, length))
    tensor = torch.sparse_coo_tensor(pairs, torch.ones(keys.size, dtype=bool), floats.shape)
    cases = {
        "select": mw.select(keys),
        "select or a window": mw.select(keys) | mw.window(16, 0),
        "select and causal": mw.select(keys) & mw.causal(),
        "a window without the selected": ~mw.select(keys) & mw.window(16, 0),
        "SciPy floats": floats,
        "SciPy floats or a window": mw.dense(floats.tocsc()) | mw.window(16, 0),
        "COO": tensor,
        "CSR": tensor.to_sparse_csr(),
    }
    x = torch.randn(1, 1, length, 4, requires_grad=True)
    mw.attention(x[:, :, :8], x[:, :, :8], x[:, :, :8]).sum().backward()
    before = mebibytes("VmRSS")
    for name, mask in cases.items():
        mw.attention(x, x, x, mask).sum().backward()
        growth = mebibytes("VmHWM") - before
        assert growth < 200, f"{name} took {growth:.0f} MiB"
    print(len(cases))
"""


def test_indices_and_sparse_matrices_take_linear_memory():
    assert run_script(SETUP, LISTED) == "8"


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_predicate_is_evaluated_in_strips(framework):
    """A byte for each pair would take 549 MiB, and a bit 69."""
    script = f"""
        import {framework} as framework

        x = framework.ones((1, 1, 24_000, 4), dtype=framework.float32)
        mask = mw.predicate(lambda b, h, i, j: (j <= i) & (j > i - 16))
        mw.attention(x[:, :, :8], x[:, :, :8], x[:, :, :8], mask)
        before = mebibytes("VmRSS")
        mw.attention(x, x, x, mask)
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 60


def test_a_long_mask_is_explained_and_plotted_in_linear_memory():
    script = """
        x = np.ones((1, 1, 93_600, 4), np.float32)
        mw.explain(x[:, :, :8], x[:, :, :8], x[:, :, :8]).plot()
        before = mebibytes("VmRSS")
        found = mw.explain(x, x, x, mw.window(16, 0))
        str(found), found.plot()
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 200


def test_no_layout_copies_its_input():
    script = """
        k = np.ones((2, 2**16, 4, 64), np.float32)  # 128 MiB.
        before = mebibytes("VmHWM")
        mw.attention(k[:, :1], k, k, layout="bshd")
        mw.attention(k.swapaxes(0, 1)[:1], k.swapaxes(0, 1), k.swapaxes(0, 1), layout="sbhd")
        mw.attention(k[0, :1], k[0], k[0], layout="thd")
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 16


@pytest.mark.parametrize(
    "too_large",
    [
        pytest.param("mw.attention(long, x, x)", id="output"),
        pytest.param("mw.plan(mw.causal(), long, long)", id="plan"),
        pytest.param("mw.attention(long, long, long[..., :0], mw.causal())", id="planning"),
        pytest.param("mw.attention(long, x, x[..., :0])", id="schedule"),
    ],
)
def test_an_allocation_that_cannot_be_had(too_large):
    script = f"""
        import resource

        x = np.ones((1, 1, 256, 8), np.float32)
        long = np.broadcast_to(np.float32(1), (1, 1, 2**30, 8))
        expected = mw.attention(x, x, x, mw.causal())
        limit = int(mebibytes("VmSize") + 256) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            {too_large}
        except MemoryError as error:
            print(error)
        assert np.array_equal(mw.attention(x, x, x, mw.causal()), expected)
    """
    message = run_script(SETUP, script).lower()
    assert "memory" in message or "allocate" in message

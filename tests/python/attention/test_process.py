"""Living in a host program: its imports, its threads and its forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import maskwise as mw
from calls import make_call
from mask_gallery import GALLERY, SHAPE
from processes import run_script


def test_no_framework_is_imported():
    imported = run_script("""
        import sys
        import numpy as np
        import maskwise as mw

        x = np.ones((1, 1, 4, 8), np.float32)
        mw.attention(x, x, x, mw.plan(mw.causal() & mw.padding([3]), x, x))
        mw.explain(x, x, x, np.ones((4, 4), bool))
        print(*sys.modules)
    """).split()
    assert "maskwise" in imported
    assert not {"torch", "jax", "scipy", "ml_dtypes", "matplotlib", "transformers"} & {*imported}


@pytest.mark.cpu
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_calls_from_several_python_threads(framework):
    call = make_call((*SHAPE, 16))
    masks = [spec.build() for spec in GALLERY.values()]
    masks += [mw.plan(masks[0], call.q, call.k)] * 8

    def work(mask):
        if framework == "numpy":
            arrays = (x.numpy() for x in (call.q, call.k, call.v))
            return mw.attention(*arrays, mask, dropout=0.2, seed=1)
        inputs = [x.clone().requires_grad_() for x in (call.q, call.k, call.v)]
        out = mw.attention(*inputs, mask, dropout=0.2, seed=1)
        return out, *torch.autograd.grad(out, inputs, call.out_gradient)

    expected = [work(mask) for mask in masks]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, masks * 3)), expected * 3, rtol=0, atol=0)


WORK = {
    "numpy": """
        def work():
            return mw.attention(x, x, x, mw.causal()).tobytes()
    """,
    "torch": """
        import torch

        def work():
            q, k, v = (torch.from_numpy(x).requires_grad_() for _ in range(3))
            out = mw.attention(q, k, v, mw.causal())
            results = out.detach(), *torch.autograd.grad(out, (q, k, v), torch.from_numpy(x))
            return [result.numpy().tobytes() for result in results]
    """,
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system can't fork.")
@pytest.mark.parametrize("framework", WORK)
def test_calls_after_a_fork(framework, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    setup = """
        import os, signal
        import numpy as np
        import maskwise as mw

        x = np.random.default_rng(0).standard_normal((1, 4, 300, 16), np.float32)
    """
    forks = """
        def same_in_descendants(generations):
            if (child := os.fork()) == 0:
                signal.alarm(60)  # A child that hangs ends itself.
                same = work() == expected
                os._exit(not (same and (generations == 1 or same_in_descendants(generations - 1))))
            return os.waitpid(child, 0)[1] == 0

        expected = work()
        print(same_in_descendants(2), work() == expected)
    """
    assert run_script(setup, WORK[framework], forks) == "True True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system can't fork.")
def test_a_child_that_is_the_first_to_import_maskwise():
    script = """
        import os, signal, torch

        torch.set_num_threads(2)
        x = torch.randn(1, 4, 300, 16)
        wanted = torch.nn.functional.scaled_dot_product_attention(x, x, x).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            import maskwise as mw

            os._exit(int(abs(mw.attention(x, x, x).numpy() - wanted).max() > 1e-4))
        from maskwise._base.threads import torch_threads

        print(os.waitpid(child, 0)[1], torch_threads()[1] != 0)  # The parent keeps PyTorch's pool.
    """
    assert run_script(script) == "0 True"


@pytest.mark.cpu
@pytest.mark.usefixtures("isa")
def test_the_callers_denormals_survive_a_call():
    call = make_call((1, 4, 200, 200, 16))
    tiny = torch.full((200_000,), 1e-30)  # Enough for PyTorch to use its threads.
    mw.attention(call.q, call.k, call.v)
    assert (tiny * 1e-10).view(torch.int32).all()

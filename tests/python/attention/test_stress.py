"""Very long calls, very many calls, and calls that the user stops."""

import sys

import pytest

from processes import SETUP, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc, and sends signals.")


def test_a_million_tokens_in_both_passes_under_a_memory_cap():
    """The output and the three gradients take 256 MiB."""
    script = """
        import resource
        import torch

        torch.set_num_threads(2)
        length = 2**20
        q, k, v = (torch.randn(1, 1, length, 16, requires_grad=True) for _ in range(3))
        upstream = torch.randn(1, 1, length, 16)
        ids = np.arange(length) // 3000

        def passes(tokens):
            inputs = [x[:, :, tokens].detach().requires_grad_() for x in (q, k, v)]
            out = mw.attention(*inputs, mw.documents(ids[tokens]) & mw.window(127, 0))
            return out, *torch.autograd.grad(out, inputs, upstream[:, :, tokens])

        last = slice(ids[-1] * 3000, None)
        alone = passes(last)
        limit = int(mebibytes("VmSize") + 512) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        torch.testing.assert_close([x[:, :, last] for x in passes(slice(None))], list(alone))
        print("equal")
    """
    assert run_script(SETUP, script) == "equal"


def test_ten_thousand_calls_leave_memory_flat():
    script = """
        import torch

        rng = np.random.default_rng(0)

        def call(number):
            length = int(rng.integers(1, 70))
            x = torch.randn(2, 2, length, 8, requires_grad=True)
            mask = [
                lambda: mw.documents(rng.integers(0, 3, length)) & mw.causal(),
                lambda: torch.randn(length, length),
                lambda: mw.plan(mw.select(rng.integers(0, length, (length, 2))), x, x),
                lambda: mw.predicate(lambda b, h, i, j: i > j + number % 3),
                lambda: mw.padding([length + 1, 0]),
            ][number % 5]()
            try:
                mw.attention(x, x, x, mask, dropout=0.1).sum().backward()
            except ValueError:
                assert number % 5 == 4

        for number in range(1000):
            call(number)
        before = mebibytes("VmRSS")
        for number in range(10_000):
            call(number)
        print(mebibytes("VmRSS") - before)
    """
    assert float(run_script(SETUP, script)) < 2


LONG_CALLS = {
    "numpy": "mw.attention(*[long.numpy()] * 3)",
    "one thread": "torch.set_num_threads(1); mw.attention(long, long, long)",
    "row kernel": "mw.attention(long, long, long, np.arange(2**20) % 20 == 0)",
    "backward": "backward()",
    "judging rows": "plan(mw.causal() & np.arange(2.0**20))",
    "scanning": "plan(sliding_window_view(np.linspace(0, 1, 2**21 - 1), 2**20))",
    "finding repeats": "plan(sliding_window_view(np.zeros(2**21 - 1), 2**20))",
    "a long union": "plan(reduce(operator.or_, map(mw.window, range(9000), range(9000))))",
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_call_that_would_take_minutes(name):
    """The signal is sent once the call has used some CPU time. Ignoring it would time out."""
    script = f"""
        import operator, os, signal, threading, time
        from functools import reduce
        import torch
        from numpy.lib.stride_tricks import sliding_window_view

        long = torch.ones(1, 1, 1, 64).expand(1, 1, 2**20, 64)
        x = torch.ones(1, 1, 100, 64)

        def interrupt():
            start = time.process_time()
            while time.process_time() < start + 1:
                time.sleep(0.01)
            interrupt.time = time.process_time()
            os.kill(os.getpid(), signal.SIGINT)

        def plan(mask):
            mw.plan(mask, long, long)

        def backward():
            from maskwise import _core
            from maskwise._base.options import Options
            from maskwise.torch import _native

            statistics = torch.ones(1, 1, 1, 2).expand(1, 1, 2**18, 2)
            part = long[:, :, : 2**18]
            arguments = _core.Mask(), Options(), 0, part, statistics, part, None
            _native.backward((part, part, part, None, None), *arguments, False, False)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            {LONG_CALLS[name]}
        except KeyboardInterrupt:
            print(time.process_time() - interrupt.time < 20, end=" ")
        print(torch.allclose(mw.attention(x, x, x), x))
    """
    assert run_script(SETUP, script) == "True True"

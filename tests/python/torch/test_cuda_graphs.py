"""A CUDA graph may capture a call only if its mask lies on the device. Fake tensors show which."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx.experimental.proxy_tensor import make_fx

import maskwise as mw
from calls import make_call, normal
from mask_specs import Padding
from maskwise.torch import _ops
from oracle import Oracle

HOST = normal(2, 2, 8, 4)
PLAN = mw.plan(mw.causal(), HOST, HOST)
LENGTHS = torch.tensor([3, 8])
# The meta device stands in for a GPU: like one, it is not the host, and it needs no driver.
MASKS = {
    "none": (lambda x: None, True),
    "causal": (lambda x: mw.causal(), True),
    "lengths on the device": (lambda x: mw.padding(x[:, 0, 0, 0].long()), True),
    "learned floats on the device": (lambda x: mw.causal() & x[..., :1], True),
    "plan": (lambda x: PLAN, False),
    "lengths on the host": (lambda x: mw.padding(LENGTHS), False),
    "list": (lambda x: mw.padding([3, 8]), False),
    "both places": (lambda x: mw.padding(LENGTHS) & x[..., :1], False),
}


def operators_in(graph):
    return [x.target for x in graph.graph.nodes if "maskwise" in str(x.target)]


@pytest.mark.parametrize(("build", "is_safe"), MASKS.values(), ids=MASKS)
def test_both_passes_are_marked_if_they_read_the_host(build, is_safe):
    def both_passes(x):
        return torch.autograd.grad(mw.attention(x, x, x, build(x), dropout=0.1).sum(), x)

    graph = make_fx(both_passes)(HOST.to("meta").requires_grad_())
    marks = [torch.Tag.cudagraph_unsafe in x.tags for x in operators_in(graph)]
    assert marks == [not is_safe] * 2
    assert (get_first_incompatible_cudagraph_node(graph) is None) == is_safe


def test_the_compiler_sees_the_mark():
    seen = []
    attend = torch.compile(
        lambda x, mask: mw.attention(x, x, x, mask),
        backend=lambda graph, _: seen.extend(operators_in(graph)) or graph,
        fullgraph=True,
    )
    for device in ("meta", "cpu"):
        attend(HOST.to(device), PLAN)
    assert seen == [_ops.HOST_MASK[0], _ops.DEFAULT[0]]


@pytest.mark.parametrize("planned", [False, True])
def test_the_marked_operators_compute_the_same_and_read_each_new_mask(planned, monkeypatch):
    monkeypatch.setattr(_ops, "DEFAULT", _ops.HOST_MASK)
    attend = torch.compile(lambda *x: mw.attention(*x), backend="aot_eager", fullgraph=True)
    for lengths in ([3, 8], [7, 1]):
        call = make_call((2, 2, 8, 8, 4), Padding(np.array(lengths)))
        mask = mw.plan(call.mask.build(), call.q, call.k) if planned else call.mask.build()
        inputs = [x.detach().requires_grad_() for x in (call.q, call.k, call.v)]
        out = attend(*inputs, mask)
        dq, dk, dv = torch.autograd.grad(out, inputs, call.out_gradient)
        Oracle(call).check({"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})

"""What the ranks of the distributed tests run. Each function is called on all of them at once."""

import os
import pickle
import sys
import time
from datetime import timedelta
from functools import cache, wraps
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import maskwise as mw
from calls import _from_layout, _to_layout, normal
from maskwise.distributed import ContextParallel
from maskwise.torch import _native

RANKS = 4
TIMEOUT = timedelta(seconds=120)


def by_batch_and_head(b, h, i, j):
    """A predicate that the ranks can import."""
    return (i + j) % (2 + b + h) == 0


@cache
def group_of(size):
    """The last ranks, so that a rank's number in the group is not its number in the world."""
    return None if size == RANKS else dist.new_group(range(RANKS - size, RANKS), TIMEOUT)


def job(function):
    """Runs on the first argument's count of ranks, and gives the function their group instead.

    Values travel as plain pickles: multiprocessing would move every tensor to shared memory.
    """

    @wraps(function)
    def on_rank(size, arguments):
        group = group_of(size)
        if dist.get_rank() < RANKS - size:
            return None
        return pickle.dumps(function(group, *pickle.loads(arguments)))

    return on_rank


def raised(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def shares(context, length, heads=2, size=4, dtype=torch.float64):
    whole = [normal(1, heads, length, size, dtype=dtype, seed=seed) for seed in range(3)]
    return [context.shard(x, 2).requires_grad_() for x in whole]


@job
def attend(group, call, whole_bias):
    """This rank's terms of each result by the oracle's names, its tokens, and the stages."""
    batch, heads, length, _ = call.shape
    mask = None if call.mask is None else call.mask.build()
    if call.planned:
        context = ContextParallel(mw.plan(mask, call.q, call.k), length, group)
    elif "predicate" in repr(mask):
        context = ContextParallel(mask, length, group, batch=batch, heads=heads)
    else:
        context = ContextParallel(mask, length, group)

    def shard(x):
        part = context.shard(x, 2)
        gaps = torch.full_like(part, torch.nan)
        return part if x.is_contiguous() else torch.stack([part, gaps], -1)[..., 0]

    leaves = {name: x.detach().requires_grad_() for name, x in call.differentiable().items()}
    options = {name: getattr(call, name) for name in ("scale", "softcap", "dropout", "seed")}
    options |= leaves | {name: _to_layout(shard(leaves[name]), call.layout) for name in "qkv"}
    if call.bias is not None and call.bias.shape[-2:-1] == (length,) and not whole_bias:
        options["bias"] = context.shard(leaves["bias"], -2)
    out, lse = context.attention(**options, layout=call.layout, return_lse=True)
    out, lse = _from_layout(out, call.layout), lse[None] if call.layout == "thd" else lse

    outputs, upstream = [out], [shard(call.out_gradient)]
    if call.lse_gradient is not None:
        outputs, upstream = [out, lse], [*upstream, shard(call.lse_gradient)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    results = {"out": out.detach(), "lse": lse.detach()}
    results |= {"d" + name: x for name, x in zip(leaves, gradients, strict=True)}
    return results, context.shard(torch.arange(length), 0), context.explain()


@job
def round_trip(group, arrays, dim):
    context = ContextParallel(mw.causal(), torch.as_tensor(arrays[0]).shape[dim], group)
    return [context.unshard(context.shard(x, dim), dim) for x in arrays]


@job
def unshard_gradient(group, length):
    context = ContextParallel(mw.causal(), length, group)
    x = context.shard(torch.zeros(2, length), 1).requires_grad_()
    weights = (dist.get_rank(group) + 1) * torch.arange(length)
    (context.unshard(x, 1) * weights).sum().backward()
    return context.unshard(x.grad, 1)


@job
def drawn_dropout(group, length, checkpointed):
    """Each rank's generator is in a state of its own."""
    context = ContextParallel(mw.causal(), length, group)
    inputs = shares(context, length)
    torch.manual_seed(dist.get_rank(group))
    results = []
    for _ in range(2):
        if checkpointed:
            out = checkpoint(context.attention, *inputs, dropout=0.5, use_reentrant=False)
        else:
            out = context.attention(*inputs, dropout=0.5)
        results += [out.detach(), *torch.autograd.grad(out.square().sum(), inputs)]
    return [context.unshard(x, 2) for x in results]


@job
def in_modes(group, length):
    """One object serves inference first, and then training, autocast and a compiled function."""
    with torch.inference_mode():
        context = ContextParallel(mw.window(9, 0), length, group)
        inputs = [x.detach() for x in shares(context, length, dtype=torch.float32)]
        results = {"inference": context.unshard(context.attention(*inputs), 2).clone()}
    whole = normal(1, 2, length, 4).requires_grad_()
    _, k, v = shares(context, length, dtype=torch.float32)
    q = context.shard(whole, 2)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = context.attention(q, k, v)
    compiled = torch.compile(lambda *x: context.attention(*x) * 1, backend="eager")(q, k, v)
    (compiled + autocast).sum().backward()
    for name, out in (("autocast", autocast), ("compiled", compiled)):
        results[name] = context.unshard(out.detach(), 2)
    return results


class Watch(TorchDispatchMode):
    """Notes the bytes that each all-to-all brings, and the most that new tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.received, self.peak, self._storages = [], 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if "alltoall" in str(function):
            self.received.append(arguments[0].nbytes)
        elif torch.is_tensor(result) and not function._schema.returns[0].alias_info:
            storage = result.untyped_storage()
            reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self._storages.add(reference)
            held = (torch.UntypedStorage._new_with_weak_ptr(x.cdata) for x in self._storages)
            self.peak = max(self.peak, sum(x.nbytes() for x in held if x is not None))
        return result


@job
def watched(group, mask, length):
    """What each pass received and held, what was kept between them, and what explain said."""
    context = ContextParallel(mask, length, group)
    inputs = shares(context, length, heads=2, size=64, dtype=torch.float32)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with Watch() as forward, hooks:
        out = context.attention(*inputs)
    with Watch() as backward:
        out.backward(out)
    return {
        "received": (forward.received, backward.received),
        "peaks": (forward.peak, backward.peak),
        "saved": sum(x.nbytes for x in saved),
        "share": inputs[0].nbytes,
        "report": context.explain(key_heads=2, head_size=64, dtype=torch.float32),
    }


@job
def order_of_events(group):
    """When transfers start, when they are waited for, and when kernels run."""
    context = ContextParallel(mw.causal(), 40, group)
    events, start = [], dist.all_to_all_single

    def noting(event, function):
        return lambda *arguments, **options: events.append(event) or function(*arguments, **options)

    def transfer(*arguments, **options):
        return SimpleNamespace(wait=noting("wait", start(*arguments, **options).wait))

    with (
        patch.object(dist, "all_to_all_single", noting("start", transfer)),
        patch.object(_native, "forward", noting("kernel", _native.forward)),
        patch.object(_native, "backward", noting("kernel", _native.backward)),
    ):
        context.attention(*shares(context, 40)).sum().backward()
    return events


@job
def construct(group, usual, last_ranks):
    """Returns the error, and whether the group still works."""
    is_last = dist.get_rank(group) == dist.get_world_size(group) - 1
    error = raised(ContextParallel, *(last_ranks if is_last else usual), group)
    return error, _still_works(group)


MISTAKES = {
    "heads": lambda c, q, k, v: c.attention(q[:, :1], k[:, :1], v[:, :1]),
    "value size": lambda c, q, k, v: c.attention(q, k, v[..., :3]),
    "dtype": lambda c, q, k, v: c.attention(q.float(), k.float(), v.float()),
    "tokens": lambda c, q, k, v: c.attention(q, k[:, :, 1:], v[:, :, 1:]),
    "axes": lambda c, q, k, v: c.attention(q[0], k, v),
    "numpy": lambda c, q, k, v: c.attention(q.detach().numpy(), k, v),
    "no gradient": lambda c, q, k, v: torch.no_grad()(c.attention)(q, k, v),
    "dropout": lambda c, q, k, v: c.attention(q, k, v, dropout=0.2, seed=1),
    "seed": lambda c, q, k, v: c.attention(q, k, v, dropout=0.1, seed=2),
    "option": lambda c, q, k, v: c.attention(q, k, v, mask=mw.causal()),
    "bias": lambda c, q, k, v: c.attention(q, k, v, bias=torch.zeros(3, 3)),
    "sinks": lambda c, q, k, v: c.attention(q, k, v, sinks=torch.zeros(3)),
    "device": lambda c, q, k, v: c.attention(q, k.to("meta"), v),
    "unshard": lambda c, q, k, v: c.unshard(q, 2),
    "mixed dtypes": lambda c, q, k, v: c.attention(q, k.float(), v),
    "range": lambda c, q, k, v: c.attention(q, k, v, dropout=2),
    "bias heads": lambda c, q, k, v: c.attention(q, k, v, bias=torch.zeros(3, 1, 1)),
    "batch": lambda c, q, k, v: c.attention(q.expand(3, -1, -1, -1), k, v),
    "unshard tokens": lambda c, q, k, v: c.unshard(q, 1),
    "shard tokens": lambda c, q, k, v: c.shard(q, 2),
    "shard dim": lambda c, q, k, v: c.shard(q, 4),
}


@job
def make_mistake(group, name, on_all_ranks):
    context = ContextParallel(mw.causal(), 30, group, batch=1)
    inputs = shares(context, 30)
    if on_all_ranks or dist.get_rank(group) == dist.get_world_size(group) - 1:
        error = raised(MISTAKES[name], context, *inputs)
    else:
        error = raised(context.attention, *inputs, dropout=0.1 * (name in "dropout seed"), seed=1)
    return error, _still_works(group)


@job
def mix_up(group, what):
    """The first rank uses another object, or goes on without its backward pass."""
    first, second = (ContextParallel(mw.window(left, 0), 30, group) for left in (1, 2))
    inputs = shares(first, 30)
    out = first.attention(*inputs)
    if dist.get_rank(group) == 0:
        error = raised(second.attention if what == "object" else first.attention, *inputs)
    else:
        error = raised(first.attention, *inputs) if what == "object" else raised(out.sum().backward)
    return error, _still_works(group)


def _still_works(group):
    context = ContextParallel(mw.causal(), 7, group)
    return context.unshard(context.shard(range(7), 0), 0).tolist() == list(range(7))


def lose_a_rank(how, seconds):
    """The last rank stalls, or dies once keys have begun to travel. Returns the error."""
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    context = ContextParallel(mw.causal(), 400, group)
    inputs = shares(context, 400)
    if dist.get_rank() == RANKS - 1:
        if how == "stalls":
            return time.sleep(seconds)
        _native.forward = lambda *arguments: os._exit(1)
    return raised(lambda: context.attention(*inputs).sum().backward())


@job
def train_example(group, folder, ranks_per_row):
    """The losses of two steps, and the first one's gradients."""
    sys.path.insert(0, folder)
    import context_parallel as example

    model = example.make_model().double()
    rows = example.make_rows(700, 2 * RANKS // ranks_per_row)
    steps = example.train(model, rows, ranks_per_row, torch.device("cpu"))
    first = next(steps)
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    return [first, *steps], gradients


@job
def share_prefixes_in_parallel(group, wrapper):
    """The gradients of a wrapped model that shares, and of eager attention on all ranks' rows."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    from maskwise.transformers import share_prefixes, token_counts
    from tiny_models import random_tokens, tiny_model

    # The second rank has nothing to share, and so takes another route through the same modules.
    batches = [random_tokens(3, 12, seed=rank) for rank in range(2)]
    batches[0][:, :8] = batches[0][0, :8]
    eager, ours = tiny_model("llama"), share_prefixes(tiny_model("llama"))
    (sum(eager(ids, labels=ids).loss for ids in batches) / 2).backward()
    if wrapper == "DDP":
        wrapped = torch.nn.parallel.DistributedDataParallel(ours, process_group=group)
    else:
        for module in (*ours.model.layers, ours.model, ours.lm_head, ours):
            wrapped = fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    ids = batches[dist.get_rank(group)]
    for _ in range(2):
        ours.zero_grad()
        wrapped(ids, labels=ids).loss.backward()
    found = [x.grad if wrapper == "DDP" else x.grad.full_tensor() for x in ours.parameters()]
    return found, [x.grad for x in eager.parameters()], token_counts(ours).saved

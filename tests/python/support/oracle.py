"""Attention as plain float64 math with hidden pairs left out, and how far from it we may be.

The tolerance is twice the error of the same math in the inputs' dtype, or three times for
gradients, plus a small absolute term.
"""

import math

import torch

from dropout_pattern import kept_pairs
from mask_specs import evaluate

# The absolute term, relative to the size of the numbers that a result is made from: one rounding of
# a 16-bit result, or a few of a float32 sum. Plain float64 math is the oracle and so has no error
# to double, which leaves this term to cover all of ours.
ABSOLUTE = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 8 * 2**-23,
    torch.float64: 256 * 2**-52,
}

# A bias this large absorbs a float32 score, and results are defined to show that rounding.
ABSORBING = 2.0**29


class Oracle:
    """`exact` holds a call's "out", "lse", and gradients "dq", "dk", "dv", "dbias" and "dsinks"."""

    def __init__(self, call):
        self.call = call
        self.visible, self.added = map(torch.tensor, evaluate(call.mask, call.shape, call.bias))
        self.scale = max(call.q.shape[-1], 1) ** -0.5 if call.scale is None else call.scale
        total = self.added if call.bias is None else self.added + call.bias.double()
        level = _row_max(total.where(self.visible, -math.inf)).abs().nan_to_num(0, 0)
        self.absorbed = (level >= ABSORBING) & (call.dtype != torch.float64)
        # Adding a bias of -1e4, say, costs every score in its row that many roundings.
        self.bias_rounding = torch.finfo(sum_type(call.dtype)).eps * _largest(
            level.where(~self.absorbed & (level < 2.0**60), 0)
        )
        self.exact, self.weights = self._math(torch.float64)
        self.plain = dict(self.exact) if call.dtype == torch.float64 else self._math(call.dtype)[0]
        for name, x in call.differentiable().items():
            self.plain["d" + name] = self.plain["d" + name].to(x.dtype)

    def check(self, results):
        for name, result in results.items():
            exact = self.exact[name]
            assert result.shape == exact.shape, name
            result, finite = result.double(), exact.isfinite()
            assert torch.equal(result.isfinite(), finite), f"{name} is finite in other places"
            if name == "lse":
                empty = ~self.visible.any(-1)
                assert (result[empty] == -math.inf).all(), "lse of a row that sees nothing"
            unit = exact.abs().clamp(min=1) if name == "lse" else 1
            error = _largest(((result - exact) / unit)[finite])
            plain_error = _largest(((self.plain[name].double() - exact) / unit)[finite])
            factor = 3 if name.startswith("d") else 2
            absolute = (ABSOLUTE[self.call.dtype] + self.bias_rounding) * self._size(name)
            if name == "lse":
                absolute = ABSOLUTE[sum_type(self.call.dtype)] + self.bias_rounding
            limit = factor * plain_error + absolute
            assert error <= limit, f"{name} is off by {error:.3g}; plain math by {plain_error:.3g}"
        self._check_zeros(results)

    def _check_zeros(self, results):
        """What nothing contributes to is exactly 0, not merely small."""
        for name in {"out", "dq"} & results.keys():
            assert (results[name][~self.visible.any(-1)] == 0).all(), f"{name} of an empty row"
        for name in {"dk", "dv"} & results.keys():
            unseen = self._by_key(self.visible.double(), results[name]) == 0
            assert (results[name][unseen] == 0).all(), f"{name} of a key that no query sees"

    def _by_key(self, pairs, like):
        """Sums over all the queries that share a key of `like`."""
        sums = pairs.sum(2).unflatten(1, (like.shape[1], self.call.group)).sum(2)
        return sums.sum_to_size(like.shape[:3])

    def _size(self, name):
        """The size of a result, or of the terms that cancel in it.

        A score's gradient is weight * (dO . v - dO . out), which feels the rounding of the stored
        output even where the difference is 0. Those errors add up as a root of squares.
        """
        call, size = self.call, max(1, _largest(self.exact[name]))
        if name in ("out", "lse", "dv"):
            return size
        noise = (call.out_gradient * self.exact["out"]).nan_to_num(0, 0, 0).square().sum(-1, True)
        weights = self.weights.nan_to_num(0)
        if name == "dq":
            squares = noise * self.scale**2 * _mean_square(call.k)
        elif name == "dk":
            squares = self._by_key(weights**2 * noise, call.k)
            squares = squares * self.scale**2 * _mean_square(call.q)
        elif name == "dbias":
            squares = (weights * noise).sum_to_size(call.bias.shape)
        else:
            squares = noise.sum((0, 2, 3))
        return max(size, math.sqrt(_largest(squares)))

    def _math(self, dtype):
        call, visible, wide = self.call, self.visible, sum_type(dtype)
        leaves = {
            name: x.detach().to(wide).requires_grad_() for name, x in call.differentiable().items()
        }
        q = leaves["q"]
        k, v = (leaves[name].repeat_interleave(call.group, 1) for name in "kv")
        # A product of matrices would spread NaN through hidden pairs, as 0 * NaN.
        by_pair = not all(x.isfinite().all() for x in (q, k, v, call.out_gradient))

        def rounded(x):
            return x.to(dtype).to(wide)

        def pairs(x):
            return x.where(visible[..., None], 0)

        scores = (pairs(q[:, :, :, None]) * pairs(k[:, :, None])).sum(-1) if by_pair else q @ k.mT
        scores = rounded(rounded(scores) * self.scale)
        if call.softcap is not None:
            scores = rounded(call.softcap * torch.tanh(scores / call.softcap))
        scores = scores + self.added.to(wide) + leaves.get("bias", 0)
        scores = scores.where(visible, -math.inf)
        rounding = (scores.float().to(wide) - scores).detach()
        scores = scores + rounding.where(self.absorbed & visible, 0)

        seen = visible.any(-1, keepdim=True)
        logits = scores.where(seen, 0)
        if call.sinks is not None:
            logits = torch.cat([logits, leaves["sinks"][:, None, None].expand(seen.shape)], -1)
        top = _row_max(logits.detach())
        powers = (logits - top).exp()
        total = powers.sum(-1, keepdim=True)
        lse = (top + total.log()).where(seen, -math.inf)[..., 0]
        weights = rounded((powers / total)[..., : call.shape[3]].where(visible, 0))

        kept = weights
        if call.dropout > 0:
            pattern = torch.tensor(kept_pairs(call.seed, call.dropout, call.shape))
            kept = rounded(weights * pattern * (0 if call.dropout == 1 else 1 / (1 - call.dropout)))
        out = pairs(kept[..., None] * pairs(v[:, :, None])).sum(-2) if by_pair else kept @ v

        outputs, upstream = [out], [call.out_gradient.to(wide)]
        if call.lse_gradient is not None:
            outputs, upstream = [out, lse], [*upstream, call.lse_gradient.to(wide)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results = {"out": rounded(out.detach()), "lse": lse.detach()}
        results |= {"d" + name: x for name, x in zip(leaves, gradients, strict=True)}
        return results, weights.detach()


def sum_type(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def _row_max(x):
    return x.amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros((*x.shape[:-1], 1))


def _largest(x):
    """The largest finite magnitude."""
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _mean_square(x):
    return x.double().nan_to_num(0, 0, 0).square().sum().item() / max(x.numel(), 1)

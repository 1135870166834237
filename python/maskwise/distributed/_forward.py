"""The forward pass of one rank: runs the pieces, and merges their results."""

from torch import Tensor

from ..torch import _native
from . import _softmax
from ._call import Call
from ._schedule import with_keys


def forward(call: Call, inputs: _native.Inputs) -> tuple[Tensor, Tensor]:
    """Returns the output and the statistics, as the kernels would over all keys at once."""
    q, own_k, own_v, bias, sinks = inputs
    for piece, k, v in with_keys(call.pieces, own_k, own_v, call.axis):
        operands = call.operands(piece, q, k, v, bias)
        part, _, part_statistics, _ = _native.forward(
            operands, piece.plan, call.options, call.seed, False, True
        )
        del k, v, operands  # Their memory serves the next stage.
        assert part_statistics is not None
        if piece.exchange is None:
            out, statistics = part, part_statistics
            continue
        out = out.to(statistics.dtype)
        before = piece.rows.take(statistics, 2)
        after = _softmax.join(before, part_statistics)
        merged = piece.rows.take(out, call.axis)
        call.by_rows(merged).mul_(_softmax.share(before, after)).addcmul_(
            call.by_rows(part), _softmax.share(part_statistics, after)
        )
        piece.rows.put(out, call.axis, merged)
        piece.rows.put(statistics, 2, after)
        del part, merged
    if sinks is not None:
        before = statistics
        statistics = _softmax.join(before, _softmax.of_sinks(sinks, before))
        call.by_rows(out).mul_(_softmax.share(before, statistics))
    return out.to(q.dtype), statistics

"""Compares every text model type of Transformers with eager attention, and prints a table.

`make sweep` runs it on all of them, or on those in TYPES. It fails if any is wrong.
"""

import sys
import warnings
from collections import defaultdict

import torch
import transformers

import model_checks as checks
from tiny_models import (
    kernel_calls,
    loaded_twin,
    model_classes,
    random_tokens,
    text_model_types,
    tiny_model,
)

EQUAL, REFUSED, WRONG, CRASHED, UNTESTED = "equal", "refused", "WRONG", "CRASHED", "-"
COLUMNS = ("Attention", "Padded, with gradients", "`generate`", "Packed")


def sweep(model_type):
    """A verdict for each of COLUMNS, or None if Transformers can't run a tiny one by itself."""
    heads = [_sweep_head(model_type, built_by) for built_by in model_classes(model_type)]
    columns = list(zip(*filter(None, heads), strict=True))
    if not columns:
        return None
    return "maskwise" if any(columns[0]) else "its own", *map(_worst, columns[1:])


def _sweep_head(model_type, built_by):
    try:
        eager = tiny_model(model_type, built_by)
        inputs, real = checks.padded_inputs(eager)
        expected = checks.outputs_and_gradients(eager, inputs, real)
        assert all(x.isfinite().all() for x in expected)
    except Exception as error:
        _log(model_type, "no tiny model", error)
        return None
    ours = loaded_twin(eager)
    with kernel_calls() as kernel:
        padded = _verdict(
            model_type, lambda: expected, lambda: checks.outputs_and_gradients(ours, inputs, real)
        )
    with torch.no_grad():
        generating = [
            _verdict(
                model_type,
                lambda cache=cache: [checks.generated_logits(eager, cache_implementation=cache)],
                lambda cache=cache: [checks.generated_logits(ours, cache_implementation=cache)],
            )
            for cache in (None, "static")
            if eager.can_generate()
        ]
        packed = _packed_verdicts(model_type, eager, ours)
    return kernel.called, padded, _worst(generating), _worst(packed)


def _packed_verdicts(model_type, eager, ours):
    lengths = (5, 2, 7)
    tokens = random_tokens(1, sum(lengths))
    target = {"decoder_input_ids": tokens} if eager.config.is_encoder_decoder else {}
    positions, offsets = checks.packed_positions(lengths), checks.offsets(lengths)
    spellings = (
        {"position_ids": positions},
        {"position_ids": positions, "attention_mask": torch.ones_like(tokens)},
        {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    )

    def alone():
        parts = [dict.fromkeys(("input_ids", *target), x) for x in tokens.split(lengths, 1)]
        return [torch.cat([eager(**part)[0] for part in parts], 1)]

    return [
        _verdict(type(ours).__name__, alone, lambda x=x: [ours(input_ids=tokens, **target, **x)[0]])
        for x in spellings
    ]


def _verdict(model_type, expect, compute):
    try:
        torch.manual_seed(0)
        expected = expect()
    except Exception:
        return UNTESTED
    try:
        torch.manual_seed(0)
        for ours, theirs in zip(compute(), expected, strict=True):
            checks.assert_close(ours, theirs)
    except Exception as error:
        if isinstance(error, ValueError) and "maskwise" in str(error):
            return REFUSED
        verdict = WRONG if isinstance(error, AssertionError) else CRASHED
        _log(model_type, verdict, error)
        return verdict
    return EQUAL


def _worst(verdicts):
    return next((x for x in (WRONG, CRASHED, REFUSED, EQUAL) if x in verdicts), UNTESTED)


def _log(model_type, verdict, error):
    reason = " ".join(str(error).split())[:200]
    print(f"{model_type}: {verdict}: {type(error).__name__}: {reason}", file=sys.stderr, flush=True)


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups = defaultdict(list)
    for model_type in model_types:
        groups[sweep(model_type)].append(model_type)
    unbuilt = groups.pop(None, [])
    print(f"| {' | '.join(COLUMNS)} | Count | Model types |\n{'|---' * (len(COLUMNS) + 2)}|")
    for verdicts, names in sorted(
        groups.items(), key=lambda x: (x[0][0] != "maskwise", -len(x[1]))
    ):
        print(f"| {' | '.join(verdicts)} | {len(names)} | {', '.join(names)} |")
    print(f"\nUntested, as no tiny one ran ({len(unbuilt)}): {', '.join(unbuilt)}.")
    return any(WRONG in verdicts or CRASHED in verdicts for verdicts in groups)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or text_model_types()))

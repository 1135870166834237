"""Compares every text model type of Transformers with eager attention, and prints a table.

`make sweep` runs it on all of them, or on those in TYPES. It fails if any is wrong.
"""

import inspect
import sys
import warnings
from collections import defaultdict
from functools import partial

import torch
import transformers

import model_checks as checks
from maskwise.transformers import share_prefixes, token_counts
from tiny_models import (
    kernel_calls,
    loaded_twin,
    model_classes,
    random_tokens,
    text_model_types,
    tiny_model,
)

EQUAL, REFUSED, WRONG, CRASHED, UNTESTED = "equal", "refused", "WRONG", "CRASHED", "-"
UNSHARED = "unshared"
COLUMNS = ("Attention", "Padded, with gradients", "`generate`", "Packed", "Shared prefixes")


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
    shared = _shared_verdict(model_type, eager, ours)
    return kernel.called, padded, _worst(generating), _worst(packed), shared


def _shared_verdict(model_type, eager, ours):
    """Equal only if tokens were saved too. Without a saving, there has to be a notice."""
    inputs = checks.shared_inputs()
    real = inputs["attention_mask"].bool()
    names = inspect.signature(eager.forward).parameters
    if eager.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    elif "labels" in names and eager.can_generate():
        counted = real & real.roll(1, 1)  # Eager attention has other states at padding.
        inputs["labels"] = inputs["input_ids"].masked_fill(~counted, -100)
    if hasattr(eager.config, "output_router_logits") and not eager.config.is_encoder_decoder:
        inputs["output_router_logits"] = True
    prompts = {name: inputs[name][[1, 5, 0, 1]] for name in ("input_ids", "attention_mask")}

    def train(model, **options):
        output = model(**inputs, **options)
        states = next(x for x in output.values() if x.ndim == 3)[real]
        losses = [x for x in output.values() if torch.is_tensor(x) and x.ndim == 0]
        return [states, *losses, checks.gradients(model, states + sum(losses))]

    @torch.no_grad()
    def generate(model, cache):
        return [checks.generated_logits(model, **prompts, cache_implementation=cache)]

    runs = [train]
    if eager.can_generate():
        runs += [partial(train, use_cache=False)]
        runs += [partial(generate, cache=cache) for cache in (None, "static")]
    verdicts = []
    for run in runs:
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            share_prefixes(ours)
            verdict = _verdict(model_type, partial(run, eager), partial(run, ours))
        if verdict == EQUAL and token_counts(ours).saved == 0:
            is_told = any("can't share prefixes" in str(x.message) for x in notices)
            verdict = UNSHARED if is_told else WRONG
            if not is_told:
                _log(model_type, verdict, AssertionError("Nothing was saved, and nothing said."))
        verdicts.append(verdict)
    return _worst(verdicts)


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
    return next((x for x in (WRONG, CRASHED, REFUSED, UNSHARED, EQUAL) if x in verdicts), UNTESTED)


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
    ordered = sorted(groups.items(), key=lambda x: (x[0][0] != "maskwise", -len(x[1])))
    print(f"| Group | Types | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for number, (verdicts, names) in enumerate(ordered, 1):
        print(f"| {number} | {len(names)} | {' | '.join(verdicts)} |")
    print("\nThe types of each group:\n")
    for number, (_, names) in enumerate(ordered, 1):
        print(f"{number}. {', '.join(names)}")
    print(f"\nUntested, as no tiny one ran ({len(unbuilt)}): {', '.join(unbuilt)}.")
    return any(WRONG in verdicts or CRASHED in verdicts for verdicts in groups)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or text_model_types()))

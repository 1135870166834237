"""However a packing is stated, each document comes out as it does alone, or the call is refused."""

import copy
import itertools

import peft
import pytest
import torch
import transformers

from maskwise.transformers import enable, fuse
from model_checks import (
    DOCUMENTS,
    LENGTH,
    assert_close,
    each_alone,
    gradients,
    offsets,
    packed_positions,
    padding_mask,
)
from tiny_models import enabled_twin, kernel_calls, loaded_twin, random_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*gains nothing")

DECODERS = ["llama", "mistral", "gemma2", "gemma3", "gpt_oss", "gpt2", "opt", "llama4_text"]
ENCODERS = ["bert", "roberta", "modernbert", "distilbert", "mpnet"]


def spellings(tokens, first):
    positions = packed_positions(first=first)
    examples = [{"input_ids": part} for part in tokens[0].split(DOCUMENTS)]
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return [
        {"position_ids": positions},
        {"position_ids": positions, "use_cache": False},
        {"position_ids": positions.int(), "attention_mask": torch.ones_like(tokens)},
        {"cu_seq_lens_q": offsets()},
        {"seq_idx": torch.repeat_interleave(torch.tensor(DOCUMENTS))[None]},
        {**flatten(examples), "labels": None, "position_ids": positions},
    ]


def assert_equals_alone(eager, ours, tokens, output):
    expected = each_alone(eager, tokens)
    assert_close(output, expected)
    assert_close(gradients(ours, output), gradients(eager, expected))


@pytest.mark.parametrize("twin", [loaded_twin, enabled_twin])
@pytest.mark.parametrize("model_type", DECODERS + ENCODERS)
def test_every_spelling_equals_each_document_alone(model_type, twin):
    eager = tiny_model(model_type)
    ours, tokens = twin(eager), random_tokens(1, LENGTH)
    for spelling in spellings(tokens, first=2 if model_type in ("roberta", "mpnet") else 0):
        with kernel_calls() as kernel:
            output = ours(**{"input_ids": tokens, **spelling}).logits
        assert kernel.call_count == (0 if model_type == "mpnet" else 2)
        assert_equals_alone(eager, ours, tokens, output)


@torch.no_grad()
def test_a_text_model_packs_beside_a_tower_with_its_own_attention():
    eager, tokens = tiny_model("granite_speech"), random_tokens(1, LENGTH)
    for twin in (loaded_twin, enabled_twin):
        output = twin(eager)(input_ids=tokens, cu_seq_lens_q=offsets()).logits
        assert_close(output, each_alone(eager, tokens))


def test_t5s_encoder_packs():
    eager = tiny_model("t5", transformers.T5EncoderModel)
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    assert_equals_alone(eager, ours, tokens, ours(tokens, cu_seq_lens_q=offsets())[0])


def test_positions_from_zero_are_moved_for_roberta():
    eager = tiny_model("roberta")
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    with pytest.warns(UserWarning, match="position_ids_start=2"):
        output = ours(tokens, position_ids=packed_positions()).logits
    assert_equals_alone(eager, ours, tokens, output)


@torch.no_grad()
def test_rows_share_one_packing_or_have_their_own():
    eager = tiny_model("llama")
    ours, tokens = enabled_twin(eager), random_tokens(2, LENGTH)
    alike = each_alone(eager, tokens)
    assert_close(ours(tokens, None, packed_positions()).logits, alike)
    assert_close(ours(tokens, cu_seq_lens_q=offsets().tolist()).logits, alike)
    embedded = ours.get_input_embeddings()(tokens)
    assert_close(ours(inputs_embeds=embedded, position_ids=packed_positions()).logits, alike)
    own = torch.cat([alike[:1], each_alone(eager, tokens[1:], (10, 4))])
    assert_close(ours(tokens, cu_seq_lens_q=offsets((*DOCUMENTS, 10, 0, 4))).logits, own)


@pytest.mark.parametrize(
    ("model_type", "is_compiled"),
    [("llama", False), ("llama", True), ("modernbert", False), ("distilbert", False)],
)
@torch.no_grad()
def test_a_base_models_forward_may_be_called_directly(model_type, is_compiled):
    eager = tiny_model(model_type).base_model
    forward, tokens = enabled_twin(eager).forward, random_tokens(1, LENGTH)
    if is_compiled:
        forward = torch.compile(forward, fullgraph=True, backend="eager")
    for extra in ({}, {"cu_seq_lens_q": offsets()}):
        output = forward(tokens, position_ids=packed_positions(), **extra)[0]
        assert_close(output, each_alone(eager, tokens))


@torch.no_grad()
def test_packed_rows_may_be_padded_on_either_side():
    eager = tiny_model("llama4_text")
    tokens, pad = random_tokens(1, LENGTH), torch.nn.functional.pad
    output = enabled_twin(eager)(
        pad(tokens, (3, 2)),
        attention_mask=pad(torch.ones_like(tokens), (3, 2)),
        position_ids=pad(packed_positions(), (3, 2), value=1),
    ).logits
    assert_close(output[:, 3:-2], each_alone(eager, tokens))


@torch.no_grad()
def test_cached_tokens_belong_to_the_first_document():
    eager = tiny_model("gpt2")
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    cache = transformers.DynamicCache()
    ours(tokens[:, :3], past_key_values=cache)
    rest = {"past_key_values": cache, "cu_seq_lens_q": offsets((2, 1, 8))}
    with pytest.raises(ValueError, match=r"cu_seq_lens_k .* expected the same"):
        ours(tokens[:, 3:], **rest, cu_seq_lens_k=offsets())
    assert_close(ours(tokens[:, 3:], **rest).logits, each_alone(eager, tokens)[:, 3:])


@pytest.mark.parametrize("kind", ["holes", "gaps", "repeats"])
@torch.no_grad()
def test_positions_that_do_not_restart_are_one_sequence(kind):
    eager = tiny_model("llama")
    mask = padding_mask()
    mask[0, 3:5] = 0
    counted = mask.cumsum(1) - 1
    positions = {
        "holes": counted.masked_fill(mask == 0, 1),
        "gaps": counted * 3,
        "repeats": (counted + 1) // 2,
    }[kind]
    inputs = {"attention_mask": mask, "position_ids": positions}
    ours, theirs = (x(random_tokens(3, LENGTH), **inputs)[0] for x in (enabled_twin(eager), eager))
    assert_close(ours[mask.bool()], theirs[mask.bool()])


@torch.no_grad()
def test_three_axes_of_positions_are_one_sequence():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    eager = tiny_model("qwen2_vl_text", transformers.Qwen2VLTextModel, rope_parameters=rope)
    inputs = {"input_ids": random_tokens(1, 8), "position_ids": random_tokens(3, 1, 8) % 4}
    assert_close(enabled_twin(eager)(**inputs)[0], eager(**inputs)[0])


@pytest.mark.parametrize("mode", ["reentrant", "checkpointed", "compiled", "both"])
@pytest.mark.parametrize("model_type", ["gpt2", "roberta"])
def test_packing_holds_under_checkpointing_and_compilation(model_type, mode, monkeypatch):
    torch.compiler.reset()
    monkeypatch.delattr("maskwise.transformers._structure.Request.to_array")
    eager = tiny_model(model_type)
    ours, tokens = enabled_twin(eager).train(), random_tokens(1, LENGTH)
    if mode != "compiled":
        ours.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    if mode in ("compiled", "both"):
        ours.compile(fullgraph=True, backend="aot_eager")
    first = 2 if model_type == "roberta" else 0
    inputs = {"attention_mask": torch.ones_like(tokens), "use_cache": mode == "compiled"}
    output = ours(tokens, position_ids=packed_positions(first=first), **inputs).logits
    assert_equals_alone(eager, ours, tokens, output)
    with torch.compiler.set_stance("fail_on_recompile"):
        output = ours(tokens, position_ids=packed_positions((9, 5), first), **inputs).logits
    assert_close(output, each_alone(eager, tokens, (9, 5)))


@pytest.mark.parametrize(
    ("model_type", "built_by", "reason"),
    [
        ("bart", None, "cross-attention"),
        ("bart", transformers.BartForCausalLM, "takes no position_ids"),
        ("lfm2", None, "mixes tokens"),
        ("mobilebert", None, "mixes tokens"),
        ("gpt_neo", None, "its own attention"),
        ("deberta-v2", None, "makes its masks itself"),
    ],
)
def test_a_model_that_would_leak_refuses_only_packed_rows(model_type, built_by, reason):
    eager = tiny_model(model_type, built_by)
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    with pytest.raises(ValueError, match=reason):
        ours(tokens, position_ids=packed_positions())
    assert_close(ours(tokens, position_ids=packed_positions([LENGTH]))[0], eager(tokens)[0])


@pytest.mark.parametrize("bad", [[0, 9, 5, 14], [0, 5, 15], [5, 14], [[0, 14]], [0.0, 14.0], [0]])
def test_bad_offsets_are_named(bad):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        enabled_twin(tiny_model("llama"))(random_tokens(1, LENGTH), cu_seq_lens_q=torch.tensor(bad))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interrupted_call_leaves_no_packing_behind(error):
    eager = tiny_model("llama")
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)

    def interrupt(*_):
        raise error

    with ours.model.norm.register_forward_pre_hook(interrupt), pytest.raises(error):
        ours(tokens, position_ids=packed_positions())
    options = {"max_new_tokens": 2, "cache_implementation": "static", "output_logits": True}
    found, expected = (
        x.generate(tokens, return_dict_in_generate=True, **options).logits for x in (ours, eager)
    )
    assert_close(torch.stack(found), torch.stack(expected))
    assert_close(ours(tokens).logits, eager(tokens).logits)


def _by(route, eager):
    """The model on that route. A hook makes a fused one run its own layers."""
    model = copy.deepcopy(eager)
    model = enable(model) if "enabled" in route else model
    model = fuse(model) if "fused" in route else model
    if "hooked" in route:
        linears = [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
        linears[0].register_forward_hook(lambda *_: None)
    if "compiled" in route:
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend="eager")
    return model


def _numbered(lengths=DOCUMENTS):
    return torch.repeat_interleave(torch.tensor(lengths))[None] + 1


ROUTES = ["enabled", "fused", "fused enabled", "fused hooked", "fused enabled hooked"]


@pytest.mark.filterwarnings("ignore:maskwise", "ignore:The documents")
@pytest.mark.parametrize(
    ("model_type", "route"),
    [
        *itertools.product(["bert", "roberta", "distilbert", "mpnet"], ROUTES),
        ("roberta", "fused compiled"),
    ],
)
@torch.no_grad()
def test_every_route_reads_a_packing_alike(model_type, route):
    eager, lengths = tiny_model(model_type), (7, 1, 12)
    ours, tokens = _by(route, eager), random_tokens(1, 20)
    examples = [{"input_ids": part} for part in tokens[0].split(lengths)]
    for spelling in (
        {**transformers.DataCollatorWithFlattening()(examples), "labels": None},
        {"cu_seq_lens_q": offsets(lengths)},
        {"attention_mask": _numbered(lengths), "position_ids": packed_positions(lengths)},
        {"seq_idx": _numbered(lengths)[0]},
    ):
        output = ours(**{"input_ids": tokens, **spelling}).logits
        assert_close(output, each_alone(eager, tokens, lengths))


@pytest.mark.parametrize(
    ("model_type", "route", "reason"),
    [
        ("bart", "fused", "cross-attention"),
        ("roformer", "fused", "takes no position_ids"),
        ("layoutlm", "fused hooked", "has a hook"),
    ],
)
@pytest.mark.filterwarnings("ignore:maskwise")
def test_a_fused_route_that_would_leak_refuses(model_type, route, reason):
    with pytest.raises(ValueError, match=f"packed.*{reason}"):
        _by(route, tiny_model(model_type))(random_tokens(1, LENGTH), cu_seq_lens_q=offsets())


@pytest.mark.parametrize("model_type", ["llama", "opt", "gpt2", "bert", "mpnet"])
@torch.no_grad()
def test_a_mask_may_number_the_documents(model_type):
    eager, pad = tiny_model(model_type), torch.nn.functional.pad
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    for mask in (_numbered(), _numbered().to(torch.uint8), _numbered().float()):
        output = ours(pad(tokens, (3, 2)), attention_mask=pad(mask, (3, 2))).logits
        assert_close(output[:, 3:-2], each_alone(eager, tokens))
    same = torch.full_like(tokens, 2)
    assert_close(ours(tokens, attention_mask=same)[0], eager(tokens, attention_mask=same)[0])
    with pytest.raises(ValueError, match="numbers fall"):
        ours(tokens, attention_mask=_numbered() % 2 + 1)


@torch.no_grad()
def test_a_graph_refuses_what_it_cannot_keep_apart():
    tokens = random_tokens(1, LENGTH)
    compiled = _by("enabled compiled", tiny_model("llama"))
    compiled(tokens, attention_mask=torch.ones_like(tokens))
    with pytest.raises(RuntimeError, match="needs position_ids too"):
        compiled(tokens, attention_mask=_numbered())
    compiled = _by("enabled compiled", tiny_model("mobilebert"))
    compiled(tokens, position_ids=packed_positions([LENGTH]))
    with pytest.raises(RuntimeError, match="mixes tokens"):
        compiled(tokens, position_ids=packed_positions())


def test_each_examples_own_gradient_under_vmap():
    eager = tiny_model("bert")
    ours, tokens, mask = enabled_twin(eager), random_tokens(3, LENGTH), padding_mask()

    def first_logit(states, mask):
        return ours(inputs_embeds=states[None], attention_mask=mask[None]).logits[0, 5, 0]

    states = eager.get_input_embeddings()(tokens)
    logits = eager(inputs_embeds=states, attention_mask=mask).logits
    (wanted,) = torch.autograd.grad(logits[:, 5, 0].sum(), states)
    assert_close(torch.vmap(torch.func.grad(first_logit))(states.detach(), mask), wanted)


@pytest.mark.parametrize("route", ["enabled", "fused enabled", "enabled compiled"])
@torch.no_grad()
def test_positions_that_describe_no_packing_are_one_sequence(route):
    eager = tiny_model("roberta")
    ours, mask, index = _by(route, eager), padding_mask(), torch.arange(LENGTH).expand(3, -1)
    for positions in (0 * index, 0 * index + 3, index // 2, index * 5 % LENGTH, index.flip(1)):
        inputs = {"attention_mask": mask, "position_ids": positions.contiguous()}
        found, wanted = (x(random_tokens(3, LENGTH), **inputs)[0] for x in (ours, eager))
        assert_close(found[mask.bool()], wanted[mask.bool()])


@torch.no_grad()
def test_the_positions_of_padding_do_not_move_robertas():
    eager, pad = tiny_model("roberta"), torch.nn.functional.pad
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    mask, positions = pad(torch.ones_like(tokens), (0, 2)), pad(packed_positions(first=2), (0, 2))
    output = ours(pad(tokens, (0, 2)), attention_mask=mask, position_ids=positions).logits
    assert_close(output[:, :-2], each_alone(eager, tokens))


@torch.no_grad()
def test_offsets_may_count_the_real_tokens_alone():
    eager, lengths = tiny_model("gpt2"), (3, 1, 4)
    tokens, real = random_tokens(2, 8), torch.arange(8) >= torch.tensor([[5], [3]])
    output = enabled_twin(eager)(tokens, attention_mask=real, cu_seq_lens_q=offsets(lengths))
    assert_close(output.logits[real][None], each_alone(eager, tokens[real][None], lengths))


@torch.no_grad()
def test_a_cache_of_several_documents_is_refused():
    eager = tiny_model("llama")
    ours, tokens, cache = enabled_twin(eager), random_tokens(1, LENGTH), transformers.DynamicCache()
    ours(tokens, position_ids=packed_positions(), past_key_values=cache)
    with pytest.raises(ValueError, match="cache holds packed documents"):
        ours(tokens[:, :1], past_key_values=cache)
    cache.crop(-9)
    assert_close(ours(tokens[:, 5:], past_key_values=cache).logits, eager(tokens).logits[:, 5:])


@pytest.mark.parametrize("settings", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_is_refused_only_for_packed_rows(settings):
    settings = settings(task_type="CAUSAL_LM", num_virtual_tokens=2)
    eager = peft.get_peft_model(tiny_model("llama"), settings)
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    with pytest.raises(ValueError, match="learned prompt"):
        ours(tokens, position_ids=packed_positions())
    assert_close(ours(tokens).logits, eager(tokens).logits)


@torch.no_grad()
def test_a_model_that_was_only_given_our_name_finds_documents_in_its_layers():
    eager = tiny_model("llama")
    ours, tokens = copy.deepcopy(eager), random_tokens(1, LENGTH)
    ours.config._attn_implementation = "maskwise"
    assert_close(ours(tokens, position_ids=packed_positions())[0], each_alone(eager, tokens))


@torch.no_grad()
def test_a_two_in_longformers_mask_is_global_attention():
    eager, tokens = tiny_model("longformer"), random_tokens(1, 16)
    mask = torch.ones_like(tokens).index_fill(1, torch.tensor([0, 9]), 2)
    assert_close(enabled_twin(eager)(tokens, mask)[0], eager(tokens, mask)[0])

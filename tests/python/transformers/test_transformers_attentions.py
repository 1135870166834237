"""An enabled model gives eager attention's weights for output_attentions."""

import pytest
import torch

from model_checks import DOCUMENTS, assert_close, gradients, packed_positions, padded_inputs
from tiny_models import enabled_twin, random_tokens, tiny_model


def attentions(output, real):
    """Those of real queries. Eager attention spreads a query that sees nothing over all keys."""
    named = {name: x for name, x in output.items() if name.endswith("attentions") and x}
    return {name: torch.stack(x, 2).transpose(1, 3)[real] for name, x in named.items()}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "gemma2", "gpt_oss", "t5"])
def test_they_equal_eager_attentions_and_so_do_their_gradients(model_type):
    eager = tiny_model(model_type)
    ours = enabled_twin(eager)
    inputs, real = padded_inputs(eager)
    results = []
    for model in (ours, eager):
        output = model(**inputs, output_attentions=True)
        found = attentions(output, real)
        everything = torch.cat([x.flatten() for x in (output[0][real], *found.values())])
        results.append(
            {**found, "logits": output[0][real], "gradients": gradients(model, everything)}
        )
    assert results[0].keys() == results[1].keys() > {"logits", "gradients"}
    for name, wanted in results[1].items():
        assert_close(results[0][name], wanted)
    assert not attentions(ours(**inputs), real)


def test_the_configuration_can_ask_for_them():
    eager = tiny_model("llama")
    eager.config.output_attentions = True
    tokens = random_tokens(2, 5)
    assert_close(enabled_twin(eager)(tokens).attentions[1], eager(tokens).attentions[1])


def test_a_loss_reaches_them_under_checkpointing():
    eager = tiny_model("gpt2").train()
    ours = enabled_twin(eager)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    found = []
    for model in (ours, eager):
        output = model(random_tokens(2, 5), output_attentions=True, use_cache=False)
        found.append(torch.autograd.grad(output.logits.square().sum(), output.attentions[0])[0])
    assert_close(*found)


def test_packed_documents_have_no_weight_on_each_other():
    eager, tokens = tiny_model("llama"), random_tokens(1, sum(DOCUMENTS))
    packed = enabled_twin(eager)(tokens, position_ids=packed_positions(), output_attentions=True)
    parts = [
        eager(x, output_attentions=True).attentions[1][0, 0] for x in tokens.split(DOCUMENTS, 1)
    ]
    assert_close(packed.attentions[1][0, 0], torch.block_diag(*parts))

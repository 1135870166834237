"""The calls in which the library makes a model's embeddings too."""

from unittest import mock

import pytest
import torch

from encoder_models import MASK, VOCABULARY, assert_close, assert_same_states, pair, text

pytestmark = pytest.mark.cpu


@pytest.fixture(params=["bert", "camembert", "roberta", "xlm-roberta"])
def models(request):
    with torch.no_grad():
        yield pair(request.param)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"input_ids": text()["input_ids"].int()},
        {"input_ids": text()["input_ids"].where(MASK.bool(), 1)},
        {"token_type_ids": text()["input_ids"] % 2},
        {"token_type_ids": torch.ones(1, MASK.shape[1], dtype=torch.int32)},
        {"position_ids": torch.arange(MASK.shape[1])[None] + 3},
    ],
    ids=["plain", "int32", "padding ids", "types", "one row of types", "positions"],
)
def test_the_usual_call_makes_no_lookup_in_pytorch(models, more):
    eager, fused = models
    inputs = text() | more
    with mock.patch.object(torch, "embedding", side_effect=AssertionError):
        got = fused(**inputs)
    wanted, real = eager(**inputs), MASK.bool()
    assert got.keys() == wanted.keys()
    assert_close(got.last_hidden_state[real], wanted.last_hidden_state[real], 2e-5)
    assert_close(got.pooler_output, wanted.pooler_output, 2e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.register_forward_hook(lambda _, __, out: out * 2),
        lambda x: x.word_embeddings.register_forward_hook(lambda _, __, out: -out),
        lambda x: setattr(x.word_embeddings, "max_norm", 0.01),
        lambda x: setattr(x, "LayerNorm", torch.nn.Identity()),
        lambda x: setattr(x.LayerNorm, "eps", 0.1),
        lambda x: x.token_type_ids.fill_(1),
        lambda x: x.position_embeddings.weight.mul_(-3),
    ],
    ids=["hook", "inner hook", "max_norm", "no norm", "eps", "default types", "weights"],
)
def test_a_change_after_the_first_call_shows(models, change):
    eager, fused = models
    before = assert_same_states(fused, eager)
    for model in models:
        change(model.embeddings)
    assert not torch.allclose(assert_same_states(fused, eager), before, atol=1e-4)


@pytest.mark.parametrize("word", [-1, VOCABULARY])
def test_an_unknown_word_gets_the_models_own_error(models, word):
    with pytest.raises(IndexError, match="out of range"):
        models[1](torch.tensor([[3, word]]))

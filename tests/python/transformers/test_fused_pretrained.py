"""Fused models with their published weights, on real text, alone and inside other libraries."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from matplotlib import cbook
from PIL import Image
from scipy.stats import spearmanr

from encoder_models import library_calls
from maskwise._cli.bench.engine_rows import cosines, paragraphs
from maskwise._cli.bench.memory import can_measure_memory, peak_growth
from maskwise.transformers import fuse, unfuse

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The ferry left before dawn.",
    "A mask that hides most of a row should make attention cheaper, and not dearer.",
    "Why?",
    "Sourdough rises slowly because wild yeast works at its own pace; in a cold kitchen the first "
    "proof can take all night, and the loaf tastes the better for it. " * 3,
]


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def _load(loader, name, **options):
    try:
        return loader(name, **options)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")


def _eager(kind, name):
    return _load(kind.from_pretrained, name, attn_implementation="eager", dtype=torch.float32)


def _assert_fusing_changes_nothing(model, result):
    wanted = result()
    fuse(model)
    with library_calls(1):
        torch.testing.assert_close(result(), wanted, atol=1e-4, rtol=0)


def _assert_as_exact_as_eager(model, features):
    """For models whose inner states are so large that eager's own error is 1e-4 or more."""
    plain = model(features)[0]
    with library_calls(1):
        got = fuse(model)(features)[0]
    exact = unfuse(model).double()(features.double())[0]
    assert (got - plain).abs().max() <= 1e-4 * plain.abs().max()
    assert (got - exact).abs().max() <= 2 * (plain - exact).abs().max()
    assert (got - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", MINILM, "sentence-transformers/all-mpnet-base-v2"]
)
def test_text_encoders(name):
    model = _eager(transformers.AutoModel, name)
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, name)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    _assert_fusing_changes_nothing(model, lambda: model(**batch)[0][batch.attention_mask.bool()])


@pytest.mark.skipif(not can_measure_memory(), reason="needs Linux's count of peak memory")
def test_fusing_and_running_add_under_a_tenth_to_the_memory():
    model = _eager(transformers.AutoModel, "FacebookAI/roberta-base")
    ids = torch.arange(5, 5 + 4 * 128).view(4, 128)
    model(ids[:1, :8])  # Pages the weights in.
    assert peak_growth(lambda: fuse(model)(ids)) < model.get_memory_footprint() / 10


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-uncased",
    ],
)
def test_int8_embeds_as_float32_does(name):
    model = _eager(transformers.AutoModel, name)
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, name)
    batch = tokenizer(TEXTS + paragraphs()[:400:20], padding=True, return_tensors="pt")
    shares = batch.attention_mask / batch.attention_mask.sum(1, keepdim=True)
    wanted, got = ((fuse(model, x)(**batch)[0] * shares[..., None]).sum(1) for x in (None, "int8"))
    assert not torch.allclose(got, wanted, atol=1e-4)
    assert cosines(got, wanted).mean() >= 0.995
    assert cosines(got, wanted).min() >= 0.98


def test_int8_ranks_as_float32_does():
    model = _load(sentence_transformers.CrossEncoder, RERANKER, device="cpu")
    for query in ("How do I catch an exception?", "what does the assert statement do"):
        pairs = [(query, text) for text in paragraphs()[:400:5]]
        scores = [fuse(model, precision).predict(pairs) for precision in (None, "int8")]
        assert spearmanr(*scores).statistic >= 0.99


@pytest.mark.skipif(not can_measure_memory(), reason="needs Linux's count of peak memory")
def test_int8_adds_under_30_percent_to_the_memory():
    model = _eager(transformers.AutoModel, "google-bert/bert-base-uncased")
    ids = torch.arange(5, 5 + 128).view(1, 128)
    model(ids[:, :8])
    assert peak_growth(lambda: fuse(model, "int8")(ids)) < 0.3 * model.get_memory_footprint()


def test_t5():
    model = _eager(transformers.T5EncoderModel, "google-t5/t5-small")
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, "google-t5/t5-small")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    _assert_fusing_changes_nothing(model, lambda: model(**batch)[0][batch.attention_mask.bool()])


def _photo():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = np.array(Image.open(file).resize((224, 224)))
    return torch.from_numpy(photo).permute(2, 0, 1)[None] / 127.5 - 1


def test_vit():
    model = _eager(transformers.AutoModel, "google/vit-base-patch16-224")
    _assert_fusing_changes_nothing(model, lambda: model(_photo())[0])


def test_dinov2():
    _assert_as_exact_as_eager(_eager(transformers.AutoModel, "facebook/dinov2-small"), _photo())


def test_whisper():
    encoder = _eager(transformers.WhisperModel, "openai/whisper-tiny").encoder
    extractor = _load(transformers.AutoFeatureExtractor.from_pretrained, "openai/whisper-tiny")
    seconds = np.arange(80_000) / 16_000
    pitch = np.outer([120, 140, 160], seconds) + 4 * np.sin(5 * seconds)
    hum = sum(np.sin(2 * np.pi * n * pitch) / n for n in range(1, 20)) * np.sin(9 * seconds) ** 2
    features = extractor(hum / 10, sampling_rate=16_000, return_tensors="pt").input_features
    _assert_as_exact_as_eager(encoder, features)


def test_sentence_transformer():
    model = _load(sentence_transformers.SentenceTransformer, MINILM, device="cpu")
    _assert_fusing_changes_nothing(model, lambda: model.encode(TEXTS))


def test_cross_encoder():
    options = {"device": "cpu", "model_kwargs": {"attn_implementation": "eager"}}
    model = _load(sentence_transformers.CrossEncoder, RERANKER, **options)
    pairs = [("How long does sourdough take to rise?", text) for text in TEXTS]
    _assert_fusing_changes_nothing(model, lambda: model.predict(pairs))


def test_pipeline():
    fill = _load(
        lambda x: transformers.pipeline("fill-mask", x, device="cpu"), "FacebookAI/roberta-base"
    )
    texts = ["The ferry left before <mask>.", "Bread is made of <mask>, water, salt and yeast."]

    def best():
        answers = fill(texts, batch_size=2, top_k=3)
        return [[(each["token"], each["score"]) for each in answer] for answer in answers]

    _assert_fusing_changes_nothing(fill.model, best)

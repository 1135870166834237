"""Seeing what would run: explain, its picture, and the log."""

import matplotlib.figure
import matplotlib.image
import numpy as np
import pytest
import torch

import maskwise as mw
from calls import explain, make_call, normal
from mask_gallery import GALLERY, PATHS, SHAPE, mask_for_path
from mask_specs import Causal, Dense, Padding, Prefix, Ragged, Window, evaluate
from processes import run_process


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("mask", GALLERY.values(), ids=GALLERY)
@pytest.mark.parametrize("key_heads", [1, 2])
def test_the_shares_of_pairs(mask, key_heads):
    found = explain(make_call((*SHAPE, 16), mask, key_heads=key_heads))
    assert found.visible == pytest.approx(evaluate(mask, SHAPE)[0].mean())
    assert found.visible <= found.computed <= 1


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("mask", [None, Causal(), Window(255, 0), Ragged([0, 500, 777, 2048])])
def test_structure_leaves_few_hidden_pairs_to_compute(mask):
    found = explain(make_call((1, 1, 2048, 2048, 16), mask))
    assert found.computed < 1.25 * found.visible


@pytest.mark.cpu
@pytest.mark.parametrize("wanted", PATHS)
def test_the_text_names_the_kernel_and_says_why(wanted, isa):
    found = explain(make_call((1, 1, 64, 600, 32), mask_for_path(wanted, (1, 1, 64, 600))))
    assert found.kernel == f"cpu {isa} {wanted}"
    assert found.kernel in str(found)
    assert "%" in str(found)
    assert "Explanation(" not in str(found)


@pytest.mark.parametrize("as_array", [False, True], ids=["structure", "array"])
@pytest.mark.parametrize(
    ("words", "mask"),
    [
        ({"causal"}, Causal()),
        ({"30 keys)"}, Causal() | Prefix(30)),
        ({"padding"}, Padding([100, 30])),
        ({"window", "band"}, Window(9, 9)),
        ({"document", "sequence"}, Ragged([0, 50, 90, 200])),
    ],
)
def test_the_text_names_the_structure(words, mask, as_array):
    shape = (2, 1, 200, 200)
    call = make_call((*shape, 16), Dense(evaluate(mask, shape)[0]) if as_array else mask)
    text = str(explain(call)).lower()
    assert any(word in text for word in words), text


def test_random_pairs_are_not_taken_for_a_structure():
    call = make_call((1, 1, 64, 600, 16), mask_for_path("tiled", (1, 1, 64, 600)))
    text = str(explain(call)).lower()
    assert not any(word in text for word in ("causal", "padding", "window", "document")), text


@pytest.mark.parametrize("planned", [False, True], ids=["Mask", "Plan"])
def test_a_float_mask_of_zeros_and_ones_hides_nothing(planned):
    lower = torch.ones(20, 20).tril()
    floats, bools = (
        explain(make_call((1, 2, 20, 20, 8), Dense(x), planned=planned)) for x in (lower, lower > 0)
    )
    assert "hides nothing" in str(floats)
    assert "hides nothing" not in str(bools)


@pytest.mark.parametrize("axis", range(4))
def test_a_size_of_zero(axis):
    found = explain(make_call((*SHAPE[:axis], 0, *SHAPE[axis + 1 :], 8), Causal()))
    assert 0 <= found.visible <= found.computed <= 1
    assert "nan" not in str(found).lower()
    assert isinstance(found.plot(), matplotlib.figure.Figure)


def test_an_unknown_option():
    x = normal(1, 1, 4, 8)
    with pytest.raises(TypeError, match="is_causal"):
        mw.explain(x, x, x, is_causal=True)


@pytest.mark.parametrize(
    "options", [{"dropout": 2}, {"layout": "hbsd"}, {"bias": normal(3)}, {"seed": 0.5}], ids=str
)
def test_what_attention_refuses(options):
    x = normal(1, 1, 4, 8)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        mw.explain(x, x, x, **options)


def test_the_generator_is_left_alone():
    x, before = normal(1, 1, 4, 8), torch.get_rng_state()
    mw.explain(x, x, x, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_plot_is_a_figure_and_can_be_saved(tmp_path):
    for index, mask in enumerate([Causal(), ~Causal()]):
        path = tmp_path / f"{index}.png"
        figure = explain(make_call((*SHAPE, 8), mask)).plot(str(path) if index else path)
        assert isinstance(figure, matplotlib.figure.Figure)
    assert not np.array_equal(*map(matplotlib.image.imread, tmp_path.iterdir()))


def test_a_plot_shows_the_mask_as_it_was_explained(tmp_path):
    x, shown = normal(1, 1, 64, 8), np.tri(64, dtype=bool)
    found = mw.explain(x, x, x, shown)
    found.plot(tmp_path / "before.png")
    shown[...] = False
    found.plot(tmp_path / "after.png")
    assert np.array_equal(*map(matplotlib.image.imread, tmp_path.iterdir()))


CALLS = """
    import sys
    import numpy as np
    import maskwise as mw

    x = np.ones((1, 2, 64, 8), np.float32)
    wide = x.astype(np.float64)
    for _ in range(3):
        mw.attention(x + 1, x, x, mw.causal(), dropout=0.1)
        mw.attention(wide, wide, wide, mw.causal(), dropout=0.1)
        mw.attention(x, x, x, np.eye(64, dtype=bool)[np.arange(64) * 23 % 64])
"""


def test_the_log_has_one_line_for_each_new_kind_of_call(monkeypatch):
    monkeypatch.setenv("MASKWISE_LOG", "1")
    monkeypatch.setenv("MASKWISE_ISA", "scalar")
    done = run_process(CALLS)
    lines = done.stderr.splitlines()
    assert len(lines) == len(set(lines)) == 3, lines
    assert all("maskwise" in line and "cpu scalar" in line for line in lines)
    assert not done.stdout


def test_each_pass_of_training_is_logged_once(monkeypatch):
    monkeypatch.setenv("MASKWISE_LOG", "1")
    done = run_process("""
        import torch
        import maskwise as mw

        for _ in range(3):
            x = torch.randn(1, 2, 64, 8, requires_grad=True)
            mw.attention(x, x, x, mw.causal(), dropout=0.1).sum().backward()
    """)
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["forward", "backward"]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_the_log_is_off_unless_asked_for(value, monkeypatch):
    monkeypatch.delenv("MASKWISE_LOG", raising=False)
    if value is not None:
        monkeypatch.setenv("MASKWISE_LOG", value)
    assert not run_process(CALLS).stderr

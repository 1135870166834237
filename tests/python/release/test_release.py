"""Programs written against release 0.1.0 keep working, and what they stored still opens."""

import io
import json
import pickle
import warnings

import numpy as np
import pytest
import torch

import maskwise as mw
import release_files as release
from processes import run_script

PICKLES = pickle.loads(release.read("pickles"))
RESULTS = dict(np.load(release.FOLDER / "results.npz"))
MODELS = [name.removeprefix("plain ") for name in PICKLES if name.startswith("plain ")]


def skip_unless_the_framework_can(use_plain_file):
    try:
        use_plain_file()
    except Exception as error:
        pytest.skip(f"This framework can't use its own older file: {error!r}")


def test_every_public_name_takes_the_arguments_that_it_took():
    current = release.interface()
    for name, then in json.loads((release.FOLDER / "interface.json").read_text()).items():
        assert name in current
        if then is not None:
            positional = [x for x in then if x.startswith("POSITIONAL")]
            assert current[name][: len(positional)] == positional, name
            assert set(then) <= set(current[name]), name
            assert all("=" in x or x.startswith("VAR") for x in {*current[name]} - {*then}), name


@pytest.mark.parametrize("name", release.masks())
def test_a_pickled_mask_gives_its_results_and_pickles_again(name):
    mask = pickle.loads(PICKLES[name])
    assert type(mask) is mw.Mask
    for loaded in (mask, pickle.loads(pickle.dumps(mask))):
        out = mw.attention(*release.inputs(), loaded)
        np.testing.assert_allclose(out, RESULTS[name], rtol=0, atol=1e-12)


def test_torchs_list_of_safe_names_admits_a_stored_mask():
    assert f"{mw.Mask.__module__}.{mw.Mask.__qualname__}" == "maskwise._masks.Mask"
    assert b"maskwise._masks\x94\x8c\x04Mask" in PICKLES["causal"]


def test_a_pickled_mask_type():
    assert pickle.loads(PICKLES["MaskType"]) is mw.MaskType.PADDING_CAUSAL


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_gives_its_results_by_our_kernels(name, monkeypatch):
    skip_unless_the_framework_can(
        lambda: release.run_model(name, pickle.loads(PICKLES[f"plain {name}"]))
    )
    model, calls = pickle.loads(PICKLES[name]), []
    entry = "forward" if name.startswith("enabled") else "encode"
    kernel = getattr(mw._core, entry)
    monkeypatch.setattr(mw._core, entry, lambda *given: calls.append(1) or kernel(*given))
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        calls.clear()
        np.testing.assert_allclose(release.run_model(name, loaded), RESULTS[name], atol=1e-5)
        assert calls


def load_program(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(io.BytesIO(release.read(name))).module()


def test_an_exported_program_gives_its_results_and_gradients():
    skip_unless_the_framework_can(lambda: load_program("plain.pt2"))
    tensors = [torch.tensor(x, requires_grad=True) for x in release.inputs()]
    out = load_program("program.pt2")(*tensors)
    np.testing.assert_allclose(out.detach(), RESULTS["program"], rtol=0, atol=1e-12)
    wanted = torch.autograd.grad(release.Attention()(*tensors).square().sum(), tensors)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), tensors), wanted)


def test_the_files_open_in_a_process_that_has_not_imported_maskwise():
    skip_unless_the_framework_can(lambda: load_program("plain.pt2"))
    for name in MODELS:
        plain = PICKLES[f"plain {name}"]
        skip_unless_the_framework_can(lambda n=name, p=plain: release.run_model(n, pickle.loads(p)))
    script = f"""
        import io, lzma, pickle, sys
        import numpy as np
        pickles = pickle.load(lzma.open({str(release.FOLDER / "pickles.xz")!r}))
        mask = pickle.loads(pickles["joined"])
        assert "torch" not in sys.modules
        models = {{name: pickle.loads(pickles[name]) for name in {MODELS[::-1]}}}

        sys.path.insert(0, {str(release.FOLDER.parent)!r})
        import maskwise as mw, release_files as release, torch
        program = torch.export.load(io.BytesIO(release.read("program.pt2"))).module()
        found = {{name: release.run_model(name, model) for name, model in models.items()}}
        found["joined"] = mw.attention(*release.inputs(), mask)
        found["program"] = program(*map(torch.tensor, release.inputs()))
        for name, result in found.items():
            wanted = np.load(release.FOLDER / "results.npz")[name]
            np.testing.assert_allclose(result, wanted, atol=1e-5)
        print(len(found))
    """
    assert run_script(script) == "6"

"""PyTorch's sparse tensors and SciPy's sparse matrices as masks."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import maskwise as mw
from calls import DTYPES, check, explain, make_call, normal, run_numpy
from mask_specs import Causal, Sparse, Window
from oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta state|implicitly disabled)")

SHAPE = (2, 3, 12, 40, 8)
SHOWN = np.random.default_rng(0).random((12, 40)) < 0.2
SHOWN[5] = False
LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 4)),
    "bsc": lambda x: x.to_sparse_bsc((2, 4)),
}
FORMATS = ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")


def torch_coo(rows, columns, values):
    return torch.sparse_coo_tensor([rows, columns], torch.from_numpy(np.array(values)), (2, 4))


def scipy_coo(rows, columns, values):
    return scipy.sparse.coo_array((values, (rows, columns)), (2, 4))


def scipy_csr(rows, columns, values):
    """Keeps the repeats and the order within each row."""
    return scipy.sparse.csr_array((values, columns, np.searchsorted(rows, [0, 1, 2])), (2, 4))


from_entries = pytest.mark.parametrize("build", [torch_coo, scipy_coo, scipy_csr])


def check_meaning(matrix, array):
    check(make_call((1, 1, 2, 4, 8), Sparse(np.array(array), matrix)))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("leading", [(), (3,), (1,), (2, 1), (1, 3), (2, 3)], ids=str)
def test_every_pytorch_layout(layout, leading):
    # Compressed layouts need as many entries, or blocks, in each matrix.
    shifted = [np.roll(SHOWN, 4 * index, 1) for index in range(math.prod(leading))]
    shown = np.reshape(shifted, (*leading, 12, 40))
    check(make_call(SHAPE, Sparse(shown, LAYOUTS[layout](torch.tensor(shown))), dropout=0.2))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_every_scipy_format(name, kind, dtype):
    matrix = getattr(scipy.sparse, f"{name}_{kind}")(SHOWN.astype(dtype))
    call = make_call(SHAPE, Sparse(SHOWN, matrix))
    check(call)
    Oracle(call).check(run_numpy(call))


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "dok", "lil"])
def test_scipy_floats_are_biases(name):
    values = normal(12, 40).double().numpy()
    matrix = scipy.sparse.coo_array(values * SHOWN).asformat(name)
    check(make_call(SHAPE, Sparse(np.where(SHOWN, values, -np.inf), matrix)))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("keys", "density"), [(40, 0.9), (900, 0.004)])
def test_pytorch_floats_are_biases(layout, dtype, keys, density):
    shown = torch.tensor(np.random.default_rng(0).random((20, keys)) < density)
    values = normal(20, keys, dtype=dtype)
    mask = Sparse(values.where(shown, -math.inf), LAYOUTS[layout](values * shown))
    check(make_call((2, 2, 20, keys, 8), mask, dtype=dtype, bias=normal(keys), dropout=0.2))


def test_the_zeros_in_a_block_of_floats_are_stored():
    values = torch.tensor([[0.0, 0, 2, 0], [0, 0, 0, 0]])
    meaning = [[-np.inf, -np.inf, 2, 0], [-np.inf, -np.inf, 0, 0]]
    check_meaning(values.to_sparse_bsr((2, 2)), meaning)
    check_meaning(scipy.sparse.bsr_array(values.numpy(), blocksize=(2, 2)), meaning)


def test_the_zeros_on_a_diagonal_of_floats_are_stored():
    """A band with a penalty for distance, which is 0 for a token itself."""
    band = scipy.sparse.diags_array([-1.0, 0.0, -1.0], offsets=[-1, 0, 1], shape=(2, 4))
    assert band.nnz == 5
    check_meaning(band, [[0, -1, -np.inf, -np.inf], [-1, 0, -1, -np.inf]])


@from_entries
@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_a_stored_integer_zero_is_hidden(build, dtype):
    matrix = build([0, 0, 1], [1, 2, 3], np.array([1, 0, 0], dtype))
    check_meaning(matrix, [[0, 1, 0, 0], [0, 0, 0, 0]])


@from_entries
def test_stored_floats_follow_the_rule_for_arrays(build):
    matrix = build([0, 0, 0, 0, 1, 1], [0, 1, 2, 3, 0, 2], [0, 1, -1e4, -np.inf, -1e4, -1e4])
    meaning = np.array([[0, 1, -1e4, -np.inf], [-1e4, -np.inf, -1e4, -np.inf]])
    call = make_call((1, 1, 2, 4, 8), Sparse(meaning, matrix), dtype=torch.float64)
    check(call)
    assert explain(call).visible == pytest.approx(4 / 8)


@from_entries
def test_repeats_add_up(build):
    rows, columns = [0, 0, 0, 1, 1], [3, 1, 3, 2, 2]
    meaning = [[-np.inf, 1, -np.inf, 2.5], [-np.inf, -np.inf, 0, -np.inf]]
    check_meaning(build(rows, columns, [0.5, 1, 2, 1, -1]), meaning)
    check_meaning(build(rows, columns, [1, 1, 2, 1, -1]), [[0, 1, 0, 1], [0, 0, 0, 0]])
    check_meaning(build(rows, columns, [True] * 4 + [False]), [[0, 1, 0, 1], [0, 0, 1, 0]])


@pytest.mark.parametrize("build", [scipy_coo, scipy_csr])
@pytest.mark.parametrize("dtype", [int, float])
def test_a_scipy_matrix_is_left_as_it_was(build, dtype):
    matrix = build([0, 0, 0, 1], [3, 1, 3, 2], np.array([1, 0, 2, 0], dtype))
    arrays = {name: x for name, x in vars(matrix).items() if not name.startswith("_has")}
    before, call = pickle.dumps(arrays), make_call((1, 1, 2, 4, 8))
    mw.attention(call.q, call.k, call.v, matrix)
    assert pickle.dumps({name: getattr(matrix, name) for name in arrays}) == before


def test_a_pytorch_tensor_is_left_as_it_was():
    matrix, call = torch_coo([1, 0, 1], [3, 1, 3], [1, 0, 2]), make_call((1, 1, 2, 4, 8))
    mw.attention(call.q, call.k, call.v, matrix)
    assert not matrix.is_coalesced()
    assert matrix._values().tolist() == [1, 0, 2]


@from_entries
@pytest.mark.parametrize("dtype", [bool, float])
def test_a_matrix_with_no_entries(build, dtype):
    check_meaning(build([], [], np.array([], dtype)), np.zeros((2, 4), bool))


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda x: torch.tensor(x).to_sparse()])
@pytest.mark.parametrize("part", [np.s_[:1], np.s_[:, 7:8]], ids=["one row", "one column"])
def test_queries_and_keys_broadcast(convert, part):
    assert SHOWN[part].any()
    check(make_call(SHAPE, Sparse(SHOWN[part], convert(SHOWN[part]))))


def test_a_tensor_whose_rows_are_stored_whole():
    call = make_call(SHAPE)
    with pytest.raises(ValueError, match=r"dense axes.*to_sparse"):
        mw.attention(call.q, call.k, call.v, torch.tensor(SHOWN).to_sparse(sparse_dim=1))


def test_compressed_indices_of_32_bits():
    csr = scipy.sparse.csr_array(SHOWN)
    parts = map(torch.tensor, (csr.indptr.astype("i4"), csr.indices.astype("i4"), csr.data))
    check(make_call(SHAPE, Sparse(SHOWN, torch.sparse_csr_tensor(*parts, csr.shape))))


@pytest.mark.usefixtures("isa")
def test_under_every_operator():
    values = np.where(SHOWN, normal(12, 40).numpy(), 0)
    bools = Sparse(SHOWN, scipy.sparse.csr_array(SHOWN))
    floats = Sparse(np.where(SHOWN, values, -np.inf), scipy.sparse.csr_array(values))
    for leaf in (bools, floats):
        for mask in (leaf & Causal("bottom_right"), leaf | Window(1, 1), ~leaf, leaf & floats):
            check(make_call(SHAPE, mask))


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda x: torch.tensor(x).to_sparse()])
def test_a_matrix_stands_for_a_mask(convert):
    call, matrix = make_call(SHAPE), convert(SHOWN)
    expected = mw.attention(call.q, call.k, call.v, SHOWN)
    everything = mw.window(None, None)
    for mask in (matrix, everything & matrix, mw.plan(matrix, call.q, call.k)):
        torch.testing.assert_close(mw.attention(call.q, call.k, call.v, mask), expected)


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda x: torch.tensor(x).to_sparse()])
def test_values_changed_in_place_are_read_anew_but_not_by_a_plan(convert):
    call, matrix = make_call(SHAPE), convert(SHOWN)
    mask = mw.dense(matrix)
    plan, before = mw.plan(mask, call.q, call.k), mw.attention(call.q, call.k, call.v, mask)
    (matrix.values() if torch.is_tensor(matrix) else matrix.data)[:] = False
    assert not mw.attention(call.q, call.k, call.v, mask).any()
    assert torch.equal(mw.attention(call.q, call.k, call.v, plan), before)


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda x: torch.tensor(x).to_sparse()])
@pytest.mark.parametrize("shape", [(11, 40), (12, 39), (12, 41), (40, 12)])
def test_a_shape_that_does_not_fit(convert, shape):
    call = make_call(SHAPE)
    with pytest.raises(ValueError, match=rf"{shape[0]}, {shape[1]}\).*12, 40\)"):
        mw.attention(call.q, call.k, call.v, convert(np.eye(*shape, dtype=bool)))


@pytest.mark.parametrize("column", [-1, 4])
def test_a_column_outside_the_matrix(column):
    call = make_call((1, 1, 2, 4, 8))
    with pytest.raises(ValueError, match=rf"{column}\b"):
        mw.attention(call.q, call.k, call.v, scipy_csr([0, 1], [0, column], [True, True]))


def test_complex_values():
    call = make_call((1, 1, 2, 4, 8))
    with pytest.raises((TypeError, ValueError), match="complex"):
        mw.attention(call.q, call.k, call.v, scipy_coo([0], [0], [1j]))


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_values_that_require_a_gradient(layout):
    call, matrix = make_call(SHAPE), LAYOUTS[layout](normal(12, 40)).requires_grad_()
    with pytest.raises((TypeError, ValueError), match="gradient"):
        mw.attention(call.q, call.k, call.v, matrix)

"""Sharded calls give the results of one device, and gather nothing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import maskwise as mw
from jax_calls import arrays, assert_close, with_gradients
from maskwise.jax import dot_product_attention, flax_attention

MOVES = re.compile(r"all-gather|all-to-all|collective-permute")
IDS = np.sort(np.random.default_rng(0).integers(0, 3, (4, 12)))
BOTH = P("data", None, "model")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def run_sharded(function, mesh, arguments, specs):
    """Compares with one device, and returns the output's spec and the compiled program."""
    both = jax.jit(with_gradients(function))
    wanted = both(*arguments)
    placed = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = both.lower(*placed).compile()
    got = compiled(*placed)
    assert_close(got, wanted)
    return jax.tree.leaves(got)[0].sharding.spec, compiled.as_text()


def packed(q, k, v, ids, bias=None, sinks=None, dropout=0.25):
    mask = mw.documents(ids) & mw.window(5, 0)
    options = {"bias": bias, "sinks": sinks, "dropout": dropout, "seed": 7}
    return mw.attention(q, k, v, mask, layout="bshd", return_lse=True, **options)


def inputs(key_heads=4):
    return [*arrays((4, 12, 4, 8), *[(4, 12, key_heads, 8)] * 2), IDS]


@pytest.mark.parametrize(
    ("spec", "key_heads"),
    [(BOTH, 4), (BOTH, 2), (P(("data", "model")), 2), (P(None, None, ("model", "data")), 4)],
)
def test_batch_and_heads_need_no_communication(mesh, spec, key_heads):
    specs = [spec, spec, spec, P(spec[0])]
    out_spec, text = run_sharded(packed, mesh, inputs(key_heads), specs)
    assert tuple(out_spec)[: len(spec)] == tuple(spec)
    assert not MOVES.search(text)
    assert "all-reduce" not in text


def test_shared_inputs_have_their_gradients_summed(mesh):
    q, k, v, ids = inputs(key_heads=1)
    arguments = [q, k, v[:1], ids, *arrays((4, 12, 12), (4,))]
    specs = [BOTH, P("data"), P(), P(), P("model"), P("model")]
    assert not MOVES.search(run_sharded(packed, mesh, arguments, specs)[1])


@pytest.mark.parametrize(
    ("spec", "key_spec"),
    [(P("data", "model"), P("data", "model")), (P(None, None, ("data", "model")), P())],
    ids=["tokens", "more devices than key heads"],
)
def test_other_shardings_are_gathered(mesh, spec, key_spec):
    run_sharded(packed, mesh, inputs(key_heads=2), [spec, key_spec, key_spec, P()])


def test_a_mapped_axis_stays_sharded(mesh):
    def attend(x, offsets):
        return mw.attention(x, x, x, mw.ragged(offsets) & mw.window(3, 0), layout="thd")

    offsets = np.array([[0, 5, 12], [0, 1, 9], [0, 12, 12], [2, 7, 11]])
    _, text = run_sharded(jax.vmap(attend), mesh, [inputs()[0], offsets], [BOTH, P("data")])
    assert not MOVES.search(text)


def test_sharded_inputs_without_jit_or_a_current_mesh(mesh):
    q, k, v, ids = inputs()
    out, lse = packed(*jax.device_put([q, k, v], NamedSharding(mesh, BOTH)), ids)
    assert_close((out, lse), packed(q, k, v, ids))
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, BOTH), 4)


@pytest.mark.parametrize("attend", [dot_product_attention, flax_attention])
def test_drop_ins(mesh, attend):
    def function(q, k, v, lengths):
        return attend(q, k, v, mask=mw.padding(lengths), dropout_rate=0.2, dropout_rng=3)

    arguments = [*inputs(key_heads=2)[:3], np.array([12, 0, 5, 7])]
    _, text = run_sharded(function, mesh, arguments, [BOTH, BOTH, BOTH, P("data")])
    assert not MOVES.search(text)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(mesh, check_vma):
    def attend(*arguments):
        return packed(*arguments, dropout=0.0)[0]

    arguments = [*inputs(key_heads=1), *arrays((12, 12), (4,))]
    specs = (BOTH, P("data"), P("data"), P("data"), P(), P("model"))
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=BOTH, check_vma=check_vma)
    placed = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        got = jax.jit(with_gradients(mapped))(*placed)
    assert_close(got, jax.jit(with_gradients(attend))(*arguments))


def test_shard_map_over_some_axes(mesh):
    def attend(q, k, v, ids):
        return packed(q, k, v, ids, dropout=0.0)[0]

    mapped = jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    placed = jax.device_put(inputs(), [NamedSharding(mesh, x) for x in [BOTH] * 3 + [P("data")]])
    with jax.set_mesh(mesh):
        got = jax.jit(with_gradients(mapped))(*placed)
    assert_close(got, jax.jit(with_gradients(attend))(*inputs()))


def test_a_predicate_of_sharded_inputs(mesh):
    def attend(x):
        mask = mw.predicate(lambda b, h, i, j: (b + h + i + j) % 3 > 0)
        return mw.attention(x, x, x, mask, layout="bshd")

    run_sharded(attend, mesh, [jnp.asarray(inputs()[0])], [BOTH])


def test_a_mesh_with_axes_of_both_types():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    assert not MOVES.search(run_sharded(packed, mesh, inputs(), [BOTH] * 3 + [P("data")])[1])


@pytest.mark.parametrize("inside", [True, False], ids=["constraint", "out_shardings"])
def test_sharding_that_the_arguments_do_not_have(inside):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, BOTH)

    def attend(q, k, v, ids):
        q = jax.lax.with_sharding_constraint(q, sharding) if inside else q
        return packed(q, k, v, ids)[0]

    compiled = (
        jax.jit(attend, out_shardings=None if inside else sharding).lower(*inputs()).compile()
    )
    assert_close(compiled(*inputs()), packed(*inputs())[0])
    assert not MOVES.search(compiled.as_text())


def sharded_layer(kind):
    """With its arguments."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType[kind.split()[0]],) * 2)
    specs = (BOTH, BOTH, BOTH, P("data"))

    def layer(q, k, v, ids):
        return packed(q, k, v, ids, dropout=0.0)[0]

    if "shard_map" in kind:
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=BOTH)
    return layer, jax.device_put(inputs(), [NamedSharding(mesh, spec) for spec in specs])


@pytest.mark.parametrize("kind", ["Explicit", "Auto with shard_map"])
def test_a_sharded_program_is_exported(kind):
    layer, placed = sharded_layer(kind)
    allowed = map(
        jax.export.DisabledSafetyCheck.custom_call, ("maskwise_forward", "maskwise_backward")
    )
    both = jax.jit(lambda *x: jax.value_and_grad(lambda *x: (layer(*x) ** 2).sum())(*x))
    exported = jax.export.export(both, disabled_checks=list(allowed))(*placed)
    wanted = jax.value_and_grad(lambda *x: (packed(*x, dropout=0.0)[0] ** 2).sum())(*inputs())
    assert_close(exported.call(*placed), wanted, 1e-3)


@pytest.fixture
def persistent_cache(tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": False,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path


@pytest.mark.parametrize("kind", ["Explicit", "Auto with shard_map", "Auto with the setting"])
def test_a_sharded_program_is_found_in_the_persistent_cache(kind, persistent_cache):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", "setting" in kind)
    programs = []  # While one lives, no other has its callback's address.
    for _ in range(2):
        layer, placed = sharded_layer(kind)
        programs.append(jax.jit(layer).lower(*placed).compile())
        assert_close(programs[-1](*placed), packed(*inputs(), dropout=0.0)[0])
    assert len(list(persistent_cache.glob("jit_layer-*"))) == 1

"""jax.export, always by way of serialisation."""

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.cuda import call, record
from tests.transformations.cases import (
    CASES,
    OPERATORS,
    assert_agree,
    loss,
    operands,
    value_and_gradients,
)

TARGET = "custom_call @jaxops_kernel"


def round_trip(f, *args, platforms=("cpu", "cuda"), vjp_order=0):
    exporting = export.export(
        jax.jit(f), platforms=platforms, disabled_checks=jaxops.export_checks()
    )
    return export.deserialize(exporting(*args).serialize(vjp_order))


@pytest.mark.parametrize("case", OPERATORS)
def test_one_module_serves_cpu_and_cuda_with_gradients(case):
    args = operands()
    loaded = round_trip(CASES[case].ours(), *args, vjp_order=1)
    assert loaded.mlir_module().count(TARGET) == 1
    assert f'"{CASES[case].kernel}_backward"' in loaded.vjp().mlir_module()

    expected = jax.jit(value_and_gradients(CASES[case].twin))(*args)
    for device in {jax.devices("cpu")[0], jax.devices()[0]}:
        on_device = jax.device_put(args, device)
        assert_agree(jax.jit(value_and_gradients(loaded.call))(*on_device), expected)


@pytest.mark.parametrize("case", ["clip", "pow"])
def test_an_exported_kernel_runs(case, emulated_cpu):
    args = operands()
    loaded = round_trip(CASES[case].ours("cuda"), *args, platforms=["cpu"], vjp_order=1)
    ours, twin = (jax.jit(value_and_gradients(f))(*args) for f in (loaded.call, CASES[case].twin))
    assert_agree(ours, twin)


def test_export_needs_the_checks():
    with pytest.raises(ValueError, match="jaxops_kernel"):
        export.export(jax.jit(jaxops.add), platforms=["cuda"])(*operands())


def test_cuda_cannot_be_exported_for_the_cpu_too():
    with pytest.raises(ValueError, match=r"jaxops\.add: .*platform cpu"):
        round_trip(CASES["add"].ours("cuda"), *operands())


def symbolic(shapes):
    return export.symbolic_args_specs(operands(), shapes)


@pytest.mark.parametrize("case", [*OPERATORS, "add-axis"])
@pytest.mark.slow
def test_symbolic_shapes_with_gradients(case):
    loaded = round_trip(CASES[case].ours(), *symbolic(("b, n", "n")), vjp_order=1)
    for shape in (4, 3), (1, 5):
        ours, twin = (
            jax.jit(value_and_gradients(f))(*operands(shape))
            for f in (loaded.call, CASES[case].twin)
        )
        assert_agree(ours, twin)


def test_vmap_over_a_symbolic_batch():
    ours, twin = (
        jax.vmap(jax.grad(loss(f), 1), (0, None)) for f in (jaxops.pow, CASES["pow"].twin)
    )
    loaded = round_trip(ours, *symbolic(("b, _", "_")))
    assert_agree(loaded.call(*operands()), jax.jit(twin)(*operands()))


def test_linspace_takes_a_symbolic_count():
    loaded = round_trip(lambda x, _: jaxops.linspace(0, 1, x.shape[0]), *symbolic(("b, _", "_")))
    for count in 1, 5:
        np.testing.assert_array_equal(loaded.call(*operands((count, 3))), np.linspace(0, 1, count))


def test_cuda_refuses_symbolic_shapes():
    with pytest.raises(ValueError, match=r"jaxops\.pow: .*symbolic shapes.*implementation=None"):
        round_trip(CASES["pow"].ours("cuda"), *symbolic(("b, _", "_")), platforms=["cuda"])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_export_keeps_kernels_only_on_explicit_axes(kind, emulated_cpu):
    args, specs = operands((24, 3)), (P("data"), P())
    abstract = AbstractMesh((8,), ("data",), axis_types=(kind,))
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(abstract, spec))
        for x, spec in zip(args, specs, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(abstract):
        loaded = round_trip(value_and_gradients(CASES["clip"].ours()), *shapes, platforms=["cpu"])
    assert (TARGET in loaded.mlir_module()) == (kind == AxisType.Explicit)

    expected = jax.jit(value_and_gradients(CASES["clip"].twin))(*args)
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (kind,), devices=emulated_cpu)):
        assert_agree(jax.jit(loaded.call)(*jax.device_put(args, specs)), expected)


@pytest.mark.emulated
def test_a_newer_format_is_refused_with_the_remedy(monkeypatch):
    def from_a_later_release(*args):
        launch = describe(*args)
        return launch._replace(attributes={**launch.attributes, "version": np.int64(newer)})

    describe, newer = call.describe, record.FORMAT_VERSION + 1
    args = operands((2, 7))  # No other test lowers this shape, so nothing of it is cached.
    with monkeypatch.context() as patch:
        patch.setattr(call, "describe", from_a_later_release)
        loaded = round_trip(jaxops.add, *args, platforms=None)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"version {newer}.*Upgrade jaxops"):
        loaded.call(*args).block_until_ready()

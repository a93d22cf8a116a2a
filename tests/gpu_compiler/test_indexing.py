"""The benchmark's gathers and scatters at their real sizes, and sharded ones."""

import re

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.workloads import indexing
from tests import hlo
from tests.fusion.checks import with_gradients
from tests.gpu_compiler import harm
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, results_of
from tests.indexing.spellings import NEGATED

pytestmark = pytest.mark.slow

WORKLOADS = {x.name: x for x in indexing.INDEXINGS if not re.search("uniform|equal", x.name)}
SORTED = 24  # Bytes for each index.


def contended(compiled):
    """XLA's scatters that add 16-bit floats, or that compare."""
    text = compiled.as_text()
    scatters = re.findall(
        r"= (\w+)\[.* scatter\((?!.*unique_indices=true).*to_apply=(%[\w.-]+)", text
    )
    bodies = {name: text.split(f"\n{name} (")[1].split("\n}")[0] for _, name in scatters}
    return [name for dtype, name in scatters if re.search("f16|imum", dtype + bodies[name])]


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_scatter_contends_and_nothing_gathered_is_stored(name):
    workload = WORKLOADS[name]
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.operands]
    ours, plain = (
        harm.compiled(f, arguments, gradient=True)
        for f in (jaxops.fuse(workload.function), workload.function)
    )
    assert not contended(ours)
    assert bool(contended(plain)) == ("float32" not in name)
    assert bool(results_of(ours, "scatter")) == (name in ("embedding, float32, skewed", "experts"))
    indices = sum(x.size for x in workload.operands if x.whole)
    needs, usual = (x.memory_analysis().temp_size_in_bytes for x in (ours, plain))
    terms = indexing.EDGES * 8 * 4 * (name == "graph attention")
    assert needs <= usual + SORTED * indices + terms + 2 * harm.SLACK


@pytest.mark.parametrize("name", NEGATED)
def test_a_float32_sum_of_negated_terms_retries_nothing(name, tmp_path):
    def retries(function, folder):
        arguments = array(1000, 8), array(2**16, 8), array(2**16, dtype="int32")
        dump = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "llvm|ptx"}
        compile_for_gpu(with_gradients(function), *arguments, options=dump)
        return any(".cas." in file.read_text() for file in folder.glob("*.ptx"))

    assert retries(NEGATED[name], tmp_path / "plain")
    assert not retries(jaxops.fuse(NEGATED[name]), tmp_path / "ours")


def test_a_batch_counts_when_vmap_is_outside_fuse():
    embedded = jax.vmap(jaxops.fuse(lambda table, tokens: table[tokens]), (None, 0))
    arguments = [array(50304, 768, dtype="bfloat16"), array(32, 512, dtype="int32")]
    assert not contended(harm.compiled(embedded, arguments, gradient=True))


def test_a_few_rows_of_a_large_table_stay_with_xla():
    arguments = [array(50304, 768, dtype="bfloat16"), array(16, dtype="int32")]
    assert not hlo.compiled_calls(harm.compiled(jaxops.fuse(lambda x, i: x[i]), arguments, True))


def accumulated(table, tokens, g):
    return table + jax.vjp(jaxops.fuse(lambda table: table[tokens]), table)[1](g)[0]


def updated(table, tokens, u):
    return jaxops.fuse(lambda table: table.at[tokens].add(0.1 * (u - table[tokens])))(table)


def cast_outside(table, tokens, u):
    return table, jaxops.fuse(lambda table: jax.nn.standardize(table[tokens]) * u)(table * 2)


@pytest.mark.parametrize("program", [accumulated, updated, cast_outside])
def test_a_large_table_is_not_stored_again(program):
    table, terms = (array(rows, 1024, dtype="bfloat16") for rows in (2**18, 4096))
    arguments = table, array(4096, dtype="int32"), terms
    compiled = compile_for_gpu(program, *arguments, donate_argnums=0)
    assert compiled.memory_analysis().temp_size_in_bytes < table.size * 2 / 16


def test_one_index_array_is_sorted_once():
    def moments(x, index):
        return [jax.ops.segment_sum(each, index, 1000) for each in (x, x[:, :64] ** 2)]

    arguments = array(2**16, 128, dtype="bfloat16"), array(2**16, dtype="int32")
    compiled = compile_for_gpu(jaxops.fuse(moments), *arguments)
    assert not contended(compiled)
    assert len(results_of(compiled, "sort")) == 1


EVERY = P(("rows", "columns"))
SHARDINGS = {
    "batch": (P(), EVERY),
    "vocabulary": (P("rows"), P()),
    "both": (P("columns"), P("rows")),
    "both alike": (EVERY, EVERY),
    "width": (P(None, "columns"), P("rows")),
}


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("name", ["embedding, bfloat16, skewed", "messages, bfloat16, skewed"])
def test_a_sharded_step_sends_no_more(name, sharding):
    workload, mesh = WORKLOADS[name], gpu_mesh(rows=2, columns=2)
    of_table, of_entries = (NamedSharding(mesh, spec) for spec in SHARDINGS[sharding])
    arguments = [
        array(*x.shape, dtype=x.dtype, on=of_entries if k else of_table)
        for k, x in enumerate(workload.operands)
    ]
    ours, plain = (
        compile_for_gpu(with_gradients(f), *arguments)
        for f in (jaxops.fuse(workload.function), workload.function)
    )
    assert hlo.bytes_sent(ours) <= hlo.bytes_sent(plain)
    if name.startswith("embedding") and sharding == "batch":
        assert not contended(ours)

"""Flax Linen and Equinox train under `fuse` as they do without it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.fusion.checks import assert_close, jit, uniform
from tests.fusion.training import activation, assert_alike, slow, unchanged

eqx = pytest.importorskip("equinox")
nn = pytest.importorskip("flax.linen")
optax = pytest.importorskip("optax")


@pytest.fixture
def x():
    return uniform(4, 4, low=-2)


@pytest.mark.slow
def test_none_of_them_is_imported():
    code = """import sys, jaxops
jaxops.fuse(lambda state: state.append(1))([])
assert not {"flax", "equinox", "optax"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def compact(fuse):
    class Layer(nn.Module):
        @fuse
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False, momentum=0.5)(nn.Dense(4, False)(x))
            self.sow("intermediates", "normed", x)
            return nn.Dropout(0.5, deterministic=False)(activation(x))

    return Layer


def with_setup(fuse):
    class Layer(nn.Module):
        @fuse
        def setup(self):
            self.dense = nn.Dense(4)
            self.p = self.param("p", nn.with_partitioning(nn.initializers.ones, ("a",)), (4,))
            self.calls = self.variable("batch_stats", "calls", jnp.zeros, ())

        @fuse
        def __call__(self, x):
            self.calls.value += 1
            noise = jax.random.uniform(self.make_rng("dropout"), x.shape)
            return activation(self.dense(x) + noise) * self.p

    return Layer


def with_helpers(fuse):
    dense = fuse(lambda x: activation(nn.Dense(4)(x)))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            dropout = nn.Dropout(0.5, deterministic=False)
            drop = fuse(lambda x: dropout(x))
            return drop(dense(x)) + drop(dense(x))

    return Layer


def rematerialised(fuse):
    return nn.remat(compact(fuse))


def scanned(fuse):
    layer = compact(fuse)

    class Layers(nn.Module):
        @fuse
        @nn.compact
        def __call__(self, x):
            axes = {"params": 0, "batch_stats": 0, "intermediates": 0}
            rngs = {"params": True, "dropout": True}
            scan = nn.scan(lambda m, x, _: (m(x), None), axes, split_rngs=rngs, length=2)
            return scan(layer(), x, None)[0]

    return Layers


class TestLinen:
    @pytest.mark.parametrize(
        ("make", "outer"),
        [
            (compact, jit),
            slow(compact, unchanged),
            slow(with_setup, jit),
            slow(with_setup, unchanged),
            slow(with_helpers, jit),
            (with_helpers, unchanged),
            slow(rematerialised, jit),
            slow(scanned, jit),
        ],
    )
    def test_init_apply_and_gradients(self, make, outer, x):
        def program(fuse):
            layer = make(fuse)

            class Model(nn.Module):
                @nn.compact
                def __call__(self, x):
                    twice = layer()
                    return twice(twice(x))

            def loss(params, rest, key):
                variables, mutable = {**rest, "params": params}, ["batch_stats", "intermediates"]
                y, state = Model().apply(variables, x, rngs={"dropout": key}, mutable=mutable)
                return y.mean(), state

            variables = outer(Model().init)(jax.random.key(0), x)
            step = outer(jax.value_and_grad(loss, has_aux=True))
            keys = jax.random.key(1), jax.random.key(2)
            return variables, [step(variables["params"], variables, key) for key in keys]

        assert_alike(program)

    @pytest.mark.slow
    def test_explain_finds_the_region_and_changes_nothing(self, x):
        model, key = with_setup(jaxops.fuse)(), jax.random.key(0)
        variables = model.init(key, x)
        bound = model.bind(variables, rngs={"dropout": key}, mutable="batch_stats")
        (launch,) = jaxops.explain(bound, x).forward
        assert {"clip", "pow"} < set(launch.operations)
        assert bound.variables["batch_stats"] == {"calls": 1}
        assert_close(bound(x), model.apply(variables, x, rngs={"dropout": key}, mutable=True)[0])

    def test_a_train_state_whose_step_is_a_python_number_compiles_once(self, compiles):
        from flax.training.train_state import TrainState

        step = jaxops.fuse(lambda state: state.apply_gradients(grads=state.params))
        state = step(TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(0.5)))
        compiles.clear()
        state = step(step(state))
        assert not compiles and state.step == 3 and state.params["w"].tolist() == [0.125] * 2


class TestEquinox:
    def test_batch_norms_statistics_are_not_batched(self, x):
        def program(fuse):
            def apply(norm, x, state):
                y, state = norm(x, state)
                return activation(y), state

            norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="ema")
            mapped = jax.vmap(fuse(apply), (None, 0, None), (0, None), "batch")
            return jax.tree.leaves(mapped(norm, x, state))

        assert_alike(program)

    @pytest.mark.parametrize("outer", [unchanged, slow(eqx.filter_jit)], ids=["eager", "jit"])
    def test_a_step_returns_its_model_and_state(self, outer, x):
        def program(fuse):
            class Model(eqx.Module):
                mlp: eqx.nn.MLP
                total: eqx.nn.StateIndex
                dropout: eqx.nn.Dropout

                def __init__(self):
                    self.mlp = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
                    self.total = eqx.nn.StateIndex(jnp.zeros(4))
                    self.dropout = eqx.nn.Dropout(0.5)

                @fuse
                def __call__(self, x, state, key):
                    x = jax.vmap(self.mlp)(x) + state.get(self.total)
                    return self.dropout(activation(x), key=key), state.set(self.total, x.mean(0))

            def loss(model, state, key):
                y, state = model(x, state, key)
                return y.mean(), state

            @outer
            @fuse
            def step(model, state, key):
                gradients, state = eqx.filter_grad(loss, has_aux=True)(model, state, key)
                return eqx.apply_updates(model, jax.tree.map(jnp.negative, gradients)), state

            model, state = eqx.nn.make_with_state(Model)()
            for seed in range(2):
                model, state = step(model, state, jax.random.key(seed))
            assert model.mlp.activation is jax.nn.relu
            return jax.tree.leaves(eqx.filter((model, state), eqx.is_array))

        assert_alike(program)

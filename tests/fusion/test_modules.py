"""A module that `fuse` wraps is still a module, with its parameters, its state and its modes."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.fusion.checks import Plain, Tree, assert_close, jit, uniform
from tests.fusion.training import assert_alike, unchanged

eqx = pytest.importorskip("equinox")
nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
optax = pytest.importorskip("optax")

pytestmark = pytest.mark.usefixtures("every_region")


@pytest.fixture
def x():
    return uniform(4, 4, low=-2)


@pytest.mark.parametrize("outer", [unchanged, nnx.jit], ids=["eager", "jit"])
@pytest.mark.thorough
def test_nnx_trains_it_and_switches_its_mode(outer, x):
    def program(fuse):
        class Model(nnx.Module):
            def __init__(self, rngs):
                self.norm = fuse(nnx.LayerNorm(4, rngs=rngs))
                self.batch = fuse(nnx.BatchNorm(4, momentum=0.5, rngs=rngs))
                self.dropout = fuse(nnx.Dropout(0.5, rngs=rngs))

            def __call__(self, x):
                return self.dropout(self.batch(self.norm(x) * x))

        @outer
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: (model(x) * x).sum())(model))

        model = Model(nnx.Rngs(0))
        step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
        model.eval()
        return nnx.clone(model)(x), nnx.to_pure_dict(nnx.state(model))

    assert_alike(program)


def test_the_original_and_the_wrapped_module_share_their_state(x):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    fused = jaxops.fuse(dropout)
    fused(x)
    dropout.eval()
    assert isinstance(fused, nnx.Dropout) and dropout.rngs.count[...] == 1 and fused(x) is x


def test_an_nnx_module_that_is_no_pytree_does_not_become_one():
    class Opaque(nnx.Module, pytree=False):
        def __call__(self):
            pass

    assert jax.tree.leaves(fused := jaxops.fuse(Opaque())) == [fused]


def test_equinox_trains_it_and_switches_its_mode(x):
    def program(fuse):
        model = eqx.nn.Sequential([fuse(eqx.nn.LayerNorm(4)), fuse(eqx.nn.Dropout(0.5))])
        loss = eqx.filter_jit(lambda model, key: (model(x[0], key=key) * x[1]).sum())
        gradients = eqx.filter_grad(loss)(model, jax.random.key(1))
        return (
            jax.tree.leaves(gradients),
            gradients[0].weight,
            loss(eqx.nn.inference_mode(model), None),
        )

    assert_alike(program)


@pytest.mark.parametrize("style", ["setup", "compact", "class"])
def test_linen_gives_it_the_same_variables(style, x):
    def program(fuse):
        class WithSetup(nn.Module):
            def setup(self):
                self.norm = fuse(nn.BatchNorm(False))

            def __call__(self, x):
                return self.norm(x)

        class Compact(nn.Module):
            @nn.compact
            def __call__(self, x):
                return (
                    fuse(nn.BatchNorm)(False) if style == "class" else fuse(nn.BatchNorm(False))
                )(x)

        def loss(variables):
            y, state = model.apply(variables, x, mutable="batch_stats")
            return (y * x).sum(), state

        model = WithSetup() if style == "setup" else Compact()
        variables = model.init(jax.random.key(0), x)
        return variables, jit(jax.grad(loss, has_aux=True))(variables)

    assert_alike(program)


def test_jit_takes_one_whose_module_has_no_hash(x):
    bound = nn.LayerNorm().bind(nn.LayerNorm().init(jax.random.key(0), x[0]))
    for module in eqx.nn.LayerNorm(4), bound:
        assert_close(jax.jit(jaxops.fuse(module))(x[0]), module(x[0]))


def test_it_can_be_pickled(x):
    for module in eqx.nn.LayerNorm(4), nnx.Dropout(0.5, deterministic=True):
        fused = jaxops.fuse(module)
        twin = pickle.loads(pickle.dumps(fused))
        assert type(twin) is type(fused)
        assert_close(twin(x[0]), module(x[0]))


def test_any_other_callable_pytree_keeps_its_leaves(x):
    def program(fuse):
        module = fuse(jax.tree_util.Partial(lambda tree, x: (tree.value * x).sum(), Tree(x[0])))
        return jax.tree.leaves(jax.grad(lambda module: module(x))(module))

    assert_alike(program)


def test_any_other_callable_object_keeps_its_attributes(x):
    class Scaling(Plain):
        def __call__(self, x):
            return jnp.tanh(x * self.scale)

    def program(fuse):
        module = fuse(Scaling(scale=1.0))
        module.scale += 1
        return module(x), copy.deepcopy(module)(x)

    assert_alike(program)

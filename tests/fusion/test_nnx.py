"""Flax NNX trains under `fuse` as it does without it."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.fusion.checks import uniform
from tests.fusion.training import activation, assert_alike, slow, unchanged

flax = pytest.importorskip("flax")
# It imports private parts of JAX, so the newest JAX may have no NNX that loads.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
optax = pytest.importorskip("optax")

SGD = optax.sgd(0.1, momentum=0.5)


@pytest.fixture
def x():
    return uniform(4, 4, low=-2)


class Block(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.w = nnx.Param(uniform(4, 4, seed=seed))
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(activation(self.norm(x @ self.w[...])))


def train(model, optimizer, x, around_loss=unchanged):
    loss, gradients = nnx.value_and_grad(around_loss(lambda model: model(x).mean()))(model)
    optimizer.update(model, gradients)
    return loss


BLOCK = None


def call_the_global(x):
    return BLOCK(x)


class TestNNX:
    @pytest.mark.parametrize("outer", [slow(unchanged), nnx.jit], ids=["eager", "jit"])
    @pytest.mark.parametrize("fused", [slow("method"), slow("loss"), "step"])
    def test_training(self, fused, outer, x):
        def program(fuse):
            at = {"method": unchanged, "loss": unchanged, "step": unchanged, fused: fuse}

            class Model(Block):
                __call__ = at["method"](Block.__call__)

            model = Model()
            optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
            step = outer(at["step"](functools.partial(train, around_loss=at["loss"])))
            losses = [step(model, optimizer, x) for _ in range(3)]
            return losses, nnx.to_pure_dict(nnx.state((model, optimizer)))

        assert_alike(program, fuses=fused != "step")

    @pytest.mark.parametrize(
        "route",
        [
            slow(lambda model: model),
            slow(lambda model: model.__call__),
            lambda model: lambda x: model(x),
            slow(lambda model: functools.partial(Block.__call__, model)),
            lambda model: lambda x: call_the_global(x),
            lambda model: lambda x: sys.modules[__name__].BLOCK(x),
        ],
        ids=["itself", "bound method", "closure", "partial", "a helper's global", "a module's"],
    )
    def test_a_module_that_is_not_an_argument(self, route, x, monkeypatch):
        def program(fuse):
            monkeypatch.setitem(globals(), "BLOCK", model := Block())
            function = fuse(route(model))
            results = [function(x), function(x)]
            model.w[...] = -model.w[...]
            model.eval()
            return results, function(x), nnx.state(model)

        assert_alike(program)

    @pytest.mark.slow
    def test_a_trainer_that_holds_its_model(self, x):
        def program(fuse):
            class Trainer:
                def __init__(self):
                    self.model = Block()
                    self.optimizer = nnx.Optimizer(self.model, SGD, wrt=nnx.Param)

                @fuse
                def step(self, x):
                    return train(self.model, self.optimizer, activation(x))

            trainer = Trainer()
            return [trainer.step(x) for _ in range(3)], nnx.state(trainer.model)

        assert_alike(program)

    def test_a_closure_follows_its_variable_to_a_new_module(self):
        @jaxops.fuse
        def count():
            counter[...] += 1

        old = counter = nnx.Variable(jnp.int32(0))
        count()
        counter = nnx.Variable(jnp.int32(10))
        count()
        assert (old[...], counter[...]) == (1, 11)

    @pytest.mark.filterwarnings("ignore:Using 'Module.sow")
    def test_rngs_shared_variables_and_sown_values(self, x):
        class Model(nnx.Module):
            def __init__(self):
                self.a = self.b = nnx.BatchStat(jnp.float32(0))

            def __call__(self, x, rngs):
                self.a[...] += rngs.uniform()
                self.sow(nnx.Intermediate, "seen", activation(x) * self.b[...])

        def program(fuse):
            model, rngs, function = Model(), nnx.Rngs(0), fuse(Model.__call__)
            shared = model.a
            for _ in range(2):
                function(model, x, rngs=rngs)
            assert model.a is model.b is shared
            return nnx.pop(model, nnx.Intermediate), nnx.state((model, rngs))

        assert_alike(program)

    def test_a_module_that_is_not_a_pytree(self):
        class Counter(nnx.Module, pytree=False):
            def __init__(self):
                self.count, self.step = nnx.Variable(jnp.int32(0)), 1

            @jaxops.fuse
            def __call__(self):
                self.count[...] += self.step

        counter = Counter()
        counter()
        counter.step = 10
        counter()
        assert counter.count[...] == 11

    def test_equal_layers_keep_their_own_state(self, x):
        def program(fuse):
            function = fuse(lambda block, x: block(x))
            blocks = [Block(seed) for seed in range(3)]
            return [function(block, x) for block in blocks], nnx.state(blocks)

        assert_alike(program)

    def test_a_change_that_nnx_forbids_is_still_an_error(self, x):
        model = Block()
        with pytest.raises(flax.errors.TraceContextError):
            jax.eval_shape(lambda x: jaxops.fuse(Block.__call__)(model, x), x)
        assert model.dropout.rngs.count[...] == 0

    def test_a_module_keeps_what_was_done_to_it_before_an_error(self, x):
        def program(fuse):
            model = Block()
            with pytest.raises(ZeroDivisionError):
                fuse(lambda x: (model(activation(x)), 1 / 0))(x)
            return model(x), nnx.state(model)

        assert_alike(program)

    def test_a_module_that_is_made_inside_can_change_outside(self, x):
        def program(fuse):
            model = fuse(lambda x: (model := Block(), model(activation(x)))[0])(x)
            return model(x), nnx.state(model)

        assert_alike(program)

    def test_nnx_still_guards_a_module_from_a_transformation_inside(self, x):
        model = Block()
        with pytest.raises(flax.errors.TraceContextError):
            jaxops.fuse(jax.jit(lambda x: model(x)))(x)

    def test_explain_changes_nothing(self, x):
        model = Block()
        optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
        before = jax.tree.leaves((model, optimizer))
        step = jaxops.fuse(functools.partial(train, around_loss=jaxops.fuse))
        closure = jaxops.fuse(lambda x: model(x))
        for call in (jaxops.fuse(model), x), (closure, x), (step, model, optimizer, x):
            assert "jaxops_fused" in {launch.name for launch in jaxops.explain(*call).forward}
        assert list(map(id, jax.tree.leaves((model, optimizer)))) == list(map(id, before))

    def test_explain_takes_the_gradient_of_a_module_that_a_closure_reaches(self):
        norm, x = nnx.RMSNorm(1024, rngs=nnx.Rngs(0)), jax.ShapeDtypeStruct((2048, 1024), "float32")
        (launch,) = jaxops.explain(jaxops.fuse(lambda x: norm(x)), x).backward
        assert "f32[1,1024]" in launch.writes

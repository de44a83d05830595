"""with_precision reaches every product. Its "bf16" mode shows that on any back end, by rounding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType, PartitionSpec

import harness
import jaxgpu
from jaxgpu.ffi.gemm import MATMUL
from matmul_problem import normal

ODD = 1 + 2**-10  # bfloat16 rounds it to 1, and TF32 does not.
X, W = np.full((4, 1), ODD, np.float32), np.full((1, 1), 2 * ODD, np.float32)


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


with_jvp.defjvp(lambda p, t: (with_jvp(*p), t[0] @ p[1] + p[0] @ t[1]))


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


def on_a_mesh(x, w, check_vma=True):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    rows = PartitionSpec("rows")
    specs = {"in_specs": (rows, PartitionSpec()), "out_specs": rows, "check_vma": check_vma}
    return jax.shard_map(with_vjp if not check_vma else jnp.dot, mesh=mesh, **specs)(x, w)


# Each is x @ w.
PLACES = {
    "plain": jnp.matmul,
    "jit": jax.jit(jax.jit(jnp.matmul)),
    "scan": lambda x, w: lax.scan(lambda _, row: (None, row @ w), None, x)[1],
    "cond": lambda x, w: lax.cond(x.sum() > 0, jnp.matmul, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "nested": jax.jit(lambda x, w: lax.map(jax.checkpoint(lambda r: with_vjp(r[None], w)[0]), x)),
    "convolution": lambda x, w: lax.conv(x[..., None], w[..., None], (1,), "VALID")[..., 0],
    "asks_for_highest": functools.partial(jnp.matmul, precision="highest"),
    "shard_map": on_a_mesh,
    "unchecked_shard_map": functools.partial(on_a_mesh, check_vma=False),
}


def value_and_gradients(fn):
    return jax.value_and_grad(lambda x, w: fn(x, w).sum(), (0, 1))


class ReachTest(harness.TestCase):
    def rounded(self, fn, **options):
        return jaxgpu.with_precision(fn, "bf16", **options)

    @parameterized.product(place=list(PLACES), order=("inside", "outside"))
    def test_values_and_gradients(self, place, order):
        def training(**options):
            if order == "inside":
                return value_and_gradients(self.rounded(PLACES[place], **options))
            return self.rounded(value_and_gradients(PLACES[place]), **options)

        train = training()
        with jax.default_device(jax.devices("cpu" if "shard_map" in place else None)[0]):
            for run in train, jax.jit(train):
                total, (d_x, d_w) = run(X, W)
                self.assert_equal([total, *np.ravel(d_x), *np.ravel(d_w)], [8, 2, 2, 2, 2, 4])
        if harness.HAS_EXTENSION:
            program = harness.lower_for_cuda(training(implementation="cuda"), X, W)
            self.assertNotRegex(program.as_text(), r"hlo\.(dot|convol)")

    @parameterized.parameters("plain", "scan", "custom_jvp")
    def test_forward_mode(self, place):
        _, tangent = jax.jvp(self.rounded(PLACES[place]), (X, W), (X, W))
        self.assert_equal(tangent, np.full((4, 1), 4))

    @parameterized.parameters("custom_jvp", "custom_vjp")
    def test_second_derivative_and_vmap(self, place):
        def slope(w):
            return jax.grad(lambda x: self.rounded(PLACES[place])(x, w).sum())(X).sum()

        self.assert_equal(jax.vmap(jax.grad(slope))(W[None]), [[[4]]])

    def test_while_loop(self):
        def loop(x, w):  # Unrounded, the condition would hold one turn less.
            return lax.while_loop(lambda x: (x @ w).max() <= 8, lambda x: x @ w, x)

        self.assert_equal(self.rounded(loop)(X, W), np.full((4, 1), 8))

    def test_custom_rules_keep_their_own_meaning(self):
        @jax.custom_vjp
        def clipped(x, count):
            return x, count, x

        clipped.defvjp(lambda *a: (clipped(*a), None), lambda _, g: (g[0].clip(max=3), None))

        def loss(x, w):
            scaled = jax.custom_jvp(lambda x: x @ lax.stop_gradient(W))
            scaled.defjvp(lambda p, t: (scaled(*p), 5 * t[0]))
            return jax.nn.relu(scaled(clipped(x, 1)[0]) @ w).sum()

        self.assert_equal(jax.grad(self.rounded(loss))(X, W), np.full((4, 1), 3))

    def test_only_the_function_is_changed(self):
        inner = jax.jit(jnp.matmul)
        self.assert_equal(self.rounded(inner)(X, W), np.full((4, 1), 2))
        self.assertGreater(inner(X, W).min(), 2)

    def test_what_is_no_array_passes_through(self):
        def fn(x, *, name, times):
            return {name: x @ W if times > 1 else x, "note": ("text", times, None)}

        result = self.rounded(fn)(jnp.asarray(X), name="y", times=2)
        self.assert_equal(result["y"], np.full((4, 1), 2))
        self.assertEqual(result["note"], ("text", 2, None))

    def test_integers_stay_exact(self):
        a = np.int32([[2**25 + 1]])
        np.testing.assert_array_equal(self.rounded(jnp.matmul)(a, np.ones_like(a)), a)

    def test_both_parts_of_a_complex_number_are_rounded(self):
        a = np.complex64([[ODD + 1j * ODD]])
        np.testing.assert_array_equal(self.rounded(jnp.matmul)(a, np.ones_like(a)), [[1 + 1j]])

    def test_a_weakly_typed_operand_is_not_narrowed(self):
        def fn(x):
            return jnp.matmul(jnp.full((1, 1), 2.0**17), x, preferred_element_type=jnp.float32)

        self.assert_equal(jaxgpu.with_precision(fn)(jnp.full((1, 1), 0.25, jnp.float16)), [[2**15]])

    def test_disable_jit(self):
        with jax.disable_jit():
            self.assert_equal(self.rounded(PLACES["nested"])(X, W), np.full((4, 1), 2))

    def test_an_eager_call_compiles_once(self):
        fn = self.rounded(lambda x, w: jax.nn.relu(PLACES["jit"](x, w) @ w))
        fn(X, W)
        with jax.log_compiles(), self.assertNoLogs("jax._src.interpreters.pxla", "WARNING"):
            fn(X, W)

    def test_our_own_layers_follow(self):
        weights = jaxgpu.RNNWeights.init(jax.random.key(0), "gru", 1, 40)
        program = jax.make_jaxpr(jaxgpu.with_precision(jaxgpu.gru))(X, weights)
        self.assertIn("precision='highest'", str(program))

    def test_a_mode_that_was_named_to_jaxgpu_is_kept(self):
        for inner in functools.partial(jaxgpu.matmul, precision="bf16"), self.rounded(jnp.matmul):
            self.assert_equal(jaxgpu.with_precision(inner)(X, W), np.full((4, 1), 2))

    @harness.needs_extension
    @parameterized.parameters(("nothing_saveable", 3), ("dots_with_no_batch_dims_saveable", 2))
    def test_checkpoint_policies_still_know_products(self, policy, products):
        policy = getattr(jax.checkpoint_policies, policy)
        fn = jax.checkpoint(lambda x, w: jnp.sin(x @ w).sum(), policy=policy)
        train = jax.value_and_grad(self.rounded(fn, implementation="cuda"))
        calls = harness.custom_calls(train, X, W)
        self.assertLen(calls[MATMUL], products)

    def test_bad_arguments(self):
        op = jaxgpu.with_precision
        self.assert_bad_argument(TypeError, "fn must be a function", op, {"fn": "highest"})
        self.assert_bad_argument(ValueError, "'best'", op, {"fn": jnp.dot, "precision": "best"})
        self.assert_bad_argument(ValueError, "'gpu'", op, {"fn": jnp.dot, "implementation": "gpu"})


class ModelTest(harness.TestCase):
    """Unmodified models get float32's accuracy."""

    def check(self, gradient, parameters, x):
        forced = functools.partial(jaxgpu.with_precision, implementation="cuda")
        routed, forced = (functools.partial(gradient, w) for w in (jaxgpu.with_precision, forced))
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            expected = gradient(lambda fn: fn, *jax.tree.map(harness.wide, (parameters, x)))
            expected = jax.tree.map(np.asarray, expected)
        for accurate in (routed, forced) if harness.ON_GPU else (routed,):
            trees = jax.jit(accurate)(parameters, x), expected
            flat = (np.concatenate([np.ravel(a) for a in jax.tree.leaves(t)]) for t in trees)
            self.assert_close(*flat, 5e-6)
        if harness.HAS_EXTENSION:
            text = harness.lower_for_cuda(forced, parameters, x).as_text()
            self.assertNotRegex(text, r"hlo\.(dot|convolution)")

    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))

    @harness.needs("flax")
    def test_linen(self):
        from flax import linen as nn

        layers = nn.Conv(16, (3,), 2), nn.gelu, nn.MultiHeadAttention(2), nn.remat(nn.Dense)(3)
        model, (x,) = nn.Sequential(layers), normal((2, 10, 64))
        self.check(
            lambda wrap, *args: jax.grad(lambda *a: (wrap(model.apply)(*a) ** 2).sum())(*args),
            model.init(jax.random.key(0), x),
            x,
        )

    @harness.needs("equinox")
    def test_equinox(self):
        import equinox as eqx

        parameters, rest = eqx.partition(
            eqx.nn.MLP(64, 3, 64, 2, key=jax.random.key(0)), eqx.is_array
        )

        def gradient(wrap, parameters, x):
            loss = wrap(lambda model: (jax.vmap(model)(x) ** 2).sum())
            return eqx.filter_grad(loss)(eqx.combine(parameters, rest))

        self.check(gradient, parameters, *normal((5, 64)))

    @harness.needs("flax")
    def test_nnx_modules_that_update_themselves(self):
        from flax import nnx

        def trained(wrap):
            rngs = nnx.Rngs(0)
            linear = nnx.Linear(64, 8, precision="highest", rngs=rngs)
            model = nnx.Sequential(linear, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            step = nnx.jit(nnx.grad(lambda model, x: (wrap(model.__call__)(x) ** 3).sum()))
            gradients = [step(model, *normal((6, 64)))["layers"][0]["kernel"] for _ in range(2)]
            return jax.tree.leaves([gradients, nnx.state(model, nnx.BatchStat)])

        self.assert_close(trained(jaxgpu.nnx.with_precision), trained(lambda fn: fn), 1e-5)

    @parameterized.parameters(jnp.asarray, np.asarray)
    @harness.needs("flax")
    def test_an_update_of_a_module_is_never_lost(self, as_restored):
        from flax import errors, nnx

        model, (x,) = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), normal((6, 8))
        nnx.update(model, jax.tree.map(as_restored, nnx.state(model, nnx.Param)))
        with self.assertRaises(errors.TraceContextError) as caught:
            jaxgpu.with_precision(nnx.BatchNorm.__call__)(model, x)
        self.assertIn("jaxgpu.nnx.with_precision", str(caught.exception.__notes__))
        jaxgpu.nnx.with_precision(nnx.BatchNorm.__call__)(model, x)
        self.assert_close(model.mean[...], 0.01 * x.mean(0), 1e-5)

    @harness.needs("flax")
    def test_a_module_of_an_outer_trace_is_read_and_left_whole(self):
        from flax import errors, nnx

        (x,), rngs = normal((3, 4)), nnx.Rngs(0)
        linear, norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.assertLen(jaxgpu.explain(jaxgpu.nnx.with_precision(linear), x), 1)
        product = jax.jit(jaxgpu.nnx.with_precision(linear))(x)
        self.assert_close(product, harness.wide(x) @ harness.wide(linear.kernel[...]), 1e-6)
        with self.assertRaises(errors.TraceContextError):
            jax.jit(jaxgpu.nnx.with_precision(norm))(x)
        self.assert_equal(norm.mean[...], np.zeros(4))

    @parameterized.parameters("eval", "sow", "grow", "shrink", "share", "hand_back", "optimize")
    @harness.needs("flax")
    def test_all_that_nnx_jit_carries_back(self, name):
        import optax
        from flax import nnx

        (x,) = normal((3, 4))

        def optimize(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: (model(x) ** 3).sum())(model))

        change = {
            "eval": lambda model, _: model.eval(),
            "sow": lambda model, _: model.sow(nnx.Intermediate, "seen", model(x)),
            "grow": lambda model, _: model.layers.append(nnx.Linear(4, 2, rngs=nnx.Rngs(1))),
            "shrink": lambda model, _: delattr(model.layers[0], "bias"),
            "share": lambda model, _: setattr(model, "tied", model.layers[0].kernel),
            "hand_back": lambda model, _: (model.layers[0], nnx.Param(model(x))),
            "optimize": optimize,
        }[name]

        def changed(wrap):
            rngs = nnx.Rngs(0)
            linear = nnx.Linear(4, 4, precision="highest", rngs=rngs)
            model = nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs))
            optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
            result = wrap(change)(model, optimizer)
            # One graph of them all shows which objects are the same.
            graph, state = nnx.split(nnx.List([linear, model, optimizer, nnx.data(result)]))
            arrays = map(jnp.asarray, jax.tree.leaves(state))
            numbers = [a for a in arrays if jnp.issubdtype(a.dtype, jnp.number)]
            return sorted(re.sub("0x[0-9a-f]+|,", "", repr(graph)).splitlines()), numbers

        (graph, state), expected = changed(jaxgpu.nnx.with_precision), changed(nnx.jit)
        self.assertEqual(graph, expected[0])
        self.assert_close(state, expected[1], 1e-5)


class LibraryTest(harness.TestCase):
    """Solvers, which lean on custom rules and on primitives of their own."""

    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))

    def check(self, solve):
        a = normal((4, 4))[0] / 8

        def loss(a):
            return jnp.sin(solve(a)).sum()

        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            expected = jax.device_get(jax.jit(jax.value_and_grad(loss))(harness.wide(a)))
        outside = jax.jit(jax.value_and_grad(jaxgpu.with_precision(loss)))
        for fn in outside, jaxgpu.with_precision(jax.value_and_grad(loss)):
            self.assert_close(fn(a), expected, 1e-4)
        self.assertNotIn("select_if_vmap", str(jaxgpu.explain(outside, a)))
        for line in re.findall(r"hlo\.dot_general.*", outside.lower(a).as_text()):
            self.assertIn("HIGHEST", line)

    @harness.needs("optimistix")
    def test_optimistix(self):
        import optimistix

        def solve(a):
            start, solver = jnp.zeros(4, a.dtype), optimistix.Newton(1e-6, 1e-6)
            return optimistix.root_find(
                lambda x, a: x - jnp.tanh(a @ x + 1), solver, start, a
            ).value

        self.check(solve)

    @parameterized.parameters("QR", "GMRES")
    @harness.needs("lineax")
    def test_lineax(self, name):
        import lineax

        def solve(a):
            b, solver = jnp.ones(4, a.dtype), getattr(lineax, name)(*[1e-6] * 2 * (name != "QR"))
            operator = lineax.FunctionLinearOperator(lambda x: x + a @ x, jax.eval_shape(lambda: b))
            return lineax.linear_solve(operator, b, solver).value

        self.check(solve)

    @parameterized.parameters("RecursiveCheckpointAdjoint", "BacksolveAdjoint")
    @harness.needs("diffrax")
    def test_diffrax(self, adjoint):
        import diffrax

        def solve(a):
            term = diffrax.ODETerm(lambda t, y, a: jnp.tanh(a @ y))
            problem = term, diffrax.Heun(), 0, 1, 0.125, jnp.ones(4, a.dtype), a
            return diffrax.diffeqsolve(
                *problem, adjoint=getattr(diffrax, adjoint)(), max_steps=8
            ).ys

        self.check(solve)


if __name__ == "__main__":
    absltest.main()

"""The layers for NNX, linen and Equinox, and compat.lstm, beside a stack of the oracle's."""

import functools
import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import rnn_problem
from rnn_problem import Problem

KEY = jax.random.key(0)
CLASSES = {"lstm": "LSTM", "gru": "GRU", "tanh": "Elman", "relu": "Elman"}


def two_layers(problem):
    """x, Layers, a state and masks, and the y and final state that the oracle gives for them."""
    inputs = (problem.projection or problem.hidden) * (1 + problem.pair)
    problems = [problem, problem.but(inputs=inputs, seed=1)]
    first, masks, _ = problem.data
    y, finals = first["x"], []
    for each in problems:
        arguments, _, cotangents = each.data
        (y, final), _ = each.expected((arguments | {"x": y}, masks, cotangents))
        finals.append(final)
    join = functools.partial(
        jax.tree.map, lambda *a: (np.concatenate if problem.pair else np.stack)(a)
    )
    layers = jaxgpu.Layers(each.data[0]["weights"] for each in problems)
    states = {
        name: join(*(each.data[0][name] for each in problems))
        for name in ("state", "reset_state")
        if name in first
    }
    return first["x"], layers, states | masks, (y, join(*finals))


class Framework(metaclass=parameterized.TestGeneratorMetaclass):
    """The tests that all three share. Each says how to build a layer and call it."""

    @parameterized.parameters(
        {"cell": "lstm", "pair": True, "cell_clip": 0.3},
        {"cell": "lstm", "projection": 6, "time_major": True},
        {"cell": "gru", "pair": True, "biases": ("b_ih",)},
        {"cell": "relu"},
    )
    def test_a_stack_with_every_feature(self, **kind):
        problem = Problem(**kind, **rnn_problem.EVERYTHING)
        x, layers, inputs, expected = two_layers(problem)
        options = {"time_major": problem.time_major, "precision": "highest"}
        options |= {"cell_clip": problem.cell_clip} if problem.cell == "lstm" else {}
        options |= {"activation": "relu"} if problem.cell == "relu" else {}
        call = self.from_weights(CLASSES[problem.cell], layers, **options)
        self.assert_close(call(x, **inputs), expected, 5e-6)

    @parameterized.parameters(
        {"cell": "lstm", "projection": 6, "time_major": True}, {"cell": "gru"}, {"cell": "tanh"}
    )
    def test_steps_make_the_sequence(self, **kind):
        problem = Problem(**kind, **rnn_problem.EVERYTHING | {"lengths": False})
        x, layers, inputs, expected = two_layers(problem)
        options = {"time_major": problem.time_major, "precision": "highest"}
        step = self.from_weights(CLASSES[problem.cell], layers, method="step", **options)
        time, state, ys = 0 if problem.time_major else 1, inputs["state"], []
        for x_t, reset in zip(
            *(np.moveaxis(a, time, 0) for a in (x, inputs["resets"])), strict=True
        ):
            y, state = step(x_t, state, reset=reset, reset_state=inputs["reset_state"])
            ys.append(y)
        self.assert_close((np.stack(ys, time), state), expected, 5e-6)

    def test_a_step_of_one_row_and_steps_that_are_refused(self):
        x, layers, _, _ = two_layers(Problem("gru"))
        step, call = (self.from_weights("GRU", layers, method=m) for m in ("step", "__call__"))
        y, h = call(x[0, :1])
        self.assert_same_bits(step(x[0, 0], None), (y[0], h))
        with self.assertRaisesRegex(ValueError, r"GRU.step: reset must be \[\*batch\]"):
            step(x[:, 0], None, reset=np.zeros(x.shape[:2], bool))
        _, pairs, _, _ = two_layers(Problem("gru", pair=True))
        with self.assertRaisesRegex(ValueError, "GRU.step: a bidirectional layer needs the whole"):
            self.from_weights("GRU", pairs, method="step")(x[:, 0], None)

    def test_dropout_lies_between_layers_and_follows_its_key(self):
        identity = jaxgpu.RNNWeights(np.eye(50, dtype=np.float32), np.zeros((50, 50), np.float32))
        call = self.from_weights(
            "Elman", jaxgpu.Layers([identity] * 3), activation="relu", dropout=0.5
        )
        x = np.ones((4, 20, 50), np.float32)
        y, again, other = (np.asarray(call(x, seed=seed)[0]) for seed in (1, 1, 2))
        self.assertEqual(set(y.flat), {0, 4})  # Twice, and with two masks.
        self.assertAlmostEqual((y > 0).mean(), 0.25, delta=0.03)
        self.assert_equal(y, again)
        self.assertTrue((y != other).any())
        self.assert_equal(call(x)[0], x)

    def test_a_dropout_of_one_gives_the_first_layer_zero_gradients(self):
        problem = Problem("gru", inputs=20, precision="highest")
        x, layers, _, _ = two_layers(problem)
        d_y, d_h = problem.data[2]

        def loss(layers):
            call = self.from_weights("GRU", layers, dropout=1.0, precision="highest")
            return (call(x, seed=1)[0] * d_y).sum()

        first, second = jax.grad(loss)(layers)
        on_zeros = {"x": np.zeros_like(x), "weights": layers[1]}, {}, (d_y, np.zeros_like(d_h))
        self.assert_close(first, jax.tree.map(np.zeros_like, layers[0]), 0)
        self.assert_close(second, problem.expected(on_zeros)[1]["weights"], 5e-6)

    @parameterized.parameters(("lstm", False), ("gru", True))
    def test_one_layer_takes_a_cells_state(self, cell, time_major):
        problem = Problem(cell, time_major=time_major, **rnn_problem.EVERYTHING)
        arguments, masks, _ = problem.data
        options = {"time_major": time_major, "precision": "highest"}
        call = self.from_weights(CLASSES[cell], jaxgpu.Layers([arguments["weights"]]), **options)
        actual = call(
            arguments["x"], arguments["state"], reset_state=arguments["reset_state"], **masks
        )
        y, final = problem.expected()[0]
        self.assert_close(actual, (y, jax.tree.map(lambda a: a[None], final)), 5e-6)

    def test_reset_state_without_resets_warns_once_at_the_callers_line(self):
        x, layers, inputs, _ = two_layers(Problem("gru", reset_state=True))
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            self.from_weights("GRU", layers)(x, **inputs)
        (warning,) = [w for w in caught if w.category is UserWarning]
        self.assertStartsWith(
            str(warning.message), "GRU: reset_state has no effect without resets="
        )
        self.assertEqual(warning.filename, __file__)

    def test_false_and_zero_mean_none_as_in_jax_and_pytorch(self):
        x, layers, _, expected = two_layers(Problem("lstm"))
        call = self.from_weights("LSTM", layers, dropout=False, proj_size=0, precision="highest")
        self.assert_close(call(x, seed=1), expected, 5e-6)

    def test_a_fresh_layer_trains_in_float16_with_float32_weights(self):
        x = np.random.default_rng(0).normal(size=(3, 6, 5)).astype(np.float32)
        y, gradients = self.y_and_gradients(x, num_layers=2, bidirectional=True)
        self.assertEqual((y.shape, y.dtype), ((3, 6, 16), np.float16))
        self.assertLen(jax.tree.leaves(gradients), 16)
        for gradient in jax.tree.leaves(gradients):
            self.assertEqual(gradient.dtype, np.float32)
            self.assertGreater(np.abs(gradient).max(), 0)

    def test_bad_arguments(self):
        x, layers, inputs, _ = two_layers(Problem("gru", state=True))
        with self.assertRaisesRegex(
            ValueError, r"GRU: each array of state must be .* \(2, 5, 20\)"
        ):
            self.from_weights("GRU", layers)(x, inputs["state"][0])
        with self.assertRaisesRegex(ValueError, "GRU: dropout must be a number from 0 to 1"):
            self.from_weights("GRU", layers, dropout=2)(x)
        with self.assertRaisesRegex(ValueError, "GRU: dropout must be a number .* got True"):
            self.from_weights("GRU", layers, dropout=True)(x)
        with self.assertRaisesRegex(ValueError, "(?s)w_ih_l0 must be a matrix.*vmap"):
            self.from_weights("GRU", jax.tree.map(lambda a: np.stack([a, a]), layers))
        with self.assertRaisesRegex(ValueError, "must be an RNNWeights, or Layers"):
            self.from_weights("GRU", tuple(layers))
        with self.assertRaisesRegex(ValueError, "w_ih_l1 must be what the first layer implies"):
            self.from_weights("GRU", jaxgpu.Layers([layers[0]] * 2))


@harness.needs("flax")
class NnxTest(Framework, harness.TestCase):
    def from_weights(self, name, layers, method="__call__", **options):
        from flax import nnx

        layer = getattr(jaxgpu.nnx, name).from_weights(layers, rngs=nnx.Rngs(0), **options)

        def call(*args, seed=None, **kwargs):
            layer.eval() if seed is None else layer.train()
            return nnx.jit(getattr(type(layer), method))(
                layer, *args, rngs=nnx.Rngs(seed or 0), **kwargs
            )

        return call

    def y_and_gradients(self, x, **options):
        from flax import nnx

        layer = jaxgpu.nnx.LSTM(5, 8, dtype=jnp.float16, rngs=nnx.Rngs(0), **options)
        return layer(x)[0], nnx.grad(lambda layer: layer(x)[0].sum())(layer)

    def test_names_in_a_checkpoint_and_its_own_stream_of_keys(self):
        from flax import nnx

        layer = jaxgpu.nnx.GRU(2, 30, num_layers=2, use_bias=False, dropout=0.5, rngs=nnx.Rngs(0))
        self.assertCountEqual(
            nnx.state(layer, nnx.Param), ["w_ih_l0", "w_hh_l0", "w_ih_l1", "w_hh_l1"]
        )
        x = np.ones((4, 2), np.float32)
        self.assertTrue((layer(x)[0] != layer(x)[0]).any())
        with self.assertRaisesRegex(TypeError, "LSTM: rngs must be an nnx.Rngs"):
            jaxgpu.nnx.LSTM(in_features=2, hidden_features=3, rngs=KEY)


@harness.needs("flax")
class LinenTest(Framework, harness.TestCase):
    def from_weights(self, name, layers, method="__call__", **options):
        params = jaxgpu.linen.to_params(layers)
        sizes = {"num_layers": len(layers), "bidirectional": "w_ih_l0_reverse" in params}
        sizes |= {"use_bias": "b_ih_l0" in params}
        sizes |= {"proj_size": params["w_hr_l0"].shape[1]} if "w_hr_l0" in params else {}
        features = params.get("w_hr_l0", params["w_hh_l0"]).shape[0]
        layer = getattr(jaxgpu.linen, name)(features, **sizes, **options)

        def call(*args, seed=None, **kwargs):
            kwargs |= {
                "deterministic": seed is None,
                "rngs": {"dropout": jax.random.key(seed or 0)},
            }
            return layer.apply({"params": params}, *args, method=method, **kwargs)

        return call

    def y_and_gradients(self, x, **options):
        layer = jaxgpu.linen.LSTM(8, dtype=jnp.float16, **options)
        variables = layer.init(KEY, x)
        return layer.apply(variables, x)[0], jax.grad(lambda v: layer.apply(v, x)[0].sum())(
            variables
        )

    def test_names_in_a_checkpoint(self):
        x = np.ones((4, 2), np.float32)
        params = jaxgpu.linen.LSTM(3, bidirectional=True, proj_size=2).init(KEY, x)["params"]
        fields = "w_ih", "w_hh", "b_ih", "b_hh", "w_hr"
        self.assertCountEqual(params, [f + way for f in fields for way in ("_l0", "_l0_reverse")])
        self.assert_same_bits(jaxgpu.linen.to_params(jaxgpu.linen.from_params(params)), params)
        for name in params:
            with self.assertRaisesRegex(ValueError, "^from_params: "):
                jaxgpu.linen.from_params({k: v for k, v in params.items() if k != name})
        with self.assertRaisesRegex(ValueError, "LSTM: the params hold b_hh_l0_reverse"):
            jaxgpu.linen.LSTM(3, proj_size=2).apply({"params": params}, x)

    def test_params_of_another_shape(self):
        x, layer = np.ones((4, 2), np.float32), jaxgpu.linen.GRU(3)
        seeds = jax.vmap(layer.init, (0, None))(jax.random.split(KEY), x)
        with self.assertRaisesRegex(ValueError, r"(?s)^GRU: w_ih_l0 .* got \(2, 2, 9\).*vmap"):
            layer.apply(seeds, x)
        with self.assertRaisesRegex(ValueError, r"^GRU: w_ih_l0 .* = \(2, 12\), got \(2, 9\).$"):
            jaxgpu.linen.GRU(4).apply(layer.init(KEY, x), x)

    def test_dropout_with_one_layer_warns(self):
        with self.assertWarnsRegex(UserWarning, "GRU: dropout=0.5 has no effect with one layer"):
            jaxgpu.linen.GRU(3, dropout=0.5).init(KEY, np.ones((4, 2), np.float32))


@harness.needs("equinox")
class EquinoxTest(Framework, harness.TestCase):
    def from_weights(self, name, layers, method="__call__", **options):
        import equinox as eqx

        layer = getattr(jaxgpu.equinox, name).from_weights(layers, **options)

        def call(*args, seed=None, **kwargs):
            model = eqx.nn.inference_mode(layer, seed is None)
            return eqx.filter_jit(getattr(type(model), method))(
                model, *args, key=seed and jax.random.key(seed), **kwargs
            )

        return call

    def y_and_gradients(self, x, **options):
        layer = jaxgpu.equinox.LSTM(5, 8, compute_dtype=jnp.float16, key=KEY, **options)
        return jax.vmap(layer)(x)[0], jax.grad(lambda layer: layer(x)[0].sum())(layer)

    def test_order_in_a_checkpoint_and_a_missing_key(self):
        layer = jaxgpu.equinox.GRU(2, 3, num_layers=2, dropout=0.1, key=KEY)
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(layer)]
        fields = "w_ih", "w_hh", "b_ih", "b_hh"
        self.assertEqual(
            paths,
            [
                *(f".weights[{i}].{f}" for i in (0, 1) for f in fields),
                ".dropout.p",
                ".dropout.inference",
            ],
        )
        with self.assertRaisesRegex(ValueError, "GRU: dropout needs a key"):
            layer(np.ones((4, 2), np.float32))
        with self.assertRaisesRegex(ValueError, "these weights have num_layers=2, got 5"):
            jaxgpu.equinox.GRU.from_weights(layer.weights, num_layers=5)

    def test_dropout_with_one_layer_warns(self):
        with self.assertWarnsRegex(UserWarning, "GRU: dropout=0.5 has no effect with one layer"):
            jaxgpu.equinox.GRU(2, 3, dropout=0.5, key=KEY)


@harness.needs("flax")
class InitializerTest(harness.TestCase):
    def params(self, framework, **options):
        from flax import linen, nnx

        options |= {"num_layers": 2, "bidirectional": True, "proj_size": 4}
        if framework == "nnx":
            layer = jaxgpu.nnx.LSTM(3, 8, rngs=nnx.Rngs(0), **options)
            return jaxgpu.linen.to_params(layer.weights)
        return linen.unbox(jaxgpu.linen.LSTM(8, **options).init(KEY, np.ones((2, 3), "f4")))[
            "params"
        ]

    @parameterized.parameters("nnx", "linen")
    def test_each_makes_its_own_arrays(self, framework):
        makers = jax.nn.initializers
        own = {"kernel_init": makers.ones, "recurrent_kernel_init": makers.orthogonal()}
        params, usual = self.params(framework, **own), self.params(framework)
        for name, array in params.items():
            if name.startswith("w_hh"):
                self.assert_close(harness.wide(array) @ harness.wide(array).T, np.eye(4), 1e-3)
            else:
                self.assert_equal(array, usual[name] if name[0] == "b" else np.ones(array.shape))
        self.assertFalse((params["w_hh_l0"] == params["w_hh_l0_reverse"]).all())
        zeroed = self.params(framework, bias_init=makers.zeros)
        self.assertEqual({name[:4] for name, a in zeroed.items() if not a.any()}, {"b_ih", "b_hh"})

    def test_they_may_name_mesh_axes(self):
        from flax import linen

        make = linen.with_partitioning(jax.nn.initializers.ones, (None, "model"))
        layer, x = jaxgpu.linen.GRU(8, kernel_init=make), np.ones((2, 3), "f4")
        variables = layer.init(KEY, x)
        self.assertEqual(
            linen.get_partition_spec(variables)["params"]["w_ih_l0"], jax.P(None, "model")
        )
        self.assertEqual(layer.apply(variables, x)[0].shape, (2, 8))

    def test_linens_positional_fields_keep_their_places(self):
        fields = 8, 1, False, 0.0, None, True, None, False, None, jnp.float32, None, None
        self.assertEqual(jaxgpu.linen.LSTM(*fields, 0.5).cell_clip, 0.5)


class LayersTest(harness.TestCase):
    @harness.needs("equinox")
    def test_an_error_names_the_layer_that_was_called(self):
        x = np.ones((2, 3, 4), np.float32)
        layer = functools.partial(jaxgpu.equinox.GRU, 4, 5, key=jax.random.key(0))
        with self.assertRaisesRegex(ValueError, "^GRU: lengths must be"):
            layer()(x, lengths=np.ones(3, np.int32))
        with self.assertRaisesRegex(ValueError, "^GRU: precision must be"):
            layer(precision="exact")(x)
        self.assertStartsWith(jaxgpu.explain(layer(), x)[0], "gru forward: ")

    def test_two_layers_are_not_taken_for_two_directions(self):
        x, layers, _, _ = two_layers(Problem("gru", inputs=20))
        stacked = jaxgpu.gru(jaxgpu.gru(x, layers[0])[0], layers[1])[0]
        self.assert_close(jaxgpu.gru(x, layers)[0], stacked, 1e-3)
        self.assert_same_bits(jaxgpu.gru(x, layers[:1]), jaxgpu.gru(x, layers[0]))

    def test_slices_and_sums_are_still_stacks(self):
        _, layers, _, _ = two_layers(Problem("gru", inputs=20))
        for stack in layers[:], layers[:1] + layers[1:], 2 * layers[:1]:
            self.assertEqual((type(stack), len(stack)), (jaxgpu.Layers, 2))
        with self.assertRaisesRegex(ValueError, "to_flat: Layers cannot hold Layers"):
            jaxgpu.convert.to_flat(jaxgpu.Layers([layers]))

    @harness.needs("flax")
    def test_flax_serializes_it(self):
        from flax import serialization

        _, layers, _, _ = two_layers(Problem("gru", pair=True))
        blank = jaxgpu.linen.from_params(
            jax.tree.map(np.zeros_like, jaxgpu.linen.to_params(layers))
        )
        restored = serialization.from_bytes(blank, serialization.to_bytes(layers))
        self.assertIsInstance(restored, jaxgpu.Layers)
        self.assert_same_bits(restored, layers)

    def test_it_survives_pickle_and_export(self):
        _, layers, _, _ = two_layers(Problem("gru", pair=True))
        exported = jax.export.export(jax.jit(lambda layers: layers))(layers).serialize()
        for copy in (
            pickle.loads(pickle.dumps(layers)),
            jax.export.deserialize(exported).call(layers),
        ):
            self.assertIsInstance(copy, jaxgpu.Layers)
            self.assert_same_bits(copy, layers)

    def test_the_frameworks_are_optional(self):
        code = (
            "import sys; sys.modules['flax'] = None; import jaxgpu; print('imported'); jaxgpu.nnx"
        )
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        self.assertEqual(done.stdout, "imported\n")
        self.assertIn("jaxgpu.nnx needs Flax: pip install flax", done.stderr)


class CompatTest(harness.TestCase):
    @parameterized.parameters((False, 0.0), (True, False))
    def test_beside_the_reference_in_jax(self, bidirectional, dropout):
        from jax.experimental import rnn

        self.enter_context(jax.numpy_rank_promotion("allow"))
        self.enter_context(jax.default_matmul_precision("highest"))
        sizes, rng = (5, 7, 2), np.random.default_rng(0)
        flat = rnn.init_lstm_weight(KEY, *sizes, bidirectional)
        x, h, c = (
            rng.normal(size=s).astype("f4")
            for s in [(3, 6, 5), *[(2 + 2 * bidirectional, 3, 7)] * 2]
        )
        rest = jnp.array([6, 2, 4], jnp.int32), *sizes, dropout, bidirectional

        def ours(*args):
            return jaxgpu.compat.lstm(*args, *rest)

        def theirs(x, h, c, flat):
            return rnn.lstm_ref(
                x, h, c, *rnn.unpack_lstm_weights(flat, *sizes, bidirectional), *rest
            )

        def train(fn):
            outputs, back = jax.vjp(fn, x, h, c, flat)
            return outputs, back(outputs)

        self.assert_close(train(ours), train(theirs), 5e-6)

    def test_bad_arguments(self):
        x, state, lengths = np.ones((1, 2, 1), "f4"), np.ones((2, 1, 1), "f4"), np.int32([2])
        call = functools.partial(jaxgpu.compat.lstm, x, state, state)
        with self.assertRaisesRegex(ValueError, r"compat.lstm: the flat weights must be \(32,\)"):
            call(np.ones(31, "f4"), lengths, 1, 1, 2, 0.0, False)
        with self.assertRaisesRegex(ValueError, "compat.lstm: dropout must be 0"):
            call(np.ones(32, "f4"), lengths, 1, 1, 2, np.float32(0.5), False)
        with self.assertRaisesRegex(ValueError, "compat.lstm: x must have 2 features"):
            call(np.ones(36, "f4"), lengths, 2, 1, 2, 0.0, False)


if __name__ == "__main__":
    absltest.main()

"""Each pass of the loop compiler, run as plain JAX against its input. No GPU is needed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import fused
import harness
from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan import flatten, interpret, ir, motion, program
from random_cells import random_cell

T, B, D, H = 5, 6, 3, 8


def uniform(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.uniform(-0.5, 0.5, shape)) for shape in shapes]


def last_scan(fn, *args):
    """The site of the last loop in `fn`, and its operands."""
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(fn)(*args)
    equation = [e for e in closed.eqns if e.primitive.name == "scan"][-1]
    before = closed.jaxpr.replace(
        eqns=closed.eqns[: closed.eqns.index(equation)],
        outvars=equation.invars,
        debug_info=closed.jaxpr.debug_info._replace(result_paths=None),
    )
    operands = jax.jit(lambda *leaves: jax.core.eval_jaxpr(before, closed.consts, *leaves))
    return LoopSite.of(equation), operands(*jax.tree.leaves(args))


def program_of(fn, *args):
    """What the last loop of `fn` is compiled to."""
    found = []

    class Recording(fused.Unjudged):
        def reason_for_lax(self, program, avals, target):
            found.append(program)
            return None

    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        jax.jit(Recording("fuse_scans", None, None, enters_steps=True).wrap(fn)).lower(*args)
    return found[-1]


def nodes_of(cell, kind):
    return [node for node in cell.nodes if isinstance(node, kind)]


def lstm(gates_of):
    def run(w, x):
        def step(state, x):
            i, f, g, o = gates_of(w, x, state[0])
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

        return lax.scan(step, (jnp.zeros((B, H)),) * 2, x)[1]

    return run


LSTM_FORMS = {
    "one_matrix": lambda w, x, h: jnp.split(jnp.concatenate([x, h], 1) @ w, 4, 1),
    "a_product_for_each_gate": lambda w, x, h: [x @ g[:D] + h @ g[D:] for g in jnp.split(w, 4, 1)],
    "weights_on_the_left": lambda w, x, h: jnp.split((w[D:].T @ h.T).T + x @ w[:D], 4, 1),
    "interleaved_gates": lambda w, x, h: jnp.unstack(
        (x @ w[:D] + h @ w[D:]).reshape(B, H, 4), axis=2
    ),
}


class PassesTest(harness.TestCase):
    @parameterized.parameters(0, 2, 4, 6, 7, 10)
    def test_each_pass_keeps_the_results(self, seed):
        cell = random_cell(seed)
        site, operands = last_scan(functools.partial(cell.run, lax.scan), *cell.arguments)
        loop = flatten.flatten(site, list(map(jax.typeof, operands)))
        moved, whole = motion.move(loop), program.fuse(loop)
        stages = {
            "flatten": loop.run,
            "motion": functools.partial(moved.run, run_inner=moved.inner.run),
            "build": functools.partial(whole.run, run_cell=interpret.run),
        }
        expected = jax.jit(site.bind)(*operands)
        for name, run in stages.items():
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                carries, ys = jax.jit(run)(*site.parts(operands))
            self.assertLess(fused.largest_error([*carries, *ys], expected), 2e-5, name)

    def test_both_forms_can_be_printed(self):
        (fused_loop,) = program_of(
            lstm(LSTM_FORMS["one_matrix"]), *uniform((D + H, 4 * H), (T, B, D))
        ).loops
        self.assertRegex(
            str(fused_loop.motion.inner), r"v\d+: float32\[6,32\] = dot_general v\d+, v\d+"
        )
        self.assertRegex(
            str(fused_loop.built.cell), r"n\d+: float32\[8\] = Product \(n\d+\) \(a\d+\) 1 tf32x3"
        )

    @parameterized.parameters(*LSTM_FORMS)
    def test_every_form_of_an_lstm_has_one_exchange_each_way(self, form):
        run, arguments = lstm(LSTM_FORMS[form]), uniform((D + H, 4 * H), (T, B, D))
        (forward,) = program_of(run, *arguments).cells
        (backward,) = program_of(jax.grad(lambda *a: run(*a).sum()), *arguments).cells
        self.assertEqual((forward.exchanges, forward.rows), (1, B))
        self.assertEqual(
            [(p.width, len(p.terms)) for p in nodes_of(forward, ir.Product)], [(H, 1)] * 4
        )
        self.assertEqual((backward.exchanges, backward.reverse), (1, True))
        self.assertEqual(
            [(p.width, len(p.terms)) for p in nodes_of(backward, ir.Product)], [(H, 4)]
        )

    def test_a_head_and_a_loss_leave_the_loop(self):
        def run(w, head, x):
            def step(state, x):
                h = jnp.tanh(state[0] @ w + x)
                return (h, state[1] + jax.nn.logsumexp(h @ head, 1).sum()), h @ head

            return lax.scan(step, (x[0], 0.0), x)

        (cell,) = program_of(run, *uniform((H, H), (H, 50), (T, B, H))).cells
        self.assertEqual((cell.exchanges, {node.width for node in cell.nodes}), (1, {H}))

    def test_a_gradient_that_is_summed_in_parts(self):
        run = jax.grad(lambda *a: lstm(LSTM_FORMS["one_matrix"])(*a).sum())
        arguments = uniform((D + H, 4 * H), (360, B, D))
        with jax.default_matmul_precision("highest"):
            actual = jax.jit(fused.fuse_interpreted(run))(*arguments)
        self.assertLess(fused.largest_error(actual, fused.in_float64(run, *arguments)), 2e-5)

    def test_the_sums_of_a_norms_backward_pass_share_an_exchange(self):
        def run(w, x):
            def step(h, x):
                centred = (z := h @ w + x) - z.mean(1, keepdims=True)
                return (centred * lax.rsqrt((centred**2).mean(1, keepdims=True) + 1),) * 2

            return (lax.scan(step, x[0], x)[1] ** 3).sum()

        arguments = uniform((H, H), (T, B, H))
        exchanges = [program_of(fn, *arguments).cells[0].exchanges for fn in (run, jax.grad(run))]
        self.assertEqual(exchanges, [3, 2])

    def test_a_model_for_each_seed_is_a_group(self):
        run = jax.vmap(lstm(LSTM_FORMS["one_matrix"]), (0, None))
        (cell,) = program_of(run, *uniform((7, D + H, 4 * H), (T, B, D))).cells
        self.assertEqual((cell.groups, cell.rows), (7, B))

    @parameterized.parameters(range(24))
    def test_random_cells_match_float64(self, seed):
        cell = random_cell(seed)

        def train(scan, *arguments):
            with jax.default_matmul_precision("highest"):
                return fused.with_gradients(functools.partial(cell.run, scan), *arguments)

        actual = jax.jit(functools.partial(train, fused.interpreted))(*cell.arguments)
        expected = fused.in_float64(functools.partial(train, lax.scan), *cell.arguments)
        self.assertLess(fused.largest_error(actual, expected), 5e-5, cell.description)


if __name__ == "__main__":
    absltest.main()

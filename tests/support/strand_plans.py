"""Cells with one product, each forced onto one of the stock cells' kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import fused
import scan_plans
from jaxgpu.ffi import schedules


@dataclasses.dataclass(frozen=True)
class Case:
    """The cell has all that a strand can: flags, a count, a look-up, and units that go back."""

    kernel: str
    gates: int
    batch: int
    hidden: int
    dtype: str = "float32"
    precision: str | None = None
    heads: int = 1
    models: int = 0  # Under a vmap, if there are any.
    steps: int = 5
    portable: bool = False
    wanted: tuple = ()  # Pairs of a schedule's field and the values that it may have.

    tolerance = scan_plans.Case.tolerance

    def __str__(self):
        words = [*dataclasses.astuple(self)[:-1], *(values[0] for _, values in self.wanted)]
        return "_".join(map(str, words))

    def arguments(self):
        rng, size = np.random.default_rng(0), self.hidden // self.heads
        models, tokens = (self.models,) * bool(self.models), (self.steps, self.batch)
        floats = [
            rng.uniform(-1, 1, (*models, self.heads, size, self.gates, size)) / size**0.5,
            rng.uniform(0.5, 1, (*models, 1, self.hidden)),
            rng.uniform(-1, 1, (*tokens, self.gates, self.hidden)),
        ]
        return [*(a.astype(jnp.dtype(self.dtype)) for a in floats), rng.random(tokens) < 0.3]

    def run(self, scan, w, gain, x, resets):
        def step(w, gain, state, inputs):
            (h, c, count, was_high), (x, reset) = state, inputs
            h = jnp.where(reset[:, None], 0, h)
            mixed = jnp.einsum("bhk,hkgu->bghu", jnp.sin(h).reshape(len(h), self.heads, -1), w)
            new, *gates = jnp.unstack(mixed.reshape(x.shape) + x, axis=1)
            new = functools.reduce(lambda new, gate: new * jax.nn.sigmoid(gate), gates, new)
            new = jnp.where(reset[:, None], -new, new)  # So both halves of the step read it.
            leak = jnp.asarray([0.25, 0.5, 0.75], x.dtype)[count % 3]
            c = jnp.where(was_high, leak, 0.5) * c + gain * jnp.tanh(new)
            count += was_high.astype(count.dtype)
            # The flag needs c, or it would get a loop of its own. But no rounding can flip it.
            state = h / 2 + jnp.tanh(c), c, count, was_high ^ (x[:, 0] > 0) & (c < 99)
            return state, (c[:, ::-1], count)

        def model(w, gain):
            first = x[0, :, 0]
            init = first, 0 * first, jnp.zeros(first.shape, jnp.int32), first < 0
            own = functools.partial(step, w, gain)
            return scan(own, init, (x, resets), reverse=self.gates == 3)

        return (jax.vmap(model) if self.models else model)(w, gain)

    def train(self, scan=None):
        scan = scan or fused.by_kernels("portable" if self.portable else "cuda", self.precision)
        return functools.partial(fused.with_gradients, functools.partial(self.run, scan))

    def forced(self, device):
        def is_wanted(plan):
            has = (getattr(plan.schedule, name) in values for name, values in self.wanted)
            return plan.link == self.kernel and all(has)

        return schedules.forced("scan", device.portable() if self.portable else device, is_wanted)


def _with(**wanted):
    return {"wanted": tuple((name, tuple(values)) for name, values in wanted.items())}


CASES = [
    Case("tiny", 1, 3, 7, precision="highest"),
    Case("tiny", 2, 5, 64, "float16", heads=2, models=2),
    Case("tiny", 4, 2, 20, precision="ieee", steps=1),
    Case("resident", 1, 9, 27, precision="highest", models=3),
    Case("resident", 2, 11, 60, "bfloat16", **_with(tiling=[2])),
    Case("resident", 3, 29, 123, "float16", **_with(tiling=[5], tiles=[2, 3])),
    Case("resident", 4, 7, 128, portable=True),
    Case("resident", 2, 13, 250, precision="highest", **_with(tiling=[9])),
    Case("resident", 4, 6, 384, "bfloat16", heads=3, steps=40),
    Case("resident", 3, 5, 500, "float16", **_with(tiling=[12])),
    Case("wide", 1, 45, 135, portable=True, **_with(rows=[8])),
    Case("wide", 2, 21, 290, "float16", heads=2, **_with(rows=[16])),
    Case("wide", 3, 70, 640, "bfloat16", portable=True, **_with(rows=[32])),
    Case("wide", 4, 9, 100, models=2, steps=40),
    Case("stepwise", 1, 37, 123, precision="highest", **_with(tensor_cores=[True], rows=[16])),
    Case("stepwise", 2, 150, 72, "float16", heads=2, **_with(rows=[128])),
    Case("stepwise", 3, 19, 37, precision="ieee", models=2),
    Case("stepwise", 4, 70, 128, "bfloat16", **_with(rows=[32], cooperative=[False])),
    Case("streaming", 1, 253, 763, **_with(rows=[128], splits=[2, 4])),
    Case("streaming", 2, 200, 512, "float16", models=2, **_with(rows=[64], splits=[1])),
    Case("streaming", 3, 130, 1536, "bfloat16", heads=2),
    Case("streaming", 4, 300, 256, "float16", **_with(rows=[128], splits=[1])),
]


@dataclasses.dataclass(frozen=True)
class Wiring:
    """A seeded cell with one product. Any value may feed a later one, a state or an output."""

    seed: int

    @property
    def gates(self):
        return 1 + self.seed % 4

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        batch, hidden = rng.integers(1, 20), rng.choice([6, 21, 40])
        shapes = (
            (hidden, self.gates * hidden),
            (1, hidden),
            (3, batch, hidden),
            (6, 2, batch, hidden),
        )
        w, *rest = (np.float32(rng.uniform(-1, 1, shape)) for shape in shapes)
        return w / np.float32(hidden**0.5), *rest

    def run(self, scan, w, gain, init, xs):
        def step(states, x):
            rng, values = np.random.default_rng(self.seed), [*states, *x, gain + 0 * x[0]]

            def pick():
                return values[rng.integers(len(values))]

            def mix(first):
                kinds = lambda a, b: (a + b) / 2, lambda a, b: jnp.sin(a) * b
                values.append(kinds[rng.integers(2)](first, pick()))
                return values[-1]

            for _ in range(3):
                mix(pick())
            sums = jnp.split(mix(states[0]) @ w, self.gates, -1)
            values.extend(sums)
            first = mix(sums[0])
            for _ in range(3):
                mix(pick())
            return (first, pick(), pick()), (pick(), pick(), sums[-1] * x[1])

        return scan(step, tuple(init), xs, reverse=self.seed % 3 == 0)

    def train(self, scan=None):
        scan = scan or fused.by_kernels("cuda", "highest")
        return functools.partial(fused.with_gradients, functools.partial(self.run, scan))

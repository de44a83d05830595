"""Ways to run a fused scan, and the float64 results that they are held to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgpu
from jaxgpu._scan.op import Config
from jaxgpu._scan.routing import Scans


class Unjudged(Scans):
    """Fuses every cell, gain or not. Off a GPU, the cell is run as plain JAX."""

    is_forced = True

    def reason_for_lax(self, program, avals, target):
        return None

    def config(self, cell, target):
        return super().config(cell, target) if target.card else Config(self.name, None, cell, None)

    def _object(self, refusal):
        """For float64, which every op must take."""
        if "float64" not in str(refusal):
            super()._object(refusal)


class Interpreted(Unjudged):
    def config(self, cell, target):
        return Config(self.name, "jax", cell, None)


def fuse_anywhere(fn):
    return Unjudged("fuse_scans", None, None, enters_steps=True).wrap(fn)


def fuse_interpreted(fn):
    """Takes every pass that needs no GPU, and then runs each cell as plain JAX."""
    return Interpreted("fuse_scans", None, None, enters_steps=True).wrap(fn)


def interpreted(f, init, xs=None, length=None, reverse=False, unroll=1):
    return fuse_interpreted(lambda: lax.scan(f, init, xs, length, reverse, unroll))()


def by_kernels(implementation="cuda", precision=None):
    return functools.partial(jaxgpu.scan, implementation=implementation, precision=precision)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradients(fn, *arguments):
    """Its results, and the gradient for every float among its arguments, under fixed cotangents."""
    leaves, tree = jax.tree.flatten(arguments)

    def of_floats(floats):
        results = fn(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | floats).values()))
        return [y for y in jax.tree.leaves(results) if is_float(y)], results

    floats = {i: x for i, x in enumerate(leaves) if is_float(x)}
    ys, back, results = jax.vjp(of_floats, floats, has_aux=True)
    rng = np.random.default_rng(0)
    return results, back([(rng.integers(-8, 9, y.shape) / 8).astype(y.dtype) for y in ys])[0]


def in_float64(fn, *arguments):
    """Runs `fn` under jit with every float widened."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64) if is_float(x) else x, arguments)
        return jax.device_get(jax.jit(fn)(*wide))


def largest_error(actual, expected):
    """Each leaf's greatest difference, over its greatest value or `1e-3`. One bad step shows."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    errors = [0.0]
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        errors.append(np.abs(a - b).max(initial=0) / max(np.abs(b).max(initial=0), 1e-3))
    return float(np.max(errors))

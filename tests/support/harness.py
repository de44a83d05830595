"""What every test file shares: a strict base class, the GPU skips, and error measures."""

import functools
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import unittest
from importlib import metadata
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
# XLA would spend most of a run tuning and compiling. XLA_FLAGS="" tests with its defaults.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    if metadata.version("jaxlib").startswith("0.10."):  # Later ones lack the older emitters.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxgpu import _cards
from jaxgpu.ffi import loader, schedules

jax.config.update("jax_num_cpu_devices", 4)

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
ON_GPU = jax.default_backend() == "gpu"
CARD = _cards.like(jax.devices()[0]) if ON_GPU else None  # It follows JAXGPU_PRETEND.
ON_HOPPER = ON_GPU and CARD.has_wgmma and jax.devices()[0].compute_capability == "9.0"
if not ON_GPU:  # The problems are small, so optimising them would take most of a run.
    jax.config.update("jax_disable_most_optimizations", True)

# Compiler options for a test that the older emitters would fail: they change a bfloat16 NaN's bits.
_EMITTERS = "xla_cpu_use_fusion_emitters"
USUAL_EMITTERS = {_EMITTERS: True} if _EMITTERS in os.environ["XLA_FLAGS"] else {}

needs_gpu = unittest.skipUnless(ON_GPU, "needs an NVIDIA GPU")
needs_hopper = unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")


# What is not installed is skipped, unless the environment says that it must be there.
try:
    loader.extension()
    HAS_EXTENSION = True
except RuntimeError:
    HAS_EXTENSION = bool(os.environ.get("JAXGPU_REQUIRE_KERNELS"))
needs_extension = unittest.skipUnless(HAS_EXTENSION, "needs the CUDA kernels to be built")


def card(name):
    """What planners know of a card that need not be here."""
    return loader.facts_of(_cards.named("card", name))


def has(package):
    return bool(importlib.util.find_spec(package) or os.environ.get("JAXGPU_REQUIRE_PEERS"))


def needs(package):
    return unittest.skipUnless(has(package), f"needs {package}")


def with_our_path():
    """The environment for a process that must import what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def python(*arguments, **variables):
    env = with_our_path() | variables
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


def needs_gpu_memory(gibibytes):
    """Runs a test in a process of its own, one at a time, since JAX never gives memory back."""

    def decorate(test):
        @functools.wraps(test)
        def alone(self):
            if jax.devices()[0].memory_stats()["bytes_limit"] < gibibytes * 2**30:
                self.skipTest(f"needs {gibibytes} GiB of GPU memory")
            if os.environ.get("JAXGPU_TEST_IS_ALONE"):
                return test(self)
            import fcntl

            name = f"{type(self).__name__}.{test.__name__}"
            with open(__file__) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                done = python(inspect.getfile(test), name, JAXGPU_TEST_IS_ALONE="1")
            self.assertEqual(done.returncode, 0, done.stderr[-4000:])
            self.assertRegex(done.stderr, r"Ran 1 test.*\n\nOK\n")

        return needs_gpu(alone)

    return decorate


class TestCase(parameterized.TestCase):
    implementation = None

    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_dtype_promotion("strict"))
        self.enter_context(jax.numpy_rank_promotion("raise"))

    @property
    def uses_kernels(self):
        return ON_GPU and self.implementation != "jax"

    def assert_close(self, actual, expected, tolerance, label=""):
        """Holds each leaf to a relative Frobenius error."""
        self.assertEqual(jax.tree.structure(actual), jax.tree.structure(expected))
        pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
        for (path, a), b in pairs:
            where = label + jax.tree_util.keystr(path)
            self.assertEqual(np.shape(a), np.shape(b), where)
            self.assertLessEqual(relative_error(a, b), tolerance, where)

    def assert_bad_argument(self, kind, message, op, arguments):
        """Tracing must raise an error that starts with the op's name, and holds `message`."""
        with self.assertRaises(kind) as caught:
            jax.eval_shape(lambda: op(**arguments))
        self.assertStartsWith(str(caught.exception), f"{op.__name__}: ")
        self.assertIn(message, str(caught.exception))

    def assert_equal(self, actual, expected):
        np.testing.assert_array_equal(wide(actual), wide(expected), strict=True)

    def assert_same_bits(self, actual, expected):
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            self.assertTrue(np.asarray(a).tobytes() == np.asarray(b).tobytes(), "bits differ")


def each_implementation(base):
    """Replaces a class of tests with three: the default, the reference and the portable kernels."""
    module = sys.modules[base.__module__]
    for suffix, name, mark in ("Reference", "jax", None), ("Portable", "portable", needs_gpu):
        variant = type(base.__name__ + suffix, (base,), {"implementation": name})
        variant.__module__ = base.__module__
        setattr(module, variant.__name__, mark(variant) if mark else variant)
    return base


def wide(array):
    return np.asarray(array).astype(np.float64)


def relative_error(actual, expected):
    """Infinite if `actual` has a NaN, or is not zero where all of `expected` is."""
    error, size = np.linalg.norm(wide(actual) - wide(expected)), np.linalg.norm(wide(expected))
    return 0.0 if error == 0 else error / size if error > 0 and size > 0 else np.inf


TILES = (128, 256), (192, 192), (128, 192), (128, 128), (128, 64), (64, 64)  # The wgmma kernel's.


def forced_tile(tile, cluster):
    def is_wanted(plan):
        return (plan.rows, plan.columns, plan.cluster) == (*tile, cluster)

    return schedules.forced("gemm", loader.query(jax.devices()[0]), is_wanted)


def lower_for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))


def custom_calls(fn, *args):
    """The lines of `fn`'s CUDA program that call jaxgpu, by target."""
    calls = {}
    for line in lower_for_cuda(fn, *args).as_text().splitlines():
        if match := re.search(r"custom_call @(jaxgpu\w+)", line):
            calls.setdefault(match[1], []).append(line)
    return calls


@functools.cache
def register_checkers():
    """Lets custom calls run on the CPU, where the real handlers validate them and do no work."""
    for name, checker in loader.extension().checkers().items():
        jax.ffi.register_ffi_target(name, checker, platform="cpu")


def dry_run(fn, *args):
    """Runs `fn`'s CUDA program on the CPU, through the checkers. The results are garbage."""
    register_checkers()
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(lower_for_cuda(fn, *args).compile()(*args))


def differences(fn, args, repeats=1000):
    """How many values differ from the first call's, over many more calls."""

    def again(first, args, i, count):
        fresh, _ = jax.lax.optimization_barrier((args, i))  # Keeps the call inside the loop.
        unequal = jax.tree.map(jnp.not_equal, fn(*fresh), first)
        return count + sum(map(jnp.count_nonzero, jax.tree.leaves(unequal)))

    def repeat(args):
        return jax.lax.fori_loop(0, repeats, functools.partial(again, fn(*args), args), 0)

    return jax.jit(repeat)(args)

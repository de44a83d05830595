"""What each GPU may run: its facts, pretending to be another, and cooperative launches."""

import functools
import os
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import launches
import rnn_problem
from harness import python
from jaxgpu import _cards
from jaxgpu.ffi import loader
from matmul_problem import normal
from rnn_problem import EVERYTHING, Problem

NAMES = [card.name for card in _cards.CARDS]


@functools.cache
def recurrent_calls():
    """Both passes of seeded layers of all sizes."""
    rng, calls = np.random.default_rng(0), []
    for cell, dtype in zip(
        ("lstm", "gru", "elman") * 6, np.repeat(launches.DTYPES, 6), strict=True
    ):
        batch, hidden = int(2 ** rng.uniform(0, 10)), int(2 ** rng.uniform(5, 11.5))
        init = functools.partial(jaxgpu.RNNWeights.init, jax.random.key(0), cell, 8, hidden)
        x = launches.like(str(dtype), batch, 5, 8)
        calls += launches.calls_of(
            launches.training(getattr(jaxgpu, cell)), x, jax.eval_shape(init)
        )
    return [call for call in calls if "rnn" in call[0]]


@harness.needs_extension
class FactsTest(harness.TestCase):
    @parameterized.parameters(*_cards.CARDS)
    def test_the_planners_rates_are_the_cards(self, card):
        device = harness.card(card.name)
        teraflops = 2e-3 * card.gigahertz * card.multiprocessors  # For each term a cycle.
        self.assertAlmostEqual(device.fma_rate * teraflops / card.fma_teraflops, 1, delta=0.01)
        nominal = min(card.half_teraflops / teraflops, 1024)
        self.assertAlmostEqual(device.mma_rate / nominal, 1, delta=0.01)

    @parameterized.parameters(
        (75, "turing"), (87, "ampere"), (90, "hopper"), (103, "blackwell"), (130, "ampere")
    )
    def test_instructions(self, capability, instructions):
        device = loader.extension().Device(capability, 1, 1, (1,) * 17)
        self.assertEqual(device.instructions, instructions)
        portable = device.portable()
        self.assertEqual(portable.instructions, "turing" if capability < 80 else "ampere")
        self.assertEqual(portable.clusters, [0] * 17)

    @parameterized.parameters(
        ("H100", "T4", "turing", 40, 64, 0),
        ("H100", "A100", "ampere", 108, 163, 0),
        ("H100", "RTX5090", "blackwell", 132, 99, 8),
        ("B200", "H100", "blackwell", 132, 227, 16),
        ("RTX4090", "H100", "ampere", 128, 99, 0),
    )
    def test_pretending_never_gives_more_than_either_card_has(self, real, other, *expected):
        real, other = (harness.card(name) for name in (real, other))
        both = real.pretending(other)
        limits = both.multiprocessors, both.shared_bytes // 1024, np.count_nonzero(both.clusters)
        self.assertEqual((both.instructions, *limits), expected)
        self.assertEqual(both.compute_capability, real.compute_capability)
        self.assertEqual(both.mma_rate, other.mma_rate)

    def test_the_same_kernel_is_compiled_apart_for_each_set_of_instructions(self):
        x = launches.like("float16", 256, 256)
        (call,) = launches.calls_of(jaxgpu.matmul, x, x)
        h100 = harness.card("H100")
        devices = (h100.pretending(harness.card(name)) for name in ("T4", "A100"))
        turing, ampere = (launches.planned(call, device)[0] for device in devices)
        self.assertEqual(turing.kernel, ampere.kernel)
        self.assertNotEqual(turing.compile(90).image, ampere.compile(90).image)

    def test_a_card_that_is_not_known_is_refused_at_import(self):
        done = python("-c", "import jaxgpu", JAXGPU_PRETEND="V100")
        self.assertRegex(done.stderr, "ValueError: JAXGPU_PRETEND must be one of 'T4', .*'V100'")

    @parameterized.parameters(
        ("Tesla V100-SXM2-16GB", "7.0", "T4"),
        ("NVIDIA A10G", "8.6", "RTX3090"),
        ("NVIDIA L4", "8.9", "L4"),
        ("NVIDIA L40S", "8.9", "RTX4090"),
        ("NVIDIA H200", "9.0", "H100"),
        ("NVIDIA GB10", "12.1", "RTX5090"),
    )
    def test_the_known_card_that_stands_for_a_real_one(self, kind, capability, name):
        device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
        with mock.patch.object(_cards, "PRETENDED", None):
            self.assertEqual(_cards.like(device).name, name)


@harness.needs_extension
class PlansTest(harness.TestCase):
    @parameterized.parameters(*NAMES)
    def test_every_plan_fits_its_card(self, name):
        device = harness.card(name)
        for call in recurrent_calls():
            for launch in launches.of_every_schedule(call, device):
                self.assertLessEqual(launch.shared_bytes, device.shared_bytes, launch.kernel)
                if launch.is_cooperative and "stepwise" not in launch.kernel:  # That one shrinks.
                    self.assertLessEqual(launch.blocks, device.multiprocessors, launch.kernel)

    def test_a_fallback_is_loaded_with_each_cooperative_kernel(self):
        device, kinds = harness.card("H100"), set()
        for call in recurrent_calls():
            *first, last = launches.planned(call, device)
            kinds |= {launch.kernel.split("::")[1] for launch in first if launch.is_cooperative}
            if last.is_cooperative:  # That kernel is its own fallback.
                self.assertIn("stepwise", last.kernel)
        self.assertContainsSubset({"wide", "streaming"}, kinds)

    @parameterized.parameters(*_cards.CARDS)
    def test_under_mps_no_launch_is_cooperative(self, card):
        limits = card.multiprocessors, 1024 * card.shared_kibibytes, card.clusters
        device = loader.extension().Device(card.compute_capability, *limits, can_cooperate=False)
        for call in recurrent_calls():
            self.assertFalse(
                any(x.is_cooperative for x in launches.of_every_schedule(call, device))
            )


# A driver that knows only its version, and the question that XLA asks as it registers a handler.
DRIVER = """
#include "xla/ffi/api/c_api.h"
extern "C" int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
extern "C" int may_capture(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata = {XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension question = {
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, &question.extension_base};
  handler(&frame);
  return metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}
"""
PRINT_UNCAPTURED = """
import ctypes, _jaxgpu_cuda
driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.pythonapi.PyCapsule_GetPointer
address.restype, driver.may_capture.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
for name, stages in _jaxgpu_cuda.handlers().items():
    (answer,) = {driver.may_capture(address(ctypes.py_object(s), None)) for s in stages.values()}
    if not answer:
        print(name)
"""


@harness.needs_extension
class OldDriverTest(harness.TestCase):
    @parameterized.parameters(
        (12050, ["jaxgpu_rnn_forward_v1", "jaxgpu_rnn_backward_v1", "jaxgpu_scan_v1"]),
        (12060, []),
        (13000, []),
    )
    def test_no_cooperative_launch_is_captured_before_cuda_12_6(self, version, expected):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "driver.cc").write_text(DRIVER)
        options = "-shared", "-fPIC", f"-DVERSION={version}", f"-I{jax.ffi.include_dir()}"
        subprocess.run(["c++", *options, "driver.cc", "-o", "libcuda.so.1"], cwd=folder, check=True)
        done = python("-c", PRINT_UNCAPTURED, LD_LIBRARY_PATH=str(folder))
        self.assertEqual((done.stdout.split(), done.stderr), (expected, ""))


@harness.needs_gpu
class QuickTest(rnn_problem.TestCase):
    """A little of each link and each product, for whichever card this is or pretends to be."""

    @parameterized.parameters(
        ("lstm", "float16", None, 5, 123),
        ("gru", "float32", "highest", 5, 60),
        ("gru", "bfloat16", None, 21, 250),
        ("lstm", "float32", None, 150, 300),
        ("tanh", "float16", None, 40, 2600),
    )
    def test_recurrence(self, cell, dtype, precision, batch, hidden):
        self.check(Problem(cell, dtype, 5, batch, 9, hidden, precision=precision, **EVERYTHING))

    @parameterized.parameters(("highest", 5e-7), ("tf32x3", 5e-7), ("tf32", 4e-4), ("fp16", 4e-4))
    def test_product_and_convolution(self, mode, tolerance):
        x, w = normal((2, 9, 9, 24), (3, 3, 24, 40))
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
        a, b = np.moveaxis(windows, 3, 5).reshape(-1, 216), w.reshape(216, 40)
        expected = harness.wide(a) @ harness.wide(b)
        self.assert_close(jaxgpu.matmul(a, b, precision=mode), expected, tolerance)
        y = jaxgpu.conv2d(x, w, padding="VALID", precision=mode)
        self.assert_close(y.reshape(-1, 40), expected, tolerance)

    def test_the_card_that_is_pretended_sets_the_limits(self):
        device, card = loader.query(jax.devices()[0]), _cards.PRETENDED
        if card:
            self.assertLessEqual(device.multiprocessors, card.multiprocessors)
            self.assertLessEqual(device.shared_bytes, 1024 * card.shared_kibibytes)


@harness.needs_gpu
class PretendingTest(harness.TestCase):
    @parameterized.parameters("t4", "A100", "RTX4090", "RTX5090")
    def test_the_quick_tests_pass(self, name):
        if os.environ.get("JAXGPU_PRETEND"):
            self.skipTest("the whole suite is already pretending")
        done = python(__file__, "QuickTest", JAXGPU_PRETEND=name)
        self.assertRegex(done.stderr, r"Ran \d+ tests.*\n\nOK\n")


if __name__ == "__main__":
    absltest.main()

"""Compiling at run time: every kernel compiles, the cache is harmless, and faults are clear."""

import concurrent.futures
import functools
import json
import os
import random
import re
import stat
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import launches
import machine_code
from jaxgpu.ffi import loader, nvrtc

# One card for each architecture, and the three whose "portable" code differs from their own.
TARGETS = [
    (card, False) for card in ("T4", "A100", "RTX3090", "RTX4090", "H100", "B200", "RTX5090")
]
TARGETS += [("H100", True), ("B200", True), ("RTX5090", True)]
PARTS = 2
COMPILES_ALL = bool(os.environ.get("JAXGPU_COMPILE_ALL"))
MOST_SPILLED_BYTES = 256  # A thread's. Some kernels spill a little, at the register limit.
# The loads and stores of spilled words in a step. On Ampere, only a GRU of 128 units has any, and
# only with three TF32 products.
MOST_SPILLS_IN_A_STEP = {"turing": 0, "ampere": 2, "blackwell": 8, "hopper": 8}


@functools.cache
def sample(card, portable):
    kernels = launches.every_launch(card, portable)
    if COMPILES_ALL:
        return list(kernels)
    if card in ("T4", "A100", "H100") and not portable:
        return launches.covering(kernels)
    # The rest have the same source as one of those, and take one of each recurrence and product.
    shuffled = random.Random(card).sample(sorted(kernels), len(kernels))
    of_each = {re.match(r"[\w:]+", kernel)[0]: kernel for kernel in shuffled}
    return [kernel for name, kernel in of_each.items() if re.search("rnn|mma|fma|repair", name)]


@harness.needs_extension
class KernelsTest(harness.TestCase):
    def check(self, launch, device):
        binary = launch.compile(device.compute_capability)

        def count(what):
            return max(map(int, re.findall(rf"(\d+) {what}", binary.log)), default=0)

        story = f"{launch.kernel} for sm_{device.compute_capability}:\n{binary.log}"
        self.assertNotRegex(binary.log, "(?i)warning|performance loss", story)
        self.assertBetween(count("registers") * launch.threads, 1, 2**16, story)
        self.assertLessEqual(count("bytes smem") + launch.shared_bytes, device.shared_bytes, story)
        self.assertLessEqual(count("bytes spill stores"), MOST_SPILLED_BYTES, story)
        if count("bytes spill stores") and re.search("resident|wide", launch.kernel):
            loops = machine_code.time_loops(machine_code.disassemble(binary.image))
            self.assertGreaterEqual(len(loops), 2, story)  # The multipliers' and the cells'.
            most = MOST_SPILLS_IN_A_STEP[device.instructions]
            self.assertLessEqual(sum(len(machine_code.spills(loop)) for loop in loops), most, story)

    @parameterized.named_parameters(
        (f"{card}_{'portable_' * portable}{part}", card, portable, part)
        for card, portable in TARGETS
        for part in range(PARTS)
    )
    def test_they_compile_and_fit(self, card, portable, part):
        for kernel in sample(card, portable)[part::PARTS]:
            self.check(
                launches.every_launch(card, portable)[kernel], launches.device(card, portable)
            )

    def test_the_problems_reach_every_kernel_in_the_sources(self):
        text = "".join(path.read_text() for path in (harness.ROOT / "cc").rglob("*.cuh"))
        written = set(re.findall(r"__global__[^{;]*?(\w+_kernel)\(", text)) - {"placeholder_kernel"}
        kernels = launches.every_launch("H100", False) | launches.every_launch("H100", True)
        self.assertEqual({re.search(r"\w+_kernel", kernel)[0] for kernel in kernels}, written)

    def test_neither_the_length_nor_the_batch_is_compiled_in(self):
        weights = jaxgpu.RNNWeights.init(jax.random.key(0), "lstm", 64, 256)

        def kernels(batch, steps):
            x = launches.like("float16", batch, steps, 64)
            calls = launches.calls_of(launches.training(jaxgpu.lstm), x, weights)
            calls = [call for call in calls if "rnn" in call[0]]
            return [
                one.kernel for call in calls for one in launches.planned(call, harness.card("H100"))
            ]

        self.assertLen(kernels(32, 100), 2)
        self.assertEqual(kernels(32, 100), kernels(31, 357))


# Compiles two small kernels, with neither JAX nor a GPU.
COMPILE = """
import json, sys, _jaxgpu_cuda as extension
extension.set_nvrtc_candidates(json.loads(sys.argv[1]))
attributes = dict(operands="x", results="y", expand=False, tokens=2, count=1, start=0, step=1)
for width in 1, 2:
    buffers = [(10, (1, 2, width))], [(10, (1, 1, width))]
    device = extension.Device(80, 1, 65536, [0] * 17)
    call = "jaxgpu_slice_tokens_v1", *buffers, [*attributes.items()]
    (launch,) = extension.launches(device, *call)
    assert "registers" in launch.compile(int(sys.argv[2])).log or int(sys.argv[2]) > 200
print(extension.counts()["compiled"])
"""

# For each signal, its handler and the low half of its flags, where SA_RESTART lies.
SIGNALS = """
import ctypes, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
signal.signal(signal.SIGTERM, print)
def actions():
    found = {number: (ctypes.c_uint64 * 20)() for number in (2, 15, 25)}
    for number, action in found.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    return [(action[0], action[17] % 2**32) for action in found.values()]
"""
SAME_SIGNALS = "assert actions() == first"

IN_FLIGHT = """
import time
for capability in 75, 86, 89, 90, 100, 120:
    launch.start_compiling(capability)
time.sleep({seconds})
"""


@harness.needs_extension
class CacheTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folder = self.root / "new" / "cache"

    def attempt(self, capability=80, libraries=None, before="", after="", **variables):
        libraries = nvrtc.candidates() if libraries is None else libraries
        command = (
            sys.executable,
            "-c",
            before + COMPILE + after,
            json.dumps(libraries),
            str(capability),
        )
        env = os.environ | {"JAXGPU_CACHE_DIR": str(self.folder)} | variables
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def compiled(self, *args, **options):
        done = self.attempt(*args, **options)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return int(done.stdout)

    def test_a_second_process_compiles_nothing_unless_its_gpu_differs(self):
        self.assertEqual([self.compiled(), self.compiled(), self.compiled(75)], [2, 0, 2])

    def test_it_is_private_and_ignores_what_others_could_write(self):
        self.compiled()
        entries = list(self.folder.iterdir())
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (self.folder, *entries)]
        self.assertEqual(modes, [0o700, 0o600, 0o600])
        entries[0].chmod(0o666)
        self.assertEqual([self.compiled(), self.compiled()], [1, 0])

    def test_sixteen_processes_fill_it_at_once(self):
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            self.assertGreaterEqual(sum(pool.map(lambda _: self.compiled(), range(16))), 2)
        self.assertLen(list(self.folder.iterdir()), 2)
        self.assertEqual(self.compiled(), 0)

    @parameterized.parameters("empty", "cut", "flipped", "swapped")
    def test_a_corrupt_entry_is_replaced(self, damage):
        self.compiled()
        first, second = self.folder.iterdir()
        data = first.read_bytes()
        flipped = data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]
        spoiled = {
            "empty": b"",
            "cut": data[:-9],
            "flipped": flipped,
            "swapped": second.read_bytes(),
        }
        first.write_bytes(spoiled[damage])
        self.assertEqual([self.compiled(), self.compiled()], [1, 0])

    def test_a_cache_that_cannot_be_written_costs_only_time(self):
        full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
        self.assertEqual(self.compiled(before=full), 2)
        self.assertEmpty(list(self.folder.iterdir()))
        (self.root / "file").touch()
        self.assertEqual(self.compiled(JAXGPU_CACHE_DIR=str(self.root / "file" / "cache")), 2)
        self.assertEqual(self.compiled(JAXGPU_CACHE_DIR="", XDG_CACHE_HOME="", HOME=""), 2)

    def test_the_default_is_the_users_cache_folder(self):
        self.compiled(JAXGPU_CACHE_DIR="", XDG_CACHE_HOME="", HOME=str(self.root))
        self.compiled(JAXGPU_CACHE_DIR="", XDG_CACHE_HOME=str(self.root))
        for folder in ".cache/jaxgpu", "jaxgpu":
            self.assertLen(list((self.root / folder).iterdir()), 2)

    def test_it_is_bounded_and_removes_only_its_own_files(self):
        self.folder.mkdir(parents=True)
        for age, name in enumerate(("jaxgpu-kernel-new", "jaxgpu-kernel-old", "notes")):
            with open(self.folder / name, "wb") as file:
                file.truncate(200 * 2**20)
            os.utime(self.folder / name, (1000 - age,) * 2)
        self.compiled()
        names = [path.name for path in self.folder.iterdir()]
        self.assertLen(names, 4)
        self.assertContainsSubset(["jaxgpu-kernel-new", "notes"], names)

    def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx(self):
        self.compiled(990)
        self.assertIn(b".target sm_", next(self.folder.iterdir()).read_bytes())

    def test_a_missing_compiler(self):
        error = self.attempt(libraries=["/nowhere/libnvrtc.so"]).stderr
        self.assertRegex(error, "(?s)NVRTC 12.6 or later.*pip install.*JAXGPU_NVRTC.*/nowhere")

    def test_a_compiler_that_is_too_old_is_passed_over(self):
        source, old = self.root / "old.c", str(self.root / "libnvrtc.so")
        source.write_text("int nvrtcVersion(int* a, int* b) { *a = 12; *b = 1; return 0; }")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", old], check=True)
        self.assertIn("version 12.1 is too old", self.attempt(libraries=[old]).stderr)
        self.assertEqual(self.compiled(libraries=[old, *nvrtc.candidates()]), 2)

    def test_a_failed_compilation(self):
        self.assertRegex(
            self.attempt(10).stderr, "could not compile tokens::.* for sm_10: .*Upgrade"
        )
        self.assertFalse(self.folder.exists())

    def test_a_link_to_the_compiler_serves_whatever_its_name(self):
        link = self.root / "caf\udce9.so"
        link.symlink_to(loader.extension().nvrtc()[1])
        self.assertEqual(self.compiled(libraries=[str(link)]), 2)

    def test_signals_are_handled_as_before(self):
        self.assertEqual(self.compiled(before=SIGNALS + "first = actions()", after=SAME_SIGNALS), 2)

    @parameterized.parameters(0.02, 0.05)
    def test_a_process_may_exit_while_it_compiles(self, seconds):
        self.assertEqual(self.compiled(after=IN_FLIGHT.format(seconds=seconds)), 2)

    def test_the_wheel_comes_before_a_toolkit(self):
        wheels = [*metadata.distributions(name="nvidia-cuda-nvrtc")]
        if not wheels or os.environ.get("JAXGPU_NVRTC"):
            self.skipTest("needs NVRTC's wheel, and no other to be chosen")
        self.assertIn(wheels[0].locate_file(""), loader.extension().nvrtc()[1].parents)


@harness.needs_gpu
class StagesTest(harness.TestCase):
    @parameterized.parameters("float16", "bfloat16")
    def test_kernels_are_loaded_before_they_are_captured_or_run(self, dtype):
        weights = jaxgpu.RNNWeights.init(jax.random.key(0), "gru", 8, 16)

        def fn(x):
            def step(x, _):
                return jaxgpu.gru(x, weights)[0][..., :8], None

            x = jax.lax.scan(step, x, length=3)[0]
            return jax.lax.cond(x.sum() > 0, jaxgpu.matmul, jnp.matmul, x, x.mT)

        options = {"xla_gpu_graph_min_graph_size": 1} if dtype == "float16" else {}
        program = jax.jit(fn, compiler_options=options)
        first = program(jnp.ones((3, 5, 8), dtype))
        counts = loader.extension().counts()
        self.assert_same_bits(program(jnp.ones((3, 5, 8), dtype)), first)
        self.assertEqual(loader.extension().counts(), counts)
        self.assertEqual(counts["loaded_late"], 0)


if __name__ == "__main__":
    absltest.main()

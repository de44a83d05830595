"""`python -m jaxgpu accuracy`."""

import contextlib
import csv
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import harness
from jaxgpu import __main__
from jaxgpu._accuracy import operands
from matmul_problem import MODES, normal


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


class CommandTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.enter_context(tempfile.TemporaryDirectory())))
        Path("b.npy").write_bytes(npy(normal((64, 30))[0]))

    def command(self, *arguments):
        with (
            mock.patch.object(sys, "argv", ["jaxgpu", "accuracy", *arguments]),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            return __main__.main(), out.getvalue(), err.getvalue()

    def errors(self):
        rows = csv.DictReader(Path("out.csv").read_text().splitlines())
        return {(row["mode"], int(row["k"])): float(row["relative_error"]) for row in rows}

    def test_sweep(self):
        options = "--size", "64", "--k", "16", "512", "--csv", "out.csv", "--plot", "out.png"
        status, out, _ = self.command(*options)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"(?s)uniform data, M = N = 64.*highest.*bf16\n +16 .*\n +512 ")
        errors = self.errors()
        self.assertLen(errors, 2 * len(MODES))
        self.assertAlmostEqual(errors["tf32", 512], 2.61e-4, delta=1e-5)
        self.assertLess(errors["highest", 512], 5e-7)
        self.assertTrue(Path("out.png").read_bytes().startswith(b"\x89PNG"))

    def test_complex_sweep(self):
        options = "--size", "64", "--k", "256", "--csv", "out.csv", "--plot", "out.svg"
        status, out, _ = self.command("--dtype", "complex64", *options)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"uniform complex64 data.*\n.*against complex128")
        self.assertIn("against complex128", Path("out.svg").read_text())
        self.assertAlmostEqual(self.errors()["tf32", 256], 2.61e-4, delta=1e-5)
        self.assertBetween(self.errors()["highest", 256], 1e-8, 5e-7)
        row = next(csv.DictReader(Path("out.csv").read_text().splitlines()))
        flops = 1e6 * float(row["tflops"]) * float(row["microseconds"])
        self.assertAlmostEqual(flops / (64 * 64 * 256), 8, delta=0.02)

    @parameterized.parameters(*operands.DISTRIBUTIONS)
    def test_complex_distributions(self, distribution):
        for x in operands.draw(distribution, 3, 4, 5, dtype="complex64"):
            self.assertEqual(x.dtype, np.complex64)
            self.assertTrue(x.imag.all() and (x.real != x.imag).any())

    @parameterized.parameters("<c8", ">c16")
    def test_imaginary_operand_with_a_real_one(self, dtype):
        Path("a.npy").write_bytes(npy((1j * normal((20, 64))[0]).astype(dtype)))
        status, out, _ = self.command("--operands", "a.npy", "b.npy", "--csv=out.csv")
        self.assertEqual(status, 0)
        self.assertIn("against complex128", out)
        self.assertBetween(self.errors()["highest", 64], 1e-8, 3e-7)

    @parameterized.parameters("<f4", ">f8", "f2", "i2")
    def test_own_operands(self, dtype):
        Path("a.npy").write_bytes(npy(np.asfortranarray(9 * normal((20, 64))[0]).astype(dtype)))
        status, *_ = self.command(
            "--operands", "a.npy", "b.npy", "--modes", "HIGHEST", "--csv=out.csv"
        )
        self.assertEqual(status, 0)
        self.assertBetween(self.errors()["highest", 64], 1e-8, 3e-7)

    @parameterized.named_parameters(
        ("missing", None, "cannot read a.npy: No such file"),
        ("text", b"1,2\n3,4\n", "a.npy is not a .npy file"),
        ("cut_short", npy(np.ones((20, 64)))[:300], "cannot read a.npy"),
        ("bad_header", npy(np.ones((2, 64))).replace(b"}", b"("), "cannot read a.npy"),
        ("pickle", npy(np.array([{}]), allow_pickle=True), "cannot read a.npy: Object arrays"),
        ("rank", npy(np.ones(64)), "must be a matrix that is not empty, got shape (64,)"),
        ("k", npy(np.ones((2, 3))), "a.npy is (2, 3) and b.npy is (64, 30)"),
        ("bool", npy(np.ones((2, 64), bool)), "must hold real or complex numbers, got bool"),
        ("imaginary_overflow", npy(np.full((2, 64), 1e99j)), "beyond float32"),
        ("overflow", npy(np.full((2, 64), 1e99)), "beyond float32"),
    )
    def test_bad_operand_gets_one_line(self, content, message):
        if content is not None:
            Path("a.npy").write_bytes(content)
        status, out, err = self.command("--operands", "a.npy", "b.npy")
        self.assertEqual((status, out, err.count("\n")), (1, "", 1))
        self.assertIn(message, err)

    @parameterized.parameters(
        (["--csv", "nowhere/out.csv"], "its folder does not exist"),
        (["--plot", "out.txt"], "--plot must end in .png"),
        (["--operands", "b.npy", "b.npy", "--csv", "b.npy"], "would be overwritten"),
        (["--operands", "b.npy", "b.npy", "--k", "4"], "cannot go with"),
        (["--operands", "b.npy", "b.npy", "--dtype", "complex64"], "cannot go with"),
    )
    def test_bad_options_are_refused_before_any_work(self, arguments, message):
        status, out, err = self.command(*arguments)
        self.assertEqual((status, out), (1, ""))
        self.assertIn(message, err)


if __name__ == "__main__":
    absltest.main()

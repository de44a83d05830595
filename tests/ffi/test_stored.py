"""What users keep on disk must open in every later release.

The files in data/ are `jax.export`'s serializations for CUDA, by JAX 0.10.2: rnn_v1 of
`PROBLEM.train`, matmul_v1 of a product with a prepared weight and its two gradients, and the others
as their tests say. They are never regenerated: a new version of a custom call gets its own file.
"""

import pickle

import jax
import numpy as np
from absl.testing import absltest

import conv_problem
import every_op
import harness
import jaxgpu
import rnn_problem
import tokens_problem
from matmul_problem import exact, exact_gradients, normal
from rnn_problem import EVERYTHING, Problem

PROBLEM = Problem("lstm", "float16", pair=True, weight_dtype="float32", **EVERYTHING)
CONVOLUTION = conv_problem.Problem((8, 24, 24, 16), strides=(2, 1))
LYING = conv_problem.Problem((3, 20, 20, 64), (3, 3, 64, 24))


def load(name):
    return jax.export.deserialize(bytearray((harness.DATA / name).read_bytes()))


class StoredTest(rnn_problem.TestCase):
    @harness.needs_extension
    def test_exported_program(self):
        exported = load("rnn_v1.exported")
        self.assertIn("jaxgpu_rnn_backward_v1", exported.mlir_module())
        if harness.ON_GPU:
            self.check(PROBLEM, exported.call(*PROBLEM.data))
        else:  # The handlers still check every buffer and attribute.
            harness.dry_run(exported.call, *PROBLEM.data)

    @harness.needs_extension
    def test_exported_product(self):
        exported = load("matmul_v1.exported")
        self.assertIn("jaxgpu_prepare_v1", exported.mlir_module())
        a, b, d_c = normal((40, 2100), (2100, 24), (40, 24))
        if harness.ON_GPU:
            expected = exact(a, b), exact_gradients(a, b, d_c)
            self.assert_close(exported.call(a, b, d_c), expected, 1e-6)
        else:
            harness.dry_run(exported.call, a, b, d_c)

    @harness.needs_extension
    def test_exported_convolution(self):
        """Of `CONVOLUTION.train`, then of its `forward` through a cache."""
        exported, data = load("conv2d_v1.exported"), CONVOLUTION.data()
        self.assertIn("jaxgpu_conv2d_v1", exported.mlir_module())
        if harness.ON_GPU:
            expected = CONVOLUTION.expected(*data)
            self.assert_close(exported.call(*data), (expected, expected[0]), 1e-6)
        else:
            harness.dry_run(exported.call, *data)

    @harness.needs_extension
    def test_exported_optional_attributes(self):
        """Of a thin product, one with few rows, and `LYING.train`."""
        exported = load("optional_v1.exported")
        for attribute in "thin", "few_rows", "of_filter":
            self.assertIn(f"{attribute} = true", exported.mlir_module())
        a, thin, wide = normal((9, 2100), (2100, 24), (2100, 130))
        if harness.ON_GPU:
            expected = exact(a, thin), exact(a, wide), LYING.expected(*LYING.data())
            self.assert_close(exported.call(a, thin, wide, *LYING.data()), expected, 1e-6)
        else:
            harness.dry_run(exported.call, a, thin, wide, *LYING.data())

    @harness.needs_extension
    def test_exported_tokens(self):
        """Of `tokens_problem.every_call`."""
        exported = load("tokens_v1.exported")
        self.assertIn("jaxgpu_layer_norm_backward_v1", exported.mlir_module())
        data = tokens_problem.every_argument()
        if harness.ON_GPU:
            self.assert_close(exported.call(*data), tokens_problem.every_result(*data), 6e-4)
        else:
            harness.dry_run(exported.call, *data)

    @harness.needs_extension
    def test_exported_loop(self):
        """Of the gradient of the op "scan" in every_op.py. Other headers take its plain branch."""
        exported, op = load("scan_v1.exported"), every_op.OPS["scan"]
        self.assertIn("jaxgpu_scan_fits_v1", exported.mlir_module())
        if harness.ON_GPU:
            self.assert_close(
                exported.call(*op.draw(0)), every_op.gradient("scan"), every_op.TOLERANCE
            )
        else:
            harness.dry_run(exported.call, *op.draw(0))

    def test_fields_keep_their_names_and_order(self):
        self.assertEqual(jaxgpu.RNNWeights._fields, ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr"))
        self.assertEqual(jaxgpu.LSTMState._fields, ("h", "c"))

    def test_pickles_name_only_public_classes(self):
        saved = pickle.dumps((jaxgpu.RNNWeights(np.ones(2), 3), jaxgpu.LSTMState(4, 5)))
        self.assertNotIn(b"jaxgpu.", saved)
        self.assertEqual(pickle.loads(saved)[1].c, 5)


if __name__ == "__main__":
    absltest.main()

"""What users keep on disk must open in every later release.

data/rnn_v1.exported is `jax.export`'s serialization of `PROBLEM.train` for CUDA, by JAX 0.10.2.
It is never regenerated: a new version of a custom call gets a file of its own.
"""

import pickle

import jax
import numpy as np
from absl.testing import absltest

import harness
import jaxgpu
import rnn_problem
from rnn_problem import EVERYTHING, Problem

PROBLEM = Problem("lstm", "float16", pair=True, weight_dtype="float32", **EVERYTHING)


class StoredTest(rnn_problem.TestCase):
    @harness.needs_extension
    def test_exported_program(self):
        exported = jax.export.deserialize(
            bytearray((harness.DATA / "rnn_v1.exported").read_bytes())
        )
        self.assertIn("jaxgpu_rnn_backward_v1", exported.mlir_module())
        if harness.ON_GPU:
            self.check(PROBLEM, exported.call(*PROBLEM.data))
        else:  # The handlers still check every buffer and attribute.
            harness.dry_run(exported.call, *PROBLEM.data)

    def test_fields_keep_their_names_and_order(self):
        self.assertEqual(jaxgpu.RNNWeights._fields, ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr"))
        self.assertEqual(jaxgpu.LSTMState._fields, ("h", "c"))

    def test_pickles_name_only_public_classes(self):
        saved = pickle.dumps((jaxgpu.RNNWeights(np.ones(2), 3), jaxgpu.LSTMState(4, 5)))
        self.assertNotIn(b"jaxgpu.", saved)
        self.assertEqual(pickle.loads(saved)[1].c, 5)


if __name__ == "__main__":
    absltest.main()

"""Each peer in the benchmark of jaxgpu.scan computes what the user's form does."""

import sys
from unittest import mock

import jax
from absl.testing import absltest, parameterized

import harness

with mock.patch.object(sys, "path", [str(harness.ROOT / "benchmarks"), *sys.path]):
    from scan_cells import CELLS, STOCK
    from scan_models import MODELS

SMALL = {"steps": 4, "batch": 3, "inputs": 5, "hidden": 16}


class PeerTest(harness.TestCase):
    @parameterized.named_parameters((case.name, case) for case in (*CELLS, *STOCK, *MODELS))
    def test_peers_agree(self, case):
        self.enter_context(jax.numpy_rank_promotion("allow"))
        self.enter_context(jax.default_matmul_precision("highest"))
        model, (w, x, extras) = case.build(jax.lax.scan, **SMALL)
        x = jax.tree.map(lambda x: 3 * x, x)  # Enough for spikes within so few steps.

        def results(model):
            def run(w, x):
                if not case.trains:
                    return model(w, x, extras)
                y, back = jax.vjp(lambda w, x: model(w, x, extras), w, x)
                return y, back(y)

            return jax.jit(run)(w, x)

        expected = results(model)
        self.assertTrue(all(leaf.any() for leaf in jax.tree.leaves(expected)))
        for name, peer in case.peers.items():
            self.assert_close(results(peer), expected, 1e-4, name)


if __name__ == "__main__":
    absltest.main()

"""The Python in the README, the docs and the docstrings runs, and their links lead somewhere."""

import doctest
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import harness
import jaxgpu

PAGES = [harness.ROOT / "README.md", *sorted(harness.ROOT.glob("docs/*.md"))]
CODE = {
    page.stem: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters(CODE.items())
    def test_page(self, code):
        for package in re.findall(r"^(?:import|from) (torch|flax|equinox)", code, re.MULTILINE):
            if not harness.has(package):
                self.skipTest(f"needs {package}")
        names = {}
        exec(code, names)
        self.assertIn("jaxgpu", names)

    @harness.needs("flax")
    @harness.needs("equinox")
    def test_docstrings(self):
        runner = doctest.DocTestRunner()
        for module in jaxgpu, jaxgpu.nnx, jaxgpu.linen, jaxgpu.equinox:
            names = vars(module) | {"jax": jax, "jnp": jnp}
            for name in module.__all__:
                text = getattr(module, name).__doc__ or ""
                runner.run(doctest.DocTestParser().get_doctest(text, dict(names), name, None, 0))
        self.assertEqual(runner.failures, 0)
        self.assertGreater(runner.tries, 20)

    def test_every_public_name_is_in_the_manual(self):
        manual = "".join(page.read_text("utf-8") for page in PAGES)
        for name in jaxgpu.__all__ + jaxgpu.convert.__all__:
            self.assertIn(name, manual)

    def test_links(self):
        for page in PAGES:
            for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
                self.assertTrue((page.parent / target).exists(), (page.name, target))


if __name__ == "__main__":
    absltest.main()

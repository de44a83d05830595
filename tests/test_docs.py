"""The Python in the README, the docs and the docstrings runs, and their links lead somewhere."""

import contextlib
import doctest
import functools
import io
import re
from unittest import mock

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
    def run_page(self, code):
        """The names that it defines."""
        for package in re.findall(
            r"^(?:import|from) (torch|flax|equinox|haiku)", code, re.MULTILINE
        ):
            if not harness.has(package):
                self.skipTest(f"needs {package}")
        names = {}
        exec(code, names)
        return names

    @parameterized.named_parameters(CODE.items())
    def test_page(self, code):
        self.assertIn("jaxgpu", self.run_page(code))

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

    @harness.needs_extension
    @parameterized.parameters("index", "how-to")
    def test_what_a_page_says_is_printed(self, name):
        """Its blocks of text are the starts of what `explain` prints for an H100."""
        text = (harness.ROOT / "docs" / f"{name}.md").read_text("utf-8")
        for_an_h100 = functools.partial(jaxgpu.explain, gpu="H100")
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), mock.patch("jaxgpu.explain", for_an_h100):
            self.run_page(CODE[name])
        shown = "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL)).splitlines()
        self.assertLen(printed.getvalue().splitlines(), len(shown))
        for actual, line in zip(printed.getvalue().splitlines(), shown, strict=True):
            self.assertStartsWith(actual, line.removesuffix("..."))

    def test_the_reference_has_every_public_name(self):
        listed = re.findall(
            r"^::: jaxgpu\.(\S+)", (harness.ROOT / "docs/reference.md").read_text(), re.MULTILINE
        )
        self.assertContainsSubset(jaxgpu.__all__, listed)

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

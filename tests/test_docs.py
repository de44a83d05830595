"""The Python in the README and the docs runs."""

import re

from absl.testing import absltest, parameterized

import harness

BLOCKS = {
    page.stem: blocks
    for page in [harness.ROOT / "README.md", *sorted(harness.ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


class DocsTest(harness.TestCase):
    @parameterized.named_parameters(BLOCKS.items())
    def test_page(self, blocks):
        names = {}
        exec("\n".join(blocks), names)
        self.assertIn("jaxgpu", names)


if __name__ == "__main__":
    absltest.main()

"""A Griffe extension that turns a docstring's examples and shapes into Markdown."""

import re
from typing import Any

import griffe

_PARTS = re.compile(
    r"(?P<code>```.*?```|`[^`]*`)|(?P<example>^>>> .*?(?=\n\n|\Z))|(?P<mark>[*\[\]])",
    re.DOTALL | re.MULTILINE,
)


def _as_markdown(part: re.Match[str]) -> str:
    if part["example"]:
        return f"```pycon\n{part['example'].replace('  # doctest: +SKIP', '')}\n```"
    return part["code"] or "\\" + part["mark"]  # Or a shape would become emphasis or a link.


class Shapes(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _PARTS.sub(_as_markdown, obj.docstring.value)

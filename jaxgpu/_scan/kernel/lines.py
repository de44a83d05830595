"""Gathers generated source. Every name in it is ours, so no user's text gets in."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple


class Source(NamedTuple):
    name: str  # Within the namespace jaxgpu::scan.
    text: str


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = 0

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self.indent + line for line in lines]

    @contextlib.contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.add(f"{head} {{")
        self.indent += 1
        yield
        self.indent -= 1
        self.add("}" + tail)

    def in_namespace(self, stem: str) -> Source:
        """Wraps the text in a namespace whose name has the text's digest, to tell kernels apart."""
        text = "\n".join(self.lines) + "\n"
        name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        return Source(name, f"namespace jaxgpu::scan::{name} {{\n{text}}}\n")

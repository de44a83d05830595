"""Reads training text, from a file in any common encoding or from Python's own help pages."""

import codecs
from pathlib import Path

import charset_normalizer

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class CorpusError(Exception):
    """The text cannot be had. The message says why, in one line."""


def python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))  # Some topics share one page.


def read(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The file's text with plain newlines, and the encoding that it was read in."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from None

    encoding = encoding or detect_encoding(data)
    if encoding is None:
        raise CorpusError(f"{path} does not look like text. If it is, name its --encoding")
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise CorpusError(f"cannot read {path} as {encoding}: {error}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding


def detect_encoding(data: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 and the escapes of ISO 2022 can pass for UTF-8.
    if b"\0" not in data and b"\x1b$" not in data:
        try:
            data.decode("utf-8")
            return "utf-8"
        except UnicodeDecodeError:
            pass

    matches = charset_normalizer.from_bytes(data)
    best = matches.best()
    if best is None or "\0" in str(best):
        return None
    # Western text reads about as well in several code pages, and this one is much the commonest.
    for match in matches:
        close = match.chaos <= best.chaos + 0.1 and match.coherence >= best.coherence - 0.01
        if close and "cp1252" in match.could_be_from_charset:
            return "cp1252"
    return best.encoding

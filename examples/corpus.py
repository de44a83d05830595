"""Reads training text, from a file in any common encoding or from Python's own help pages."""

from pathlib import Path

import charset_normalizer

# Other Latin code pages, such as cp1250, must be named: they read Western text as well as cp1252
# does, and would often be chosen for it.
COMMON_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jp", "iso2022_jp", "gb18030", "big5", "cp949"),
]


class CorpusError(Exception):
    """The text cannot be had. The message says why, in one line."""


def python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))  # Some topics share one page.


def read(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The file's text with plain newlines, and how it was decoded."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from None

    if encoding is None:
        # A file that was cut or spliced has a few bad bytes, and would pass for a code page.
        text = data.decode("utf-8", errors="replace")
        faults = text.count("\ufffd") - data.count("\ufffd".encode())
        beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
        if 0 < 10 * faults < beyond_ascii:
            return _plain(text), f"utf_8; bad bytes replaced: {faults}"
        match = charset_normalizer.from_bytes(data, cp_isolation=COMMON_ENCODINGS).best()
        if match is None:
            raise CorpusError(f"{path} does not look like text. If it is, name its --encoding")
        encoding = match.encoding
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise CorpusError(f"cannot read {path} as {encoding}: {error}") from None
    return _plain(text), encoding


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

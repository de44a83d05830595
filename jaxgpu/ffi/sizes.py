"""Size arithmetic, as in cc/common/integer.h and workspace.h."""

ALIGNMENT = 16  # In bytes, for every buffer and every part of a workspace.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def carve(*parts: int) -> int:
    """The bytes that hold these parts in order, each aligned."""
    total = 0
    for part in filter(None, parts):
        total = round_up(total, ALIGNMENT) + part
    return total

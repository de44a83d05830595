"""Finds the line of the user's code that an equation came from."""

import itertools
import os
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_OURS = tuple(str(Path(file).parent) + os.sep for file in (jax.__file__, __file__))
_FRAMEWORKS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("flax", "equinox", "haiku"))


def line_of(equations: Sequence[core.JaxprEqn]) -> str:
    """The "file:line" of the last of `equations`, each of which holds the next.

    The line is the innermost in code that is not installed. Failing that it is in a library other
    than a framework, and failing that it is the line that asked.
    """
    traced = [frame for equation in reversed(equations) for frame in _own_frames(equation)]
    outermost = list(_frames(equations[0]))
    # The outermost equation is traced anew, so its frames can be trusted up to the last trace.
    last = max((i for i, frame in enumerate(outermost) if _starts_a_trace(frame)), default=0)
    traced += outermost[:last]
    libraries = [f for f in traced if "-packages" in f.file_name and not _is_a_framework(f)]
    for frame in (*filter(_is_the_users, traced), *libraries):
        return f"{_short(frame.file_name)}:{frame.line_num}"
    callers = (
        f for f, _ in traceback.walk_stack(None) if not f.f_code.co_filename.startswith(_OURS)
    )
    return next(f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in callers)


def _frames(equation: core.JaxprEqn) -> Iterator[Any]:
    """The frames of an equation's traceback, the innermost first."""
    stack = equation.source_info.traceback
    return iter(stack.frames if stack else ())


def _own_frames(equation: core.JaxprEqn) -> Iterator[Any]:
    """The frames within the equation's own trace.

    JAX reuses a jaxpr, so the frames outside its trace may be those of another caller.
    """
    return itertools.takewhile(lambda frame: not _starts_a_trace(frame), _frames(equation))


def _starts_a_trace(frame: Any) -> bool:
    is_of_jax = frame.file_name.startswith(_OURS)
    return bool(is_of_jax and frame.function_name.startswith("trace_to_jaxpr"))


def _is_a_framework(frame: Any) -> bool:
    return frame.file_name.startswith(_OURS) or any(f in frame.file_name for f in _FRAMEWORKS)


def _is_the_users(frame: Any) -> bool:
    file = frame.file_name
    return not file.startswith((*_INSTALLED, *_OURS, "<frozen")) and "-packages" not in file


def _short(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)

"""Refuses a JAX that is too old, before importing something that it lacks fails obscurely."""

import re

import jax

OLDEST_JAX = "0.10.2"


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


if release(jax.__version__) < release(OLDEST_JAX):
    raise ImportError(
        f"jaxgpu needs JAX {OLDEST_JAX} or later, and this is {jax.__version__}. "
        f'Run: pip install --upgrade "jax[cuda13]>={OLDEST_JAX}"'
    )

"""Times jaxgpu's token ops beside XLA's forms of them, on the device, in one run on one GPU."""

import argparse
import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpu
import timing

CALLS = 7  # Of each program, back to back in one profiler session.
TOLERANCE = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 1e-4}


class Case(NamedTuple):
    name: str
    arguments: tuple[jax.Array, ...]  # Those that are floats get gradients.
    contenders: dict[str, Callable[..., jax.Array]]  # jaxgpu first, then XLA's forms.


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-6)
    return (unit * scale + bias).astype(x.dtype)


def remove_padding(x: jax.Array, lengths: jax.Array, total: int) -> jax.Array:
    ends, place = jnp.cumsum(lengths), jnp.arange(total)
    sequence = jnp.searchsorted(ends, place, side="right", method="compare_all")
    return x.at[sequence, place - (ends - lengths)[sequence]].get(mode="fill", fill_value=0)


def restore_padding(packed: jax.Array, lengths: jax.Array, seq_len: int) -> jax.Array:
    ends = jnp.cumsum(lengths)[:, None]
    place = ends - lengths[:, None] + jnp.arange(seq_len)
    return packed.at[jnp.where(place < ends, place, len(packed))].get(mode="fill", fill_value=0)


def cases(shape: tuple[int, int, int], dtype: str) -> list[Case]:
    batch, tokens, width = shape
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)))
    scale, bias = jax.device_put(list(rng.normal(1, 0.2, (2, width)).astype(x.dtype)))
    lengths = jnp.asarray(rng.integers(tokens // 4, tokens + 1, batch, np.int32))
    index, total = lengths - 1, int(lengths.sum())

    def sliced(name: str, where: int | slice) -> Case:
        ours = functools.partial(jaxgpu.slice_tokens, index=where)
        return Case(name, (x,), {"jaxgpu": ours, "slice": lambda x: x[:, where]})

    def normalized(name: str, where: int | slice) -> Case:
        contenders = {
            "jaxgpu": functools.partial(jaxgpu.slice_layer_norm, index=where),
            "slice first": lambda x, *parameters: layer_norm(x[:, where], *parameters),
            "slice last": lambda *args: layer_norm(*args)[:, where],
        }
        return Case(name, (x, scale, bias), contenders)

    def gathered(name: str, arguments: Any, ours: Any, theirs: Any, **sizes: int) -> Case:
        ours, theirs = (functools.partial(fn, **sizes) for fn in (ours, theirs))
        return Case(name, arguments, {"jaxgpu": ours, "gather": theirs})

    padded, packed = (x, lengths), (x.reshape(-1, width)[:total], lengths)
    return [
        sliced("`[:, 0]`", 0),
        sliced("`[:, 1:]`", slice(1, None)),
        gathered(
            "index array", (x, index), jaxgpu.slice_tokens, lambda x, i: x[np.arange(batch), i]
        ),
        normalized("LayerNorm of `[:, 0]`", 0),
        normalized("LayerNorm of `[:, 1:]`", slice(1, None)),
        gathered("remove padding", padded, jaxgpu.remove_padding, remove_padding, total=total),
        gathered(
            "restore padding", packed, jaxgpu.restore_padding, restore_padding, seq_len=tokens
        ),
    ]


def backward(fn: Callable[..., jax.Array], d_y: jax.Array, *arguments: jax.Array) -> Any:
    """The gradients alone. Whatever they need of the forward pass is computed again, and timed."""
    floats = sum(jnp.issubdtype(a.dtype, jnp.floating) for a in arguments)
    return jax.vjp(lambda *moving: fn(*moving, *arguments[floats:]), *arguments[:floats])[1](d_y)


def check_agreement(label: str, ours: Any, theirs: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if not (error := distance(a, b)) <= tolerance:
            raise SystemExit(f"{label} differs from jaxgpu by {error:.1e}.")


@jax.jit
def distance(a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, default=(256, 193, 768), metavar=tuple("BSD"))
    parser.add_argument("--dtype", choices=TOLERANCE, default="float16")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time too")
    options = timing.parse_on_a_gpu(parser)

    rows = []
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, arguments, forward in cases(tuple(options.shape), options.dtype):
            y = jax.eval_shape(forward["jaxgpu"], *arguments)
            d_y = jax.random.normal(jax.random.key(0), y.shape, y.dtype)
            reverse = {form: functools.partial(backward, fn) for form, fn in forward.items()}
            passes = ("forward", forward, arguments), ("backward", reverse, (d_y, *arguments))
            for direction, fns, args in passes:
                jobs = {
                    form: pool.submit(jax.jit(fn).lower(*args).compile) for form, fn in fns.items()
                }
                rows.append((name, direction, jobs, args))

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}; {options.dtype} {options.shape}; microseconds\n")
    print("| op | pass | jaxgpu | XLA's best | speed-up | XLA's forms |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for name, direction, jobs, args in rows:
        programs = {form: job.result() for form, job in jobs.items()}
        ours, *others = (program(*args) for program in programs.values())
        for theirs in others:
            check_agreement(f"{name}, {direction}: XLA", ours, theirs, TOLERANCE[options.dtype])

        kernels = {form: timing.kernels(p, *args, calls=CALLS) for form, p in programs.items()}
        times = {form: sum(time for _, time in launches) for form, launches in kernels.items()}
        own, best = times.pop("jaxgpu"), min(times.values())
        forms = ", ".join(f"{form} {time:.1f}" for form, time in times.items())
        cells = name, direction, f"{own:.1f}", f"{best:.1f}", f"{best / own:.2f}", forms
        print("| " + " | ".join(cells) + " |", flush=True)
        for form, launches in kernels.items() if options.profile else ():
            for kernel, time in launches:
                print(f"    {time:8.1f}  {form}: {kernel[:80]}")


if __name__ == "__main__":
    main()

"""Runs every kernel on awkward sizes, as a target for compute-sanitizer:

    compute-sanitizer --target-processes application-only python tests/support/sanitize.py

Custom calls are made one at a time, so each buffer, the workspace too, is an allocation of its own
and of its exact size. In a whole program XLA would carve them from one.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import re

os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"

import jax
import jax.numpy as jnp
import numpy as np

import conv_problem
import harness
import jaxgpu
import rnn_tilings
import scan_plans
import stack_problem
import strand_plans
import tokens_problem
from jaxgpu.ffi import loader, schedules
from jaxgpu.ffi.rnn import GATES, SLOTS
from matmul_problem import normal
from rnn_problem import Problem

rng = np.random.default_rng(0)


def draw(shape, dtype):
    return rng.uniform(-0.1, 0.1, shape).astype(dtype)


def run_forced(case):
    with case.forced():
        run_recurrence(case.problem, case.portable, case.folds)


def run_recurrence(problem, portable, folds=False):
    dtype, batch, steps = jnp.dtype(problem.dtype), problem.batch, problem.steps
    time_major = problem.time_major or problem.hidden % 2 == 0
    rnn = rnn_tilings.recurrence(problem.but(time_major=time_major), portable, folds)
    tokens, layers = rnn.tokens, (1, rnn.directions)
    gates, pitch, parts = GATES[rnn.cell], rnn.pitch, "hc" if rnn.cell == "lstm" else "h"

    def states(*stems):
        return {s + p: draw((*layers, batch, pitch), np.float32) for s in stems for p in parts}

    shared = {
        "w_hh": draw((*layers, pitch, gates, pitch), dtype),
        "lengths": rng.integers(-1, steps + 3, (1, batch), np.int32),
        "resets": rng.random(tokens) < 0.2,
    }
    inputs = {
        "projection": draw((*tokens, rnn.directions, gates, pitch), dtype),
        "bias": draw((*layers, SLOTS[rnn.cell], pitch), np.float32),
    }
    if folds:
        del inputs["projection"]
        inputs["x"] = draw((*tokens, rnn.inputs), dtype)
        inputs["w_ih"] = draw((1, rnn.inputs, rnn.directions, gates, pitch), dtype)
    if steps == 1:
        del inputs["bias"]
        inputs |= {name: draw((*layers, gates, pitch), dtype) for name in ("b_ih", "b_hh")}
        inputs["first_h"] = draw((*layers, batch, pitch), dtype)
    outputs = rnn.forward(shared | inputs | states("initial_", "reset_"), save=True)
    saved = {name: outputs[name] for name in rnn.residuals()} | {"d_y": outputs["y"]}
    rnn = dataclasses.replace(rnn, inputs=0)
    gradients = rnn.backward(shared | saved | states("d_final_"), d_bias=True, d_reset=True)
    assert all(np.isfinite(harness.wide(g)).all() for g in gradients.values()), problem


def recurrence_jobs():
    """Every tiling, in each arithmetic, then the kernels that have few."""
    device, jobs = loader.query(jax.devices()[0]), []

    def add(problems, portable):
        jobs.extend(functools.partial(run_recurrence, problem, portable) for problem in problems)

    cases = rnn_tilings.streaming() + rnn_tilings.folded()
    for tf32x3 in False, True:
        for tiling in range(len(rnn_tilings.RESIDENT_WIDTHS)):
            cases += rnn_tilings.resident(device, tiling, tf32x3)
        cases += [rnn_tilings.stepwise(rows, tf32x3) for rows in rnn_tilings.STEPWISE_ROWS]
    for tiling in rnn_tilings.RESIDENT_WITH_TF32X3[::3]:
        cases += rnn_tilings.resident(device, tiling, tf32x3=True, by_fma=True)
    cases += [rnn_tilings.stepwise(16, cooperative=False), *rnn_tilings.wide()]
    jobs += [functools.partial(run_forced, c) for c in cases if c.has_both_passes(device)]
    kinds = ("lstm", "float16", 7), ("gru", "float32", 20), ("relu", "bfloat16", 32)
    pair = functools.partial(Problem, pair=True)
    add([pair(cell, dtype, 9, 5, 1, hidden) for cell, dtype, hidden in kinds], portable=True)
    for portable in False, True:
        add([pair(cell, dtype, 1, 70, 1, 5 * hidden) for cell, dtype, hidden in kinds], portable)
    add([pair(cell, batch=19, hidden=37, precision="ieee") for cell, *_ in kinds], portable=True)
    wide = pair("lstm", "float16", 9, 5, 1, 530), pair("gru", "float32", 7, 50, 1, 530)
    add(wide, portable=False)
    return jobs


def run_stack(stack, kernel, portable):
    train = functools.partial(stack.train, implementation="portable" if portable else "cuda")
    with schedules.forced("stack", loader.query(jax.devices()[0]), lambda p: p.kernel == kernel):
        outputs, _ = jax.jit(train)(*stack.data)
    assert all(np.isfinite(harness.wide(x)).all() for x in jax.tree.leaves(outputs)), stack


def run_products(mode, dtype, implementation, m, n, k):
    """Each of the three layouts that training uses, then a cache."""
    a, b, d_c = (jnp.asarray(x) for x in normal((m, k), (k, n), (m, n), dtype=dtype))
    if dtype == "float32":  # Both kinds of repair.
        a, b = a.at[0, 0].set(2.0**40), b.at[0, : n // 2 + 1].set(0)
    product = functools.partial(jaxgpu.matmul, precision=mode, implementation=implementation)
    c, back = jax.vjp(product, a, b)
    cache = jaxgpu.prepare(b, cache=jaxgpu.Prepared.empty(b.shape, dtype, mode))
    results = c, *back(d_c), product(a, cache)
    assert all(np.isfinite(harness.wide(x)).all() for x in results), (mode, dtype, m, n, k)


def run_vast_lines(m):
    a, b = (x * 2.0 ** rng.integers(-60, 0, x.shape) for x in normal((m, 1501), (1501, 1403)))
    c = jaxgpu.matmul(np.float32(a), np.float32(b))
    assert harness.relative_error(c, a @ b) < 1e-6, m


def run_convolution(problem, implementation):
    x, w, d_y = map(jnp.asarray, problem.data())
    if problem.dtype == "float32":  # Results to repair.
        x, w = x.at[0, 0, 0, 0].set(2.0**40), w.at[:, :, 0, ::2].set(0)
    empty = jaxgpu.Prepared.empty(w.shape, w.dtype, problem.precision)
    y = problem.forward(x, jaxgpu.prepare(w, cache=empty), implementation=implementation)
    results = jax.tree.leaves([y, problem.train(x, w, d_y, implementation=implementation)])
    assert all(np.isfinite(harness.wide(a)).all() for a in results), problem


def convolution_jobs():
    """Every way of gathering: by TMA, by cp.async of each width, through registers, and for FMA."""
    kinds = ("highest", "float32"), ("tf32", "float32"), (None, "float16")
    layers = [(kind, channels, "cuda") for kind in kinds for channels in (64, 24, 7)]
    layers += [(kind, channels, "portable") for kind in kinds for channels in (12, 7)]
    layers += [(("ieee", "float32"), 10, "cuda"), ((None, "bfloat16"), 10, "cuda")]
    jobs = []
    for (mode, dtype), channels, implementation in layers:
        shapes = (channels // 2, 13, 11, channels), (3, 3, channels, channels + 8)
        problem = conv_problem.Problem(*shapes, (2, 1), precision=mode, dtype=dtype)
        jobs.append(functools.partial(run_convolution, problem, implementation))
    several_tiles_a_block = conv_problem.Problem((40, 24, 24, 8), (3, 3, 8, 8), dtype="float16")
    stencil = conv_problem.Problem((2, 31, 33, 2), (3, 3, 2, 3))
    return jobs + [
        functools.partial(run_convolution, p, "cuda") for p in (several_tiles_a_block, stencil)
    ]


def run_tokens(dtype, parameter_dtype, batch, width):
    """Both directions of each op, with indices and lengths that need clamping."""
    integers = rng.integers(-7, 8, batch, np.int32)
    data = tokens_problem.layer_norm_data((batch, 5, width), integers, dtype, parameter_dtype)
    actual = tokens_problem.every_call(*data, integers)
    expected = tokens_problem.every_result(*data, integers)
    errors = map(harness.relative_error, jax.tree.leaves(actual), jax.tree.leaves(expected))
    assert max(errors) <= tokens_problem.TOLERANCE[dtype], (dtype, batch, width)


def token_jobs():
    """Every width of access and layout of a row, and crews from one thread to a whole block."""
    problems = [("float16", "float16", 37, width) for width in (3, 6, 12, 24, 767, 768, 1032)]
    problems += [("bfloat16", "float32", 9, width) for width in (2051, 12288)]
    problems += [("float32", "float32", 2100, 516)]
    return [functools.partial(run_tokens, *problem) for problem in problems]


def run_loop(case):
    """XLA carves a loop's buffers from one allocation, so this is for races and shared memory."""
    with case.forced(loader.query(jax.devices()[0])):
        results = jax.jit(case.train())(*case.arguments())
    assert all(np.isfinite(harness.wide(x)).all() for x in jax.tree.leaves(results)), case


def loop_jobs():
    has_clusters = any(loader.query(jax.devices()[0]).clusters)
    cases = (case for case in scan_plans.CASES if has_clusters or case.link != "cluster")
    strands = strand_plans.CASES if harness.ON_HOPPER else ()
    return [functools.partial(run_loop, case) for case in (*cases, *strands)]


def describe(job):
    return " ".join(map(str, [job.func.__name__, *job.args]))


def main():
    parser = argparse.ArgumentParser(description="A target for compute-sanitizer.")
    parser.add_argument("--part", nargs=2, type=int, default=(0, 1), metavar=("I", "OF"))
    parser.add_argument("--only", default="", metavar="REGEX", help="as the problems are printed")
    options = parser.parse_args()

    jobs = recurrence_jobs()
    jobs += [
        functools.partial(run_stack, *case) for case in stack_problem.FORCED * harness.ON_HOPPER
    ]
    formats = [(mode, "float32") for mode in ("highest", "tf32x3", "tf32")] + [(None, "float16")]
    for (mode, dtype), implementation in itertools.product(formats, ("cuda", "portable")):
        for sizes in (200, 136, 328), (131, 77, 2101):
            jobs.append(functools.partial(run_products, mode, dtype, implementation, *sizes))
    for mode, dtype in ("highest", "float32"), (None, "bfloat16"):  # Large tiles, several a block.
        jobs.append(functools.partial(run_products, mode, dtype, "cuda", 2000, 2800, 64))
    jobs.append(functools.partial(run_products, "ieee", "float32", "cuda", 131, 77, 45))
    for sizes in (3, 2, 40000), (900, 1, 77), (17, 131, 1101), (7, 136, 17000):  # Thin; few rows.
        jobs.append(functools.partial(run_products, "highest", "float32", "cuda", *sizes))
    jobs += [functools.partial(run_vast_lines, m) for m in (40, 900)]
    jobs += convolution_jobs() + token_jobs() + loop_jobs()

    first, stride = options.part
    chosen = [job for job in jobs if re.search(options.only, describe(job))][first::stride]
    for job in chosen:
        print(describe(job), flush=True)
        job()
    print(f"Ran {len(chosen)} of {len(jobs)} problems.")


if __name__ == "__main__":
    main()

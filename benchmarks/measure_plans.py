"""Times many plans of random problems on a GPU, and writes the file that fit_costs.py reads."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import timing
from jaxgpu import _cards
from jaxgpu.ffi import gemm, loader, rnn, schedules
from jaxgpu.ffi.call import Arrays, Shapes
from schedules import describe

CHEAPEST_PLANS, RANDOM_PLANS = 3, 3  # Of each kernel, and of each problem.
MOST_RANDOM_COST = 4  # Times the cheapest plan's. The choice is never among plans that cost more.
PROBLEMS_PER_PROGRAM = 12  # Their kernels are compiled side by side, and profiled at once.

# Problems take turns at these ranges of H and B, which between them reach every kernel.
RNN_RANGES = [
    ((8, 32), (4, 4096)),
    ((40, 128), (4, 2048)),
    ((136, 512), (4, 1024)),
    ((520, 2048), (4, 128)),
    ((512, 3072), (128, 2048)),
]
MOST_CELLS = 2**23  # T * B * H, which bounds both memory and time.
# The model prices both 16-bit types alike, so one for each cell spares compilations.
CELLS = [("lstm", "float16"), ("gru", "bfloat16"), ("tanh", "float16")]
GEMM_MODES = [("fp16", "float16"), ("bf16", "bfloat16")]
GEMM_MODES += [(mode, "float32") for mode in ("highest", "tf32", "tf32x3", "ieee", "ieee")]


@dataclasses.dataclass
class Problem:
    """One custom call, and the plans to time it in."""

    operands: Shapes
    run: Callable[[Arrays], jax.Array]
    arguments: dict[str, Any]  # The planner's.
    plans: dict[int, Any]  # By their indices in the planner's list.


def draw_size(rng: np.random.Generator, least: int, most: int, multiple: int = 1) -> int:
    return multiple * round(least * (most / least) ** rng.random() / multiple)


def draw_recurrence(rng: np.random.Generator, turn: int, portable: bool) -> tuple[Any, ...]:
    """The operands' shapes, the call, and a function that lists its plans for a device."""
    hiddens, batches = RNN_RANGES[turn % len(RNN_RANGES)]
    hidden, batch = draw_size(rng, *hiddens, multiple=8), draw_size(rng, *batches)
    # Few steps show a kernel's start, and many its step. A single one is a special case in each.
    steps = max(2, min(int(rng.choice([2, 8, 64, 256])), MOST_CELLS // (batch * hidden)))
    cell, half = CELLS[turn % len(CELLS)]
    precision = rng.choice(["half", "tf32", "highest", "ieee"], p=[0.45, 0.3, 0.2, 0.05]).item()
    dtype = jnp.dtype(half if precision == "half" else "float32")
    layer = rnn.Recurrence(
        cell,
        dtype,
        (1, batch, steps),
        directions=1,
        hidden=hidden,
        time_major=False,
        reverse=False,
        cell_clip=None,
        portable=portable,
        tensor_cores=precision != "ieee",
        tf32x3=precision == "highest",
    )
    gates, backward = rnn.GATES[cell], turn % 2 == 1
    state = jax.ShapeDtypeStruct((1, 1, batch, hidden), np.float32)
    if backward:
        operands = {"d_final_h": state, "d_y": layer.residuals()["h_before"]} | layer.residuals()
    else:
        projection = jax.ShapeDtypeStruct((*layer.tokens, 1, gates, hidden), dtype)
        bias = jax.ShapeDtypeStruct((1, 1, rnn.SLOTS[cell], hidden), np.float32)
        operands = {"initial_h": state, "projection": projection, "bias": bias}
        if layer.may_stream and cell != "gru" and rng.random() < 0.5:
            layer = dataclasses.replace(layer, inputs=draw_size(rng, 8, 4 * hidden, multiple=8))
            del operands["projection"]
            operands["x"] = projection.update(shape=(*layer.tokens, layer.inputs))
            operands["w_ih"] = projection.update(shape=(1, layer.inputs, 1, gates, hidden))
    operands["w_hh"] = jax.ShapeDtypeStruct((1, 1, hidden, gates, hidden), dtype)

    def run(operands: Arrays) -> jax.Array:  # Both passes are as they are in training.
        if backward:
            return layer.backward(operands, d_bias=True, d_reset=False)["d_initial_h"]
        return layer.forward(operands, save=True)["final_h"]

    return operands, run, functools.partial(layer.plans, backward=backward)


def draw_product(rng: np.random.Generator, turn: int, portable: bool) -> tuple[Any, ...]:
    """The same for a product. Only the FMA kernel's model knows of a start, or of thin shapes."""
    mode, dtype = GEMM_MODES[turn % len(GEMM_MODES)]
    m, n, k = (draw_size(rng, least, 8192, multiple=64) for least in (1024, 1024, 256))
    batch = 1
    if mode == "ieee":
        m, n, k = (draw_size(rng, 1, 2000, multiple=1) for _ in range(3))
        batch = max(2 ** int(rng.integers(20, 25)) // (m * k + k * n + m * n), 1)
    a, b = (jax.ShapeDtypeStruct((batch, *shape), dtype) for shape in ((m, k), (k, n)))
    product = gemm.Product(
        gemm.Operand.of(a, mode, k_major=True),
        gemm.Operand.of(b, mode, k_major=False),
        split_columns=n,
        is_prepared=False,
        float32_result=False,
        stages=None,
        portable=portable,
    )
    return {"a": a, "b": b}, lambda operands: product.run(operands)["c"], product.plans


def choose_plans(rng: np.random.Generator, priced: schedules.Priced[Any]) -> dict[int, Any]:
    # Kernel times omit the gaps between the many launches of a plan that is not cooperative.
    usable = sorted(
        (cost, index, plan)
        for index, (plan, cost) in enumerate(priced)
        if math.isfinite(cost) and getattr(plan, "cooperative", True)
    )
    chosen: dict[int, Any] = {}
    others = []
    for cost, index, plan in usable:
        if sum(plan.kernel == other.kernel for other in chosen.values()) < CHEAPEST_PLANS:
            chosen[index] = plan
        elif cost < MOST_RANDOM_COST * usable[0][0]:
            others.append(index)
    return chosen | {int(i): priced[i][0] for i in rng.permutation(others)[:RANDOM_PLANS]}


def draw_problems(family: str, device: Any, count: int, seed: int, portable: bool) -> list[Problem]:
    rng, problems = np.random.default_rng(seed), []
    draw = draw_recurrence if family == "rnn" else draw_product
    extension, name = loader.extension(), f"{family}_plans"
    for turn in range(count):
        operands, run, plans_for = draw(rng, turn, portable)
        with mock.patch.object(extension, name, wraps=getattr(extension, name)) as planner:
            plans = choose_plans(rng, plans_for(device))  # The mock only notes the arguments.
        if plans:
            problems.append(Problem(operands, run, dict(planner.call_args.kwargs), plans))
    return problems


def calls(problem: Problem) -> list[Any]:
    """The first plan runs twice, so that every timed call finds its operands in L2."""
    plans = list(problem.plans.values())
    return [plans[0], *plans]


def run_all(family: str, device: Any, problems: Sequence[Problem], inputs: list[Arrays]) -> Any:
    """Each call's first operand depends on the call before, so XLA keeps them all, in order."""
    last = jnp.zeros((), np.float32)
    for problem, operands in zip(problems, inputs, strict=True):
        first = next(iter(problem.operands))
        for plan in calls(problem):
            tied = operands[first] + (0 * last).astype(operands[first].dtype)
            with schedules.forced(family, device, functools.partial(is_named, describe(plan))):
                result = problem.run(operands | {first: tied})
            last = result[(0,) * result.ndim]
    return last


def is_named(description: str, plan: Any) -> bool:
    return description.startswith(plan.kernel) and describe(plan) == description


@functools.cache
def noise(dtype: np.dtype[Any]) -> np.ndarray:
    """Values so small that no recurrence grows. Repeating them is quicker than drawing more."""
    return np.random.default_rng(0).uniform(-0.02, 0.02, 100_003).astype(dtype)


def make_inputs(problems: Sequence[Problem]) -> list[Arrays]:
    shapes = [problem.operands for problem in problems]
    return jax.tree.map(lambda s: jax.device_put(np.resize(noise(s.dtype), s.shape)), shapes)


def times_of(plans: Sequence[Any], launches: Sequence[tuple[str, float]]) -> list[float]:
    """The microseconds of each plan, from the launches of a program that runs them in turn."""
    wanted = {f"{plan.kernel}_kernel" for plan in plans}
    found, times, transpose = [], [], 0.0
    for name, time in launches:
        if "transpose_kernel" in name:  # The streaming kernel's estimate includes it.
            transpose += time
        elif kernel := next((kernel for kernel in wanted if kernel in name), None):
            found.append(kernel)
            times.append(transpose + time)
            transpose = 0.0
    if found != [f"{plan.kernel}_kernel" for plan in plans]:
        raise RuntimeError(f"the profile does not show the {len(plans)} plans in order: {found}")
    return times


def facts(device: Any) -> dict[str, Any]:
    """The arguments that make the same Device again."""
    names = "compute_capability multiprocessors shared_bytes clusters can_cooperate"
    known = {name: getattr(device, name) for name in names.split()}
    is_geforce = loader.extension().Device(**known).mma_rate != device.mma_rate
    return known | {"is_geforce": is_geforce}


def record(problem: Problem, times: Sequence[float]) -> dict[str, Any]:
    plans = [
        {"index": index, "description": describe(plan), "microseconds": time}
        for (index, plan), time in zip(problem.plans.items(), times, strict=True)
    ]
    return {"arguments": problem.arguments, "plans": plans}


def save(path: Path, family: str, device: Any, card: _cards.Card, records: list[Any]) -> None:
    about = {"family": family, "gigahertz": card.gigahertz, "device": facts(device)}
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(about | {"problems": records}), "utf-8")
    draft.replace(path)


def measure(
    family: str, problems: Sequence[Problem], device: Any, card: _cards.Card, path: Path
) -> None:
    """Writes the file again after each program, so an interrupted run keeps what it has timed."""
    size, records = PROBLEMS_PER_PROGRAM, []
    groups = [problems[start : start + size] for start in range(0, len(problems), size)]
    lowered = (
        jax.jit(functools.partial(run_all, family, device, g)).lower([p.operands for p in g])
        for g in groups
    )
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(jax.stages.Lowered.compile, lowered))

    for group, program in zip(groups, programs, strict=True):
        launches = timing.kernels(program, make_inputs(group), calls=3)
        times = iter(times_of([plan for problem in group for plan in calls(problem)], launches))
        for problem in group:
            _, *own = itertools.islice(times, len(calls(problem)))
            records.append(record(problem, own))
        save(path, family, device, card, records)
        print(f"Saved {len(records)} of {len(problems)} problems.", flush=True)

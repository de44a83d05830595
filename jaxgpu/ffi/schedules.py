"""A planner's candidates, and a way for tests and benchmarks to choose among them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

Plan = TypeVar("Plan")
Priced: TypeAlias = Sequence[tuple[Plan, float]]  # Each with its estimate in cycles.
Offers: TypeAlias = list[Priced[Any]]

_forced: contextvars.ContextVar[tuple[str, Any, Callable[[Any], bool], Offers] | None] = (
    contextvars.ContextVar("forced", default=None)
)


def cheapest(plans: Priced[Plan]) -> Plan:
    return min(plans, key=lambda priced: priced[1])[0]


@contextlib.contextmanager
def forced(family: str, device: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Offers]:
    """Each call of a family that is lowered here takes the cheapest wanted plan.

    The families are "rnn", "stack", "folded", "gemm" and "scan". Under "stack" layers overlap, and
    under "folded" a forward kernel projects its input, whatever that costs. A call that has no such
    plan is a LookupError. JAX lowers a jitted function only once, so use a new one. The list that
    this yields gathers all the plans of each call.
    """
    offers: Offers = []
    token = _forced.set((family, device, is_wanted, offers))
    try:
        yield offers
    finally:
        _forced.reset(token)


def is_forced(family: str) -> bool:
    return (request := _forced.get()) is not None and request[0] == family


def attributes(family: str, plans_for: Callable[[Any], Priced[Any]]) -> dict[str, Any]:
    """What a custom call needs so as to take the plan that is forced, if one is."""
    found = _wanted(family, plans_for)
    return {"schedule": np.int64(found[0])} if found else {}


def chosen(family: str, device: Any, plans_for: Callable[[Any], Priced[Plan]]) -> Plan:
    """For a family that is planned in Python: the plan that is forced, or else the cheapest."""
    found = _wanted(family, plans_for)
    return found[1] if found else cheapest(plans_for(device))


def _wanted(family: str, plans_for: Callable[[Any], Priced[Plan]]) -> tuple[int, Plan] | None:
    if (request := _forced.get()) is None or request[0] != family:
        return None
    _, device, is_wanted, offers = request
    plans = plans_for(device)
    offers.append(plans)
    wanted = [((index, plan), cost) for index, (plan, cost) in enumerate(plans) if is_wanted(plan)]
    if not wanted:
        raise LookupError(f"none of this call's {len(plans)} plans is wanted")
    return cheapest(wanted)

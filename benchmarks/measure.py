"""How a comparison is timed."""

import dataclasses
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

Work = Callable[..., object]

# Each side gets about this long per round, and the sides take turns, so that a slow spell of the
# machine falls on all of them.
_SLICE_SECONDS = 0.02
_ROUNDS = 21
_MOST_PREPARED = 1000


@dataclasses.dataclass
class Case:
    """One piece of work, done by xla-bridge and by its peers.

    Attributes:
        peers: By name. The ratio is taken against the fastest.
        target: The ratio that the project aims for.
        floor: The least that the work could cost: the bare calls, or a plain copy.
        prepare: If given, runs before each call, untimed, and the call takes its result.
    """

    name: str
    ours: Work
    peers: dict[str, Work]
    target: float | None = None
    floor: Work | None = None
    prepare: Work | None = None


def alone_and_in_a_tree(
    name: str,
    make: Callable[[], Any],
    ours: Callable[[Any], Any],
    peer: tuple[str, Callable[[Any], Any]],
    target: float | None,
    *,
    consumes: bool = False,
    takes_trees: tuple[bool, bool] = (True, False),
) -> Iterator[Case]:
    """Yields the two cases of one route. If it `consumes` its input, each call gets a new one."""

    def tree() -> dict[str, Any]:
        return {f"leaf{i}": make() for i in range(100)}

    over_a_tree = [
        side if takes else functools.partial(jax.tree.map, side)
        for side, takes in zip((ours, peer[1]), takes_trees, strict=True)
    ]
    forms = (name, make, ours, peer[1], target), (f"{name}, 100 leaves", tree, *over_a_tree, None)
    for title, new, our_side, their_side, aim in forms:
        if consumes:
            yield Case(title, our_side, {peer[0]: their_side}, aim, prepare=new)
        else:
            given = new()
            sides = functools.partial(our_side, given), functools.partial(their_side, given)
            yield Case(title, sides[0], {peer[0]: sides[1]}, aim)


@dataclasses.dataclass
class Result:
    """Median seconds per call. `ratio` is the median of each round's peer over ours."""

    name: str
    ours: float
    peer_name: str
    peer: float
    ratio: float
    target: float | None
    floor: float | None


def _seconds_per_call(work: Work, calls: int, prepare: Work | None) -> float:
    if prepare is None:
        start = time.perf_counter()
        for _ in range(calls):
            work()
    else:
        inputs = [prepare() for _ in range(calls)]
        start = time.perf_counter()
        for each in inputs:
            work(each)
    return (time.perf_counter() - start) / calls


def _calls_per_slice(work: Work, prepare: Work | None) -> int:
    _seconds_per_call(work, 1, prepare)  # Compiles and fills caches.
    calls = 1
    while (seconds := _seconds_per_call(work, calls, prepare)) * calls < _SLICE_SECONDS / 10:
        calls *= 10
    return max(1, min(round(_SLICE_SECONDS / seconds), _MOST_PREPARED if prepare else sys.maxsize))


def measure(case: Case) -> Result:
    """Times every side of `case`, interleaved. Dropping a result counts toward its call."""
    sides = {"ours": case.ours, **case.peers}
    if case.floor is not None:
        sides["floor"] = case.floor
    calls = {name: _calls_per_slice(work, case.prepare) for name, work in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    gc.collect()
    for _ in range(_ROUNDS):
        for name, work in sides.items():
            times[name].append(_seconds_per_call(work, calls[name], case.prepare))
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    peer = min(case.peers, key=medians.__getitem__)
    ratio = statistics.median(p / o for p, o in zip(times[peer], times["ours"], strict=True))
    return Result(
        case.name, medians["ours"], peer, medians[peer], ratio, case.target, medians.get("floor")
    )

"""Contestants that take turns, and the table of how they did."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reading:
    milliseconds: float
    share: float | None = None
    """Of the machine's limit."""


Timer = Callable[[], Reading]
Entrant = tuple[str, Callable[[], Timer]]
"""A name, and what sets its timer up. That waits until its row runs, as it may compile or take much memory."""


@dataclass(frozen=True)
class Layer:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    batch_size: int
    seq_len: int


@dataclass(frozen=True)
class Attention:
    seq_len: int
    num_attention_heads: int
    head_size: int


@dataclass(frozen=True)
class Row:
    work: str
    ours: Callable[[], Timer]
    rivals: Sequence[Entrant]
    speedup_goal: float | None = None
    share_goal: float | None = None


@dataclass
class Outcome:
    ours: list[Reading] = field(default_factory=list)
    rivals: dict[str, list[float]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)


def hold(row: Row, rounds: int) -> Outcome:
    """Whoever fails drops out, and the others go on."""
    outcome, timers = Outcome(), dict[str, Timer]()
    for _ in range(rounds):
        for name, prepare in [("ottava", row.ours), *row.rivals]:
            if name in outcome.failed:
                continue
            try:
                timers[name] = timers.get(name) or prepare()
                reading = timers[name]()
            except Exception as cause:
                print(f"{row.work}: {name} failed: {cause}", file=sys.stderr)
                outcome.failed.append(name)
                outcome.rivals.pop(name, None)
                continue
            if name == "ottava":
                outcome.ours.append(reading)
            else:
                outcome.rivals.setdefault(name, []).append(reading.milliseconds)
    return outcome


HEADER = [
    "| Work | ottava, ms | Of the limit | Rivals, ms | Speed-up over the first | Goal |",
    "|---|--:|--:|---|---|---|",
]


def figure(value: float) -> str:
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def line(row: Row, outcome: Outcome) -> str:
    if "ottava" in outcome.failed:
        return f"| {row.work} | failed | | | | |"
    ranked = sorted(outcome.rivals.items(), key=lambda rival: statistics.median(rival[1]))
    rivals = [f"{name} {figure(statistics.median(times))}" for name, times in ranked]
    rivals += [f"{name} failed" for name in outcome.failed]
    ours = [reading.milliseconds for reading in outcome.ours]
    shares = [reading.share for reading in outcome.ours if reading.share is not None]
    ratios = [theirs / own for theirs, own in zip(ranked[0][1], ours, strict=True)] if ranked else []
    goals = [
        f"{goal:{form}}" + ("" if not found else ", met" if statistics.median(found) >= goal else ", **missed**")
        for goal, found, form in ((row.share_goal, shares, ".0%"), (row.speedup_goal, ratios, ".3g"))
        if goal is not None
    ]
    cells = [
        row.work,
        figure(statistics.median(ours)),
        f"{statistics.median(shares):.0%}" if shares else "",
        ", ".join(rivals),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "",
        "; ".join(goals),
    ]
    return f"| {' | '.join(cells)} |"

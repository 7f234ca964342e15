"""Times ottava and its peers on one workload in alternating rounds, and formats the results as a row of a table."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    share_of_limit: float | None = None
    """The share of the machine's peak arithmetic or bandwidth that was reached."""


Timer = Callable[[], Measurement]
Peer = tuple[str, Callable[[], Timer]]
"""A name, and a function that makes its timer. That is put off until its row runs, as it may compile or allocate."""


@dataclass(frozen=True)
class LayerSize:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    batch_size: int
    seq_len: int


@dataclass(frozen=True)
class AttentionSize:
    seq_len: int
    num_attention_heads: int
    head_size: int


@dataclass(frozen=True)
class Row:
    workload: str
    ours: Callable[[], Timer]
    peers: Sequence[Peer]
    speedup_goal: float | None = None
    """Over the fastest peer."""
    share_goal: float | None = None
    """Of the machine's limit."""


@dataclass
class Results:
    """One measurement for each round. Those of the peers are milliseconds, by name."""

    ours: list[Measurement] = field(default_factory=list)
    peers: dict[str, list[float]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)


def measure(row: Row, rounds: int) -> Results:
    """Runs ottava and each peer once per round. Whoever fails is left out from then on."""
    results = Results()
    timers: dict[str, Timer] = {}
    for _ in range(rounds):
        for name, make_timer in [("ottava", row.ours), *row.peers]:
            if name in results.failed:
                continue
            try:
                timers[name] = timers.get(name) or make_timer()
                measurement = timers[name]()
            except Exception as cause:
                print(f"{row.workload}: {name} failed: {cause}", file=sys.stderr)
                results.failed.append(name)
                results.peers.pop(name, None)
                continue
            if name == "ottava":
                results.ours.append(measurement)
            else:
                results.peers.setdefault(name, []).append(measurement.milliseconds)
    return results


HEADER = [
    "| Work | ottava, ms | Of the limit | Peers, ms | Speed-up over the first | Goal |",
    "|---|--:|--:|---|---|---|",
]


def three_digits(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_goal(goal: float, measurements: list[float], format_spec: str) -> str:
    """The goal, and whether the median reaches it if there are any measurements."""
    text = f"{goal:{format_spec}}"
    if not measurements:
        return text
    return text + (", met" if statistics.median(measurements) >= goal else ", **missed**")


def without_goal(line: str) -> str:
    """A line of the table without its last cell. Goals steer tuning, and the manual gives only figures."""
    return line.removesuffix("|").rpartition("|")[0] + "|"


def format_row(row: Row, results: Results) -> str:
    """One line of the Markdown table under `HEADER`."""
    if "ottava" in results.failed:
        return f"| {row.workload} | failed | | | | |"
    peer_medians = {name: statistics.median(times) for name, times in results.peers.items()}
    fastest_first = sorted(peer_medians, key=lambda name: peer_medians[name])
    peer_cells = [f"{name} {three_digits(peer_medians[name])}" for name in fastest_first]
    peer_cells += [f"{name} failed" for name in results.failed]

    our_times = [measurement.milliseconds for measurement in results.ours]
    shares = [measurement.share_of_limit for measurement in results.ours if measurement.share_of_limit is not None]
    speedups: list[float] = []
    if fastest_first:
        peer_times = results.peers[fastest_first[0]]
        speedups = [peer_time / our_time for peer_time, our_time in zip(peer_times, our_times, strict=True)]

    goals = []
    if row.share_goal is not None:
        goals.append(format_goal(row.share_goal, shares, ".0%"))
    if row.speedup_goal is not None:
        goals.append(format_goal(row.speedup_goal, speedups, ".3g"))
    cells = [
        row.workload,
        three_digits(statistics.median(our_times)),
        f"{statistics.median(shares):.0%}" if shares else "",
        ", ".join(peer_cells),
        f"{statistics.median(speedups):.2f} ({min(speedups):.2f} to {max(speedups):.2f})" if speedups else "",
        "; ".join(goals),
    ]
    return f"| {' | '.join(cells)} |"

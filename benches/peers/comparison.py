"""Times ottava and its peers on one workload in alternating rounds, and formats the results as a row of a table."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

FAR_BEHIND = 1.7


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    share_of_limit: float | None = None
    """The share of the machine's peak arithmetic or bandwidth that was reached."""
    peak_megabytes: float | None = None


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
    max_rounds: int | None = None
    """For work that takes minutes."""


@dataclass
class Results:
    """One measurement for each round that a library took part in."""

    ours: list[Measurement] = field(default_factory=list)
    peers: dict[str, list[Measurement]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)

    def is_far_behind(self, name: str) -> bool:
        """Whether this peer's best time is so far behind another's median that more rounds would not matter."""
        if name not in self.peers:
            return False
        best = min(measurement.milliseconds for measurement in self.peers[name])
        return best > FAR_BEHIND * min(map(median_time, self.peers.values()))


def median_time(measurements: list[Measurement]) -> float:
    return statistics.median(measurement.milliseconds for measurement in measurements)


def measure(row: Row, rounds: int) -> Results:
    """Runs ottava and each peer once per round. Whoever fails or is far behind is left out from then on."""
    results = Results()
    timers: dict[str, Timer] = {}
    far_behind: set[str] = set()
    for _ in range(min(rounds, row.max_rounds or rounds)):
        for name, make_timer in [("ottava", row.ours), *row.peers]:
            if results.is_far_behind(name):
                far_behind.add(name)
            if name in results.failed or name in far_behind:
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
                results.peers.setdefault(name, []).append(measurement)
    return results


HEADER = [
    "| Work | ottava, ms | Of the limit | Peers, ms | Speed-up over the first | Goal |",
    "|---|--:|--:|---|---|---|",
]


def three_digits(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_median(measurements: list[Measurement]) -> str:
    """The time, and the memory if that was measured."""
    peaks = [measurement.peak_megabytes for measurement in measurements if measurement.peak_megabytes is not None]
    return three_digits(median_time(measurements)) + (f" ({statistics.median(peaks):.0f} MB)" if peaks else "")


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
    fastest_first = sorted(results.peers, key=lambda name: median_time(results.peers[name]))
    peer_cells = [f"{name} {format_median(results.peers[name])}" for name in fastest_first]
    peer_cells += [f"{name} failed" for name in results.failed]

    shares = [measurement.share_of_limit for measurement in results.ours if measurement.share_of_limit is not None]
    speedups: list[float] = []
    if fastest_first:
        rounds = zip(results.peers[fastest_first[0]], results.ours, strict=False)
        speedups = [peer.milliseconds / ours.milliseconds for peer, ours in rounds]

    goals = []
    if row.share_goal is not None:
        goals.append(format_goal(row.share_goal, shares, ".0%"))
    if row.speedup_goal is not None:
        goals.append(format_goal(row.speedup_goal, speedups, ".3g"))
    cells = [
        row.workload,
        format_median(results.ours),
        f"{statistics.median(shares):.0%}" if shares else "",
        ", ".join(peer_cells),
        f"{statistics.median(speedups):.2f} ({min(speedups):.2f} to {max(speedups):.2f})" if speedups else "",
        "; ".join(goals),
    ]
    return f"| {' | '.join(cells)} |"

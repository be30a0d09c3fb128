"""Counts what a compiled program asks of a GPU, from the list of thunks in XLA's dump."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# These only order or group other thunks.
_NO_LAUNCH = {"AsyncStart", "AsyncDone", "Sequential", "WaitForStreams", "DynamicSliceFusion"}


class Counts(NamedTuple):
    launches: int = 0  # kernels, copies and collectives
    host_waits: int = 0  # places where the host needs a result before it can go on
    graphs: int = 0  # CUDA graphs

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))


@dataclasses.dataclass
class _Node:
    """A thunk, or a label such as `body`."""

    kind: str
    indent: int
    children: list["_Node"] = dataclasses.field(default_factory=list)


def read_counts(dump: Path, hlo: str) -> Counts:
    """`dump` must hold one program. A conditional takes its shortest branch, as when greedy."""
    # There is a second list, `thunk_sequence_after_thunk_passes`, where graphs were formed.
    thunks = max(dump.glob("*thunk_sequence*.txt"))
    (metadata,) = dump.glob("*thunk_metadata.txt")
    known = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo))
    loops = re.findall(r'annotation: "([^"]+)"[^"]*thunk_kind: "kWhile"', metadata.read_text())
    trips = [int(known[name]) if name in known else None for name in loops]
    return count(thunks.read_text(), trips)


def count(thunks: str, trips: list[int | None]) -> Counts:
    """`trips` says how often each loop runs, in the order of the text, where XLA knows that."""
    return _count(_parse(thunks), iter(trips), in_graph=False)


def _parse(text: str) -> _Node:
    path = [_Node("Sequential", -1)]
    for spaces, kind, label in re.findall(r"^( *)(?:\d+: k(\w+)|(\w+): *$)", text, re.M):
        # XLA does not indent this one label.
        node = _Node(kind or label, path[-1].indent + 2 if label == "condition" else len(spaces))
        while path[-1].indent >= node.indent:
            path.pop()
        path[-1].children.append(node)
        path.append(node)
    return path[0]


def _count(node: _Node, trips: Iterator[int | None], in_graph: bool) -> Counts:
    turns = next(trips) if node.kind == "While" else None
    parts = [_count(c, trips, in_graph or node.kind == "CommandBuffer") for c in node.children]
    wait = Counts(host_waits=int(not in_graph))
    if node.kind == "CommandBuffer":
        return Counts.total([*parts, Counts(graphs=1)])
    if node.kind == "Conditional":
        return Counts.total([min(parts), wait])
    if node.kind == "While":
        return Counts.total([*parts, wait] if turns is None else [parts[-1]] * turns)
    is_launch = node.kind[0].isupper() and node.kind not in _NO_LAUNCH
    return Counts.total([*parts, Counts(launches=int(is_launch))])

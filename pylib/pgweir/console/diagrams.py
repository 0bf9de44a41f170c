"""Lays a lifecycle out as a column of states, with its transitions in lanes on either side.

A transition to the next state is a straight arrow. Every other has a row of its own at both ends,
for its label and its arrowhead, so nothing overlaps however many there are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pgweir.console.readers import Row

_LETTER, _ROW, _LANE, _GAP, _MARGIN = 7.4, 20, 14, 44, 8


@dataclass
class Arrow:
    """All transitions from one state to another. `start` and `end` are places in the column."""

    label: str
    start: int
    end: int
    lane: int = 0
    heights: list[float] = field(default_factory=lambda: [0.0, 0.0])
    path: str = ""
    label_at: tuple[float, float, str] = (0, 0, "")

    @property
    def side(self) -> int:
        """1 for the right, -1 for the left, and 0 for straight down."""
        return 0 if self.end == self.start + 1 else 1 if self.end > self.start else -1


@dataclass(frozen=True)
class Box:
    """A state's rectangle, which is tall enough for the arrows that meet its sides."""

    state: str
    top: float
    height: float


@dataclass(frozen=True)
class Diagram:
    """The boxes are centred on x = 0."""

    boxes: list[Box]
    box_width: float
    arrows: list[Arrow]
    left: float
    width: float
    height: float


def diagram(initial: str, states: Sequence[str], edges: Sequence[Row]) -> Diagram:
    """Puts the initial state on top and dead ends last. Edges with the same ends share an arrow."""
    order = _in_order(initial, states, edges)
    names: dict[tuple[int, int], list[str]] = {}
    for edge in edges:
        ends = order.index(edge["from_state"]), order.index(edge["to_state"])
        names.setdefault(ends, []).append(edge["transition"])
    arrows = [Arrow(", ".join(found), *ends) for ends, found in names.items()]
    _choose_lanes(arrows)
    boxes = _stack(order, arrows)
    half = max(75, max(map(len, order)) * _LETTER * 0.6 + 16)
    reach = {side: _route(arrows, side, boxes, half) + _MARGIN for side in (-1, 0, 1)}
    bottom = boxes[-1].top + boxes[-1].height + _MARGIN
    width = reach[-1] + max(reach[0], reach[1])
    return Diagram(boxes, 2 * half, arrows, -reach[-1], width, bottom)


def _in_order(initial: str, states: Sequence[str], edges: Sequence[Row]) -> list[str]:
    """Breadth first from the initial state, with dead ends last."""
    order = [initial]
    for state in order:
        order += sorted({e["to_state"] for e in edges if e["from_state"] == state} - {*order})
    sources = {initial, *(edge["from_state"] for edge in edges)}
    return sorted(order + sorted({*states} - {*order}), key=lambda state: state not in sources)


def _choose_lanes(arrows: Sequence[Arrow]) -> None:
    """Short arrows get the inner lanes."""
    taken: set[tuple[int, int, int]] = set()
    for arrow in sorted(arrows, key=lambda arrow: abs(arrow.end - arrow.start)):
        passed = range(min(arrow.start, arrow.end), max(arrow.start, arrow.end) + 1)
        while any((arrow.side, arrow.lane, place) in taken for place in passed):
            arrow.lane += 1
        taken |= {(arrow.side, arrow.lane, place) for place in passed}


def _stack(order: Sequence[str], arrows: Sequence[Arrow]) -> list[Box]:
    """Makes each box tall enough for the arrows that meet it, and gives those their heights."""
    boxes: list[Box] = []
    top = float(_MARGIN)
    for place, state in enumerate(order):
        sides = _ends_at(place, arrows)
        height = max(52, _ROW * max(map(len, sides.values())) + 12)
        for ends in sides.values():
            for row, (arrow, which) in enumerate(ends):
                arrow.heights[which] = top + height / 2 + _ROW * (row - (len(ends) - 1) / 2)
        boxes.append(Box(state, top, height))
        top += height + _GAP
    return boxes


def _ends_at(place: int, arrows: Sequence[Arrow]) -> Mapping[int, list[tuple[Arrow, int]]]:
    """On each side, from the top: the arrows that lead up, inner first, and then the rest."""

    def rank(end: tuple[Arrow, int]) -> tuple[bool, int]:
        leads_down = max(end[0].start, end[0].end) > place
        return leads_down, -end[0].lane if leads_down else end[0].lane

    ends = [(a, which) for a in arrows for which in (0, 1) if (a.start, a.end)[which] == place]
    return {side: sorted((e for e in ends if e[0].side == side), key=rank) for side in (-1, 1)}


def _route(arrows: Sequence[Arrow], side: int, boxes: Sequence[Box], half: float) -> float:
    """Draws the arrows of one side, and returns how far from the middle they reach."""
    mine = [arrow for arrow in arrows if arrow.side == side]
    labels = max((len(arrow.label) for arrow in mine), default=0) * _LETTER + 20
    furthest = max(half, labels) if side == 0 else half
    for arrow in mine:
        if side == 0:
            end = boxes[arrow.end].top
            arrow.path = f"M0 {end - _GAP}V{end}"
            arrow.label_at = 10, end - _GAP / 2, "start"
        else:
            lane, (start, end) = half + labels + _LANE * arrow.lane, arrow.heights
            arrow.path = f"M{side * half} {start}H{side * lane}V{end}H{side * half}"
            arrow.label_at = side * (half + 12), start - 5, "start" if side > 0 else "end"
            furthest = max(furthest, lane)
    return furthest

"""From a tag for each token to entities, as transformers' pipeline groups them."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from onnxsmith.data.windows import Window
from onnxsmith.tasks.spans import Tables

# "first": a word has the tag of its first token. "simple": each token has its own.
Aggregation = Literal["first", "simple"]
OUTSIDE = "O"
_BEGINS, _ENDS, _EDGES = "BSU", "ESLU", "BIESLU"


class Entity(NamedTuple):
    label: str
    start: int
    end: int
    score: float


class Unit(NamedTuple):
    """A word, or a token that stands alone."""

    token: int  # whose tag it has
    start: int
    end: int


def split_tag(tag: str) -> tuple[str, str]:
    """Its edge, such as B, and its kind. The edge of a tag without one is empty."""
    has_edge = len(tag) > 2 and tag[0] in _EDGES and tag[1] in "-_"
    return (tag[0], tag[2:]) if has_edge else ("", tag)


def runs_of(tags: Sequence[str], joins_plain: bool) -> Iterator[tuple[str, int, int]]:
    """Each entity's kind, its first place and its last. A stray I begins one, as in conlleval.

    Args:
        tags: In order.
        joins_plain: Whether equal neighbours without an edge, such as two NOUNs, make one.
    """
    kind, first, is_open = OUTSIDE, 0, False
    for place, (edge, own) in enumerate(map(split_tag, (*tags, OUTSIDE))):
        goes_on = (edge not in _BEGINS) if edge else joins_plain
        if not (is_open and goes_on and own == kind):
            if kind != OUTSIDE:
                yield kind, first, place - 1
            kind, first = own, place
        is_open = not edge or edge not in _ENDS


def units_of(window: Window, aggregation: Aggregation) -> list[Unit]:
    units: list[Unit] = []
    for at in window.places_of(0):
        start, end = window.offsets[at]
        if aggregation == "first" and units and window.word_ids[at] == window.word_ids[at - 1]:
            units[-1] = units[-1]._replace(end=end)
        else:
            units.append(Unit(at, start, end))
    return units


def entities_of(tables: Tables, names: Sequence[str], aggregation: Aggregation) -> list[Entity]:
    found = []
    for table, window in tables:
        units = units_of(window, aggregation)
        own = table[[unit.token for unit in units]]
        scores = own.max(axis=1).tolist()
        for kind, first, last in runs_of([names[at] for at in own.argmax(axis=1)], True):
            score = sum(scores[first : last + 1]) / (last + 1 - first)
            found.append(Entity(kind, units[first].start, units[last].end, score))
    return _without_overlaps(found) if len(tables) > 1 else found


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where two windows have found one, the longer stays, and of equal ones the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept

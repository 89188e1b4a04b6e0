"""A tagger's metrics, with labels and without."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.labels import Tags
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.progress import Progress
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import LabelledScore, Score, resampled_f1
from onnxsmith.tasks.spans import Tables, paired_tables
from onnxsmith.tasks.token_classification.entities import (
    OUTSIDE,
    Aggregation,
    runs_of,
    split_tag,
    units_of,
)


@dataclass(frozen=True)
class EntityF1(LabelledScore):
    """Over all kinds at once. A word of the data has the tag of its first token."""

    names: tuple[str, ...]
    kinds: frozenset[str]  # that the data has; the model's others count as outside
    name: str = "entity F1"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        counts = []
        for (*sides, _), sample in zip(
            paired_tables(source, candidate, samples), samples, strict=True
        ):
            truth = set(runs_of(true_tags(sample, self.names), False))
            found = (self._entities(tables, sample.label) for tables in sides)
            counts.append([(len(own & truth), len(own) + len(truth)) for own in found])
        return resampled_f1(np.swapaxes(counts, 0, 1))

    def _entities(self, tables: Tables, words: Tags) -> set[tuple[str, int, int]]:
        starts = [start for start, _ in words.spans]
        # By word: its earliest token, from the window that has the most text around that.
        best: dict[int, tuple[int, int, int]] = {}
        for table, window in tables:
            classes = table.argmax(axis=1).tolist()
            for at in window.places_of(0):
                start, end = window.offsets[at]
                word = bisect_right(starts, max(start, end - 1)) - 1
                own = (start, -min(at, len(table) - at), classes[at])
                best[word] = min(best.get(word, own), own, key=lambda each: each[:2])
        tags = [self.names[best[at][2]] if at in best else OUTSIDE for at in range(len(starts))]
        return {each for each in runs_of(tags, False) if each[0] in self.kinds}


def entity_f1(samples: Samples, names: tuple[str, ...], progress: Progress) -> EntityF1:
    tags = {tag for sample in samples for tag in true_tags(sample, names)}
    wanted, known = ({split_tag(tag)[1] for tag in each} - {OUTSIDE} for each in (tags, names))
    if not wanted & known:
        raise InputError(
            f"{samples.origin}: has the tags {sorted(tags)[:12]}, and the model {names[:12]}. "
            "Use the model's, or name another column with --label-column."
        )
    if missing := sorted(wanted - known):
        progress.warn(f"The model has no tag for {', '.join(missing)}, so it misses all of those.")
    if unused := sorted(known - wanted):
        progress.say(f"The data has no {', '.join(unused)}, so the score takes those for O.")
    return EntityF1(names, frozenset(wanted))


def true_tags(sample: Sample, names: Sequence[str]) -> list[str]:
    """A number stands for the model's tag of that number."""
    numbered = {str(number): name for number, name in enumerate(names)}
    return [numbered.get(tag, tag) for tag in sample.label.tags]


@dataclass(frozen=True)
class TagAgreement(Score):
    """A changed tag costs as much as the source preferred its own. Only entities earn."""

    outside: int | None
    aggregation: Aggregation
    name: str = "source probability of the entities' tags"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        rows = []
        for first, second, _ in paired_tables(source, candidate, samples):
            earned = lost = 0.0
            for (expected, window), (actual, _) in zip(first, second, strict=True):
                places = [unit.token for unit in units_of(window, self.aggregation)]
                best = expected[places].max(axis=1)
                earned += best[expected[places].argmax(axis=1) != self.outside].sum()
                lost += (best - expected[places, actual[places].argmax(axis=1)]).sum()
            rows.append((earned, lost))
        all_earned, all_lost = np.array(rows, float).T
        return Losses(all_earned if all_earned.any() else all_earned + 1, all_lost, worst_case=1)

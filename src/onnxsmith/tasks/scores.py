"""Which score decides: the labelled one where the labels bear it, else the label-free one."""

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Score, Task
from onnxsmith.tasks.class_labels import match_labels
from onnxsmith.tasks.classification import Classification, SourceProbability, Top1
from onnxsmith.tasks.embedding import Cosine, Embedding, Spearman, pair_score
from onnxsmith.tasks.outputs import OutputError
from onnxsmith.tasks.readings import Readings

_NEAR_CHANCE = 0.15  # of the way from guessing to a perfect score


def label_free_score(task: Task) -> Score:
    if isinstance(task, Classification):
        return SourceProbability()
    return Cosine() if isinstance(task, Embedding) else OutputError()


def choose_score(task: Task, samples: Samples, progress: Progress) -> Score:
    if samples.labels is None:
        return label_free_score(task)
    if isinstance(task, Classification):
        class_of = match_labels(samples, task.classes, task.class_names, progress)
        return Top1(class_of) if class_of else label_free_score(task)
    if isinstance(task, Embedding) and samples.kind == "text pairs":
        for sample in samples:
            pair_score(sample)  # a bad one is refused now, not after the search
        return Spearman()
    if not samples.labels_from_folders:
        progress.warn("This task has no use for the labels. Give a --task or --metric that has.")
    return label_free_score(task)


def unless_near_chance(
    score: Score, task: Task, source: Readings, samples: Samples, progress: Progress
) -> Score:
    """A source that only guesses cannot get worse by its labels, so any candidate would pass."""
    if isinstance(score, Top1) and isinstance(task, Classification):
        value, chance = float(score.hits(source, samples).mean()), 1 / task.classes
    elif isinstance(score, Spearman):
        value, chance = (
            score.evidence(source, source, samples).scores(np.arange(len(samples)))[0],
            0,
        )
    else:
        return score
    if value - chance >= _NEAR_CHANCE * (1 - chance):
        return score
    progress.warn(
        f"The source model itself scores near chance ({score.name} {value:.3f}). Check the "
        "preprocessing and the labels. Candidates are compared with its answers instead."
    )
    return label_free_score(task)

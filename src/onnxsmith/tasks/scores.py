"""Which score decides: the labelled one where the labels bear it, else the label-free one."""

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Score, Task
from onnxsmith.tasks.box_agreement import BoxAgreement
from onnxsmith.tasks.catalogue import AnyTask
from onnxsmith.tasks.category_ids import choose_numbering
from onnxsmith.tasks.class_labels import match_labels
from onnxsmith.tasks.classification import Classification, SourceProbability, Top1
from onnxsmith.tasks.coco_map import MeanAveragePrecision
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Cosine, Embedding, Spearman, pair_score
from onnxsmith.tasks.multi_label import F1, LabelAgreement, MultiLabel, true_labels
from onnxsmith.tasks.outputs import OutputError
from onnxsmith.tasks.readings import Readings
from onnxsmith.tasks.regression import Correlation, Regression, true_values

_NEAR_CHANCE = 0.15  # of the way from guessing to a perfect score
_NO_DETECTIONS = 0.05  # mAP; a small detector that works can be under 0.15
_MOST_CLASS_NAMES = 30_000


def label_free_score(task: Task) -> Score:
    if isinstance(task, Classification):
        return SourceProbability()
    if isinstance(task, Detection):
        return BoxAgreement()
    if isinstance(task, MultiLabel):
        return LabelAgreement()
    return Cosine() if isinstance(task, Embedding) else OutputError()


def choose_score(task: Task, samples: Samples, progress: Progress) -> Score:
    if samples.labels is None:
        return label_free_score(task)
    if isinstance(samples.items[0].label, Annotation):
        if not isinstance(task, Detection):
            raise InputError(
                f"{samples.origin}: holds boxes, but the model's task is not detection. "
                "Give --task detection to see what it lacks, or give the photos' folder."
            )
        return MeanAveragePrecision({})  # its classes are matched once the source has answered
    if isinstance(task, Classification):
        class_of = match_labels(samples, task.classes, task.class_names, progress)
        return Top1(class_of) if class_of else label_free_score(task)
    if isinstance(task, MultiLabel) and not samples.labels_from_folders:
        for sample in samples:
            true_labels(sample, task)  # a bad one is refused now, not after the search
        return F1(task)
    if isinstance(task, Regression) and not samples.labels_from_folders:
        for sample in samples:
            true_values(sample)
        return Correlation()
    if isinstance(task, Embedding) and samples.kind == "text pairs":
        for sample in samples:
            pair_score(sample)  # a bad one is refused now, not after the search
        return Spearman()
    if not samples.labels_from_folders:
        progress.warn("This task has no use for the labels. Give a --task or --metric that has.")
    return label_free_score(task)


def settle_score(
    score: Score, task: Task, source: Readings, samples: Samples, progress: Progress
) -> Score:
    """The score as it stands once the source's answers are known."""
    if isinstance(score, MeanAveragePrecision) and isinstance(task, Detection):
        how, category_of = choose_numbering(task.class_names, source, samples)
        progress.say(f"The model's classes are matched to the data's categories: {how}.")
        score = MeanAveragePrecision(category_of)
    return unless_near_chance(score, task, source, samples, progress)


def with_names_from_data(task: AnyTask, score: Score | None, samples: Samples) -> AnyTask:
    """A detector that came without class names gets those of the categories that it matched."""
    if not isinstance(task, Detection) or not isinstance(score, MeanAveragePrecision):
        return task
    names = samples.items[0].label.category_names
    classes = range(min(max(score.category_of), _MOST_CLASS_NAMES) + 1)
    found = tuple(names.get(score.category_of.get(index)) or str(index) for index in classes)
    return replace(task, class_names=task.class_names or found)


def unless_near_chance(
    score: Score, task: Task, source: Readings, samples: Samples, progress: Progress
) -> Score:
    """A source that only guesses cannot get worse by its labels, so any candidate would pass."""
    if isinstance(score, Top1) and isinstance(task, Classification):
        value, chance = float(score.hits(source, samples).mean()), 1 / task.classes
    elif isinstance(score, Spearman | MeanAveragePrecision | F1 | Correlation):
        evidence = score.evidence(source, source, samples)
        value, chance = evidence.scores(np.arange(evidence.count))[0], 0
    else:
        return score
    margin = _NO_DETECTIONS if isinstance(score, MeanAveragePrecision) else _NEAR_CHANCE
    if value - chance >= margin * (1 - chance):
        return score
    progress.warn(
        f"The source model itself scores near chance ({score.name} {value:.3f}). Check the "
        "preprocessing and the labels. Candidates are compared with its answers instead."
    )
    return label_free_score(task)

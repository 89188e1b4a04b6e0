"""Recognise a model that gives a row of scores for each sample."""

import numpy as np

from onnxsmith.model.signature import Array
from onnxsmith.tasks.class_labels import could_be_classes, distinct_labels
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.embedding.recognition import looks_like_embedding
from onnxsmith.tasks.rows import class_rows, sum_to_one

_IMAGENET_CLASSES = (1000, 1001)


def is_problem(clues: Clues, problem_type: str) -> bool:
    """Whether its config.json names that one, and its outputs bear it out."""
    is_named = clues.model.settings("config.json").get("problem_type") == problem_type
    return is_named and not clues.flags.pooling and _has_logits(clues)


def class_outputs(clues: Clues) -> dict[int, Array]:
    return {
        index: output
        for index, output in clues.floats().items()
        if sum(size > 1 for size in output.shape[1:]) <= 1
        and len({rows.shape[1] for rows in _tables(clues, index)}) == 1
    }


def all_rows(clues: Clues, index: int) -> Array:
    return np.concatenate(_tables(clues, index))


def _has_logits(clues: Clues) -> bool:
    """For a whole sample. An encoder's config.json may be left over from a classifier."""
    tables = {index: output for index, output in clues.floats().items() if output.ndim <= 2}
    is_only_output = len(tables) == len(clues.floats()) == 1 and not looks_like_embedding(clues)
    return clues.named(CLASS_OUTPUTS, tables) is not None or is_only_output


def looks_like_classifier(clues: Clues) -> bool:
    outputs = class_outputs(clues)
    if len(outputs) != 1 or len(clues.floats()) != 1:
        return False
    [(index, output)] = outputs.items()
    rows, labels = all_rows(clues, index), distinct_labels(clues.samples)
    has_logits_name = clues.named(CLASS_OUTPUTS, outputs) is not None
    if output.ndim > 2 and output.shape[1] != rows.shape[1]:  # per token, or per time step
        return False
    if rows.shape[1] == 1:
        return len(labels) == 2 and could_be_classes(labels)
    one_label_a_row = np.size(clues.samples.items[0].label) in (
        len(class_rows(output)),
        output.size,
    )
    return (
        has_logits_name
        or sum_to_one(rows)
        or rows.shape[1] == len(clues.model.class_names())
        or (rows.shape[1] in _IMAGENET_CLASSES and clues.samples.kind == "images")
        or (could_be_classes(labels) and one_label_a_row and len(labels) <= rows.shape[1])
    )


def _tables(clues: Clues, index: int) -> list[Array]:
    return [rows for answer in clues.answers if (rows := class_rows(answer[index])).size]

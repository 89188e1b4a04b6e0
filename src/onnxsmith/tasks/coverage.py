"""Keep under the budget what the task's own score does not see."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.rows import sum_to_one
from onnxsmith.tasks.scores import Score

_VECTOR_NAME = re.compile(r"hidden|embed|pooler|feature")
_VECTORS_KEPT = 16  # of one answer's tokens


@dataclass(frozen=True)
class Extra:
    """A further way to read the answers, whose label-free score must also be within the budget."""

    task: Task
    subject: str  # what it reads, for people

    @property
    def score(self) -> Score:
        return self.task.label_free_score()


class _OneOutput(AnyOutputs, frozen=True, tag="one output"):
    output: int

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        return [outputs[self.output]]


class _TokenVectors(Embedding, frozen=True, tag="token vectors"):
    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        """An even choice of them, since all would fill the disk."""
        output, mask = outputs[self.output], feed.get(self.mask_input or "")
        is_masked = mask is not None and mask.shape == output.shape[:2]
        vectors = (
            output[np.asarray(mask) != 0] if is_masked else output.reshape(-1, output.shape[-1])
        )
        return [vectors[:: len(vectors) // _VECTORS_KEPT + 1].astype(np.float32)]


def unread_outputs(task: Task, signature: Signature, ignored: Collection[str]) -> list[int]:
    names = [spec.name for spec in signature.outputs]
    scored = range(len(names)) if task.scored_outputs is None else task.scored_outputs
    for name in ignored:
        if name not in names:
            raise InputError(f"--ignore-output {name}: the model's outputs are {', '.join(names)}.")
        if names.index(name) in scored:
            raise InputError(
                f"--ignore-output {name}: the task reads that output. Give another --task or a "
                "--metric."
            )
    return [
        index for index, name in enumerate(names) if index not in scored and name not in ignored
    ]


def extras_for(
    outputs: Sequence[int], task: Task, signature: Signature, answers: list[Outputs]
) -> list[Extra]:
    """Each is read as what it looks like: class scores, vectors, or else plain numbers."""
    return [
        Extra(_reader(index, signature, answers), f"output {signature.outputs[index].name!r}")
        for index in outputs
        if not task.covers_output(index, signature, answers)
    ]


def _reader(index: int, signature: Signature, answers: list[Outputs]) -> Task:
    name, first = signature.outputs[index].name.lower(), answers[0][index]
    is_table = isinstance(first, np.ndarray) and first.dtype.kind == "f" and first.ndim in (2, 3)
    if not is_table or first.shape[-1] < 2 or not np.isfinite(first).all():
        return _OneOutput(index)
    if len({answer[index].shape[-1] for answer in answers}) > 1:  # that axis is a length
        return _OneOutput(index)
    if _VECTOR_NAME.search(name):
        masks = (spec.name for spec in signature.inputs if "mask" in spec.name.lower())
        return _TokenVectors(index, None, next(masks, None))
    if first.ndim == 2 and all(sum_to_one(answer[index]) for answer in answers):
        return Classification(index, first.shape[1], logits=False)
    return _OneOutput(index)

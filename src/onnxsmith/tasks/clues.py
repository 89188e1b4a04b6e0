"""What a model's outputs, its settings and the user's data say about its task."""

from dataclasses import dataclass

import numpy as np

from onnxsmith.data.image_preprocessing import image_input
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Outputs, Signature, format_shape
from onnxsmith.tasks.class_labels import could_be_classes, distinct_labels
from onnxsmith.tasks.embedding.sentence_modules import Pooling, has_modules
from onnxsmith.tasks.rows import as_tensor, class_rows, sum_to_one

# Output names, the more telling first.
CLASS_OUTPUTS = ("logits", "logit", "probabilities", "probs", "prob", "softmax")
_VECTOR_OUTPUTS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings", "embedding")
TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_IMAGENET_CLASSES = (1000, 1001)
# Vision models whose first token stands for the whole image.
_CLASS_TOKEN_MODELS = (
    "vit",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
    "vit_msn",
    "vit_mae",
)


@dataclass(frozen=True)
class Clues:
    model: ModelFiles
    signature: Signature
    samples: Samples
    answers: list[Outputs]  # the source's, on a few samples
    pooling: Pooling | None = None  # the user's choice

    def floats(self) -> dict[int, Array]:
        """The float tensors by position, each from the first answer in which it has values."""
        columns = (list(map(as_tensor, column)) for column in zip(*self.answers, strict=True))
        examples = (next(filter(_has_values, column), column[0]) for column in columns)
        return {
            index: output
            for index, output in enumerate(examples)
            if isinstance(output, np.ndarray) and output.dtype.kind == "f"
        }

    def named(self, names: tuple[str, ...], among: dict[int, Array]) -> int | None:
        found = {self.signature.outputs[index].name.lower(): index for index in among}
        return next((found[name] for name in names if name in found), None)

    def unfit(self, task: str, needs: str) -> InputError:
        shapes = (format_shape(np.shape(output)) for output in self.floats().values())
        return InputError(
            f"{self.model.graph}: {task} needs {needs}, but its float outputs are "
            f"[{', '.join(shapes)}]. Use --task outputs, or give a --metric."
        )

    def is_problem(self, problem_type: str) -> bool:
        """Whether its config.json names that one, and its outputs bear it out."""
        is_named = self.model.settings("config.json").get("problem_type") == problem_type
        return is_named and not self.pooling and self.has_logits()

    def class_outputs(self) -> dict[int, Array]:
        return {
            index: output
            for index, output in self.floats().items()
            if sum(size > 1 for size in output.shape[1:]) <= 1
            and len({rows.shape[1] for rows in self._tables(index)}) == 1
        }

    def all_rows(self, index: int) -> Array:
        return np.concatenate(self._tables(index))

    def has_logits(self) -> bool:
        """For a whole sample. An encoder's config.json may be left over from a classifier."""
        tables = {index: output for index, output in self.floats().items() if output.ndim <= 2}
        is_only_output = len(tables) == len(self.floats()) == 1 and not self.looks_like_embedding()
        return self.named(CLASS_OUTPUTS, tables) is not None or is_only_output

    def looks_like_classifier(self) -> bool:
        outputs = self.class_outputs()
        if len(outputs) != 1 or len(self.floats()) != 1:
            return False
        [(index, output)] = outputs.items()
        rows, labels = self.all_rows(index), distinct_labels(self.samples)
        has_logits_name = self.named(CLASS_OUTPUTS, outputs) is not None
        if output.ndim > 2 and output.shape[1] != rows.shape[1]:  # per token, or per time step
            return False
        if rows.shape[1] == 1:
            return len(labels) == 2 and could_be_classes(labels)
        one_label_a_row = np.size(self.samples.items[0].label) in (
            len(class_rows(output)),
            output.size,
        )
        return (
            has_logits_name
            or sum_to_one(rows)
            or rows.shape[1] == len(self.model.class_names())
            or (rows.shape[1] in _IMAGENET_CLASSES and self.samples.kind == "images")
            or (could_be_classes(labels) and one_label_a_row and len(labels) <= rows.shape[1])
        )

    def vector_outputs(self) -> dict[int, Array]:
        return {
            index: output
            for index, output in self.floats().items()
            if output.size > len(np.atleast_2d(output)) > 0
            and (output.ndim <= 3 or output.size == output.shape[0] * output.shape[1])
        }

    def vector_names(self) -> tuple[str, ...]:
        """A text's pooler is a leftover of pretraining; an image's is what its library returns."""
        if any(spec.kind == "i" for spec in self.signature.inputs):
            return (*_VECTOR_OUTPUTS, *TOKEN_OUTPUTS)
        if not image_input(self.signature):
            return _VECTOR_OUTPUTS
        return (
            *_VECTOR_OUTPUTS,
            "pooler_output",
            *(TOKEN_OUTPUTS if self.has_class_token() else ()),
        )

    def has_class_token(self) -> bool:
        return self.model.settings("config.json").get("model_type") in _CLASS_TOKEN_MODELS

    def looks_like_embedding(self) -> bool:
        outputs = self.vector_outputs()
        if self.named(CLASS_OUTPUTS, self.floats()) is not None:
            return False
        is_named = self.named(self.vector_names(), outputs) is not None
        return is_named or (bool(outputs) and has_modules(self.model))

    def _tables(self, index: int) -> list[Array]:
        return list(filter(_has_values, (class_rows(answer[index]) for answer in self.answers)))


def _has_values(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.size > 0

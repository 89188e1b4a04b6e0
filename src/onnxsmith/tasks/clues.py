"""What a model's outputs, its settings and the user's data say about its task."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.data.user_functions import UserFunction
from onnxsmith.errors import InputError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Feed, Outputs, Signature, format_shape
from onnxsmith.tasks.embedding.sentence_modules import Pooling
from onnxsmith.tasks.rows import as_tensor

# Output names, the more telling first.
CLASS_OUTPUTS = ("logits", "logit", "probabilities", "probs", "prob", "softmax")


@dataclass(frozen=True)
class TaskFlags:
    """The user's choices. Each belongs to one task, and so selects it."""

    pooling: Pooling | None = None
    aggregation: str | None = None
    output_form: str | None = None
    postprocess: UserFunction | None = None


@dataclass(frozen=True)
class Clues:
    model: ModelFiles
    signature: Signature
    samples: Samples
    answers: list[Outputs]  # the source's, on a few samples
    flags: TaskFlags = TaskFlags()
    steps: Preprocessing | None = None

    @property
    def takes_text(self) -> bool:
        return bool(self.steps and self.steps.takes_text)

    @property
    def mask_input(self) -> str | None:
        masks = (spec.name for spec in self.signature.inputs if "mask" in spec.name.lower())
        return next(masks, None)

    @cached_property
    def first_feed(self) -> Feed:
        """That of the first answer."""
        return self.samples.items[0].feeds()[0]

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

    def choose(self, names: tuple[str, ...], among: dict[int, Array]) -> int:
        """The output with the most telling name, or else the first."""
        named = self.named(names, among)
        return min(among) if named is None else named

    def unfit(self, task: str, needs: str) -> InputError:
        shapes = (format_shape(np.shape(output)) for output in self.floats().values())
        return InputError(
            f"{self.model.graph}: {task} needs {needs}, but its float outputs are "
            f"[{', '.join(shapes)}]. Use --task outputs, or give a --metric."
        )


def _has_values(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.size > 0

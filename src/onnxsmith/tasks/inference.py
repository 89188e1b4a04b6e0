"""Tell a model's task from its outputs, its settings and the user's data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.image_preprocessing import photo_input
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import SENTENCE_CONFIG_NAME
from onnxsmith.errors import InputError, UnimplementedError
from onnxsmith.model.locate import ULTRALYTICS_NAME, ModelFiles
from onnxsmith.model.signature import Array, Outputs, Signature, format_shape
from onnxsmith.tasks.catalogue import AnyTask
from onnxsmith.tasks.class_labels import could_be_classes, distinct_labels
from onnxsmith.tasks.classification import Classification, as_tensor, class_rows, sum_to_one
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.detection_forms import recognise_detector
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.regression import Regression
from onnxsmith.tasks.sentence_modules import Pooling, SentenceModules, has_modules, read_modules

# Output names, the more telling first.
_CLASS_OUTPUTS = ("logits", "logit", "probabilities", "probs", "prob", "softmax")
_VECTOR_OUTPUTS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings", "embedding")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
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
_PROBLEMS = {"multi_label_classification": "multi-label", "regression": "regression"}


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


def _has_values(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.size > 0


def choose_task(clues: Clues, name: str | None) -> AnyTask:
    """Where the clues are weak, `outputs` is the safe guess: it lets no change go unseen."""
    if name is None:
        name = "outputs"
        problem = _PROBLEMS.get(str(clues.model.settings("config.json").get("problem_type")))
        if recognise_detector(clues.signature, clues.answers, clues.model):
            name = "detection"
        elif problem and not clues.pooling and _has_logits(clues):
            name = problem
        elif clues.pooling or _looks_like_embedding(clues):
            name = "embedding"
        elif _looks_like_classifier(clues):
            name = "regression" if _is_raw_score(clues) else "classification"
    return TASKS[name](clues)


def _class_outputs(clues: Clues) -> dict[int, Array]:
    return {
        index: output
        for index, output in clues.floats().items()
        if sum(size > 1 for size in output.shape[1:]) <= 1
        and len({rows.shape[1] for rows in _tables(clues, index)}) == 1
    }


def _tables(clues: Clues, index: int) -> list[Array]:
    return list(filter(_has_values, (class_rows(answer[index]) for answer in clues.answers)))


def _all_rows(clues: Clues, index: int) -> Array:
    return np.concatenate(_tables(clues, index))


def _has_logits(clues: Clues) -> bool:
    """For a whole sample. An encoder's config.json may be left over from a classifier."""
    tables = {index: output for index, output in clues.floats().items() if output.ndim <= 2}
    is_only_output = len(tables) == len(clues.floats()) == 1 and not _looks_like_embedding(clues)
    return clues.named(_CLASS_OUTPUTS, tables) is not None or is_only_output


def _is_raw_score(clues: Clues) -> bool:
    """A cross-encoder of sentence-transformers says whether its one logit gets a sigmoid."""
    config = clues.model.settings("config.json")
    nested = config.get("sentence_transformers")
    activation = (
        clues.model.settings(SENTENCE_CONFIG_NAME).get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    [index] = _class_outputs(clues)
    if _all_rows(clues, index).shape[1] > 1 or str(activation).endswith("Sigmoid"):
        return False
    if not str(activation).endswith("Identity"):
        raise UnimplementedError(
            f"{clues.model.origin}: has the activation_fn {activation}, which onnxsmith does not "
            "implement. --task regression gives the score before it."
        )
    return True


def _looks_like_classifier(clues: Clues) -> bool:
    outputs = _class_outputs(clues)
    if len(outputs) != 1 or len(clues.floats()) != 1:
        return False
    [(index, output)] = outputs.items()
    rows, labels = _all_rows(clues, index), distinct_labels(clues.samples)
    has_logits_name = clues.named(_CLASS_OUTPUTS, outputs) is not None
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
        or (rows.shape[1] in _IMAGENET_CLASSES and clues.samples.kind == "photos")
        or (could_be_classes(labels) and one_label_a_row and len(labels) <= rows.shape[1])
    )


def _classification(clues: Clues) -> Classification:
    outputs = _class_outputs(clues)
    if not outputs:
        raise clues.unfit("classification", "one row of class scores for each sample")
    named = clues.named(_CLASS_OUTPUTS, outputs)
    index = min(outputs) if named is None else named
    rows, names = _all_rows(clues, index), clues.model.class_names()
    classes = max(rows.shape[1], 2)
    # A few logits may well lie between 0 and 1.
    says_logits = "logit" in clues.signature.outputs[index].name.lower() and not sum_to_one(rows)
    return Classification(
        output=index,
        classes=classes,
        logits=says_logits or bool(rows.min() < 0 or rows.max() > 1.001),
        class_names=names if len(names) == classes else (),
    )


def _vector_outputs(clues: Clues) -> dict[int, Array]:
    return {
        index: output
        for index, output in clues.floats().items()
        if output.size > len(np.atleast_2d(output)) > 0
        and (output.ndim <= 3 or output.size == output.shape[0] * output.shape[1])
    }


def _vector_names(clues: Clues) -> tuple[str, ...]:
    """A text's pooler is a leftover of pretraining; an image's is what its library returns."""
    if any(port.kind == "i" for port in clues.signature.inputs):
        return (*_VECTOR_OUTPUTS, *_TOKEN_OUTPUTS)
    if not photo_input(clues.signature):
        return _VECTOR_OUTPUTS
    return (*_VECTOR_OUTPUTS, "pooler_output", *(_TOKEN_OUTPUTS if _has_class_token(clues) else ()))


def _has_class_token(clues: Clues) -> bool:
    return clues.model.settings("config.json").get("model_type") in _CLASS_TOKEN_MODELS


def _looks_like_embedding(clues: Clues) -> bool:
    outputs = _vector_outputs(clues)
    if clues.named(_CLASS_OUTPUTS, clues.floats()) is not None:
        return False
    is_named = clues.named(_vector_names(clues), outputs) is not None
    return is_named or (bool(outputs) and has_modules(clues.model))


def _embedding(clues: Clues) -> Embedding:
    outputs = _vector_outputs(clues)
    if clues.pooling:
        outputs = {index: output for index, output in outputs.items() if output.ndim == 3}
    if not outputs:
        each = "token" if clues.pooling else "sample or token"
        raise clues.unfit("embedding", f"a vector for each {each}")
    named = clues.named((*_vector_names(clues), *_TOKEN_OUTPUTS), outputs)
    index = min(outputs) if named is None else named
    dimensions = clues.model.settings(SENTENCE_CONFIG_NAME).get("truncate_dim")
    if outputs[index].ndim != 3:  # the graph has pooled already, and holds any further layers
        return Embedding(index, None, dimensions=dimensions)
    modules = SentenceModules(("cls" if _has_class_token(clues) else "mean",))
    if has_modules(clues.model):
        modules = read_modules(clues.model)
    pooling, *more = (clues.pooling,) if clues.pooling else modules.poolings
    masks = (port.name for port in clues.signature.inputs if "mask" in port.name.lower())
    skipped = None if modules.pools_prompt else 0
    task = Embedding(
        index, pooling, next(masks, None), tuple(more), modules.layers, dimensions, skipped
    )
    try:
        task.read({}, clues.answers[0])
    except ValueError as error:
        raise InputError(
            f"{clues.model.origin}: its layers after the pooling do not fit the vectors of "
            f"{clues.signature.outputs[index].name!r}. Leave out --pooling, or check its modules."
        ) from error
    return task


def _multi_label(clues: Clues) -> MultiLabel:
    single = _classification(clues)
    classes = _all_rows(clues, single.output).shape[1]
    names = clues.model.class_names()
    return MultiLabel(single.output, classes, single.logits, names if len(names) == classes else ())


def _regression(clues: Clues) -> Regression:
    if not (outputs := {i: output for i, output in clues.floats().items() if output.ndim <= 2}):
        raise clues.unfit("regression", "a number or a row of numbers for each sample")
    named = clues.named(_CLASS_OUTPUTS, outputs)
    return Regression(min(outputs) if named is None else named)


def _detection(clues: Clues) -> Detection:
    if task := recognise_detector(clues.signature, clues.answers, clues.model):
        return task
    if (own := clues.model.settings(ULTRALYTICS_NAME).get("task", "detect")) != "detect":
        raise UnimplementedError(
            f"{clues.model.graph}: has Ultralytics' task {own!r}, which is more than boxes. Leave "
            "out --task."
        )
    raise clues.unfit(
        "detection", "labels, boxes and scores, or logits and pred_boxes, or one raw YOLO tensor"
    )


TASKS: dict[str, Callable[[Clues], AnyTask]] = {
    "classification": _classification,
    "detection": _detection,
    "embedding": _embedding,
    "multi-label": _multi_label,
    "regression": _regression,
    "outputs": lambda clues: AnyOutputs(),
}

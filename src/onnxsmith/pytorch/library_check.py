"""Hold an export to its library's final answers, the whole way from a text or an image."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.image_files import trial_images
from onnxsmith.data.image_preprocessing import ImageOptions, ImagePreprocessing
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.recordings import trial_sounds
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.model.locate import MODULES_NAME
from onnxsmith.model.signature import Array, Feed, Outputs, Runner, Signature, shapes_of
from onnxsmith.pytorch.library_settings import Library, as_model_files
from onnxsmith.pytorch.torch_model import TorchModel
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.catalogue import task_by_settings
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.detection.boxes import SCORE
from onnxsmith.tasks.detection.task import Detection
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.regression import Regression
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, answer_error

_TEXTS = ("The Kettle has just boiled.", " Crème BRÛLÉE, 1,234 € or 東京?\n")
_LONGEST_RUN = 1024  # tokens; of a longer text, only the tokens are compared
_IMAGE_TOLERANCE = 0.05  # relative: two implementations of one filter round differently


def check_with_library(model: TorchModel, runner: Runner, signature: Signature) -> str | None:
    """Returns the library's name, if its final answers were compared."""
    library = model.library
    if library.processor is None:
        return None
    with as_model_files(model.name, library.files) as files, model.evaluating():
        steps = choose_preprocessing(files, signature, ImageOptions(), None, data_needs_it=False)
        raw: Sequence[Any]
        if isinstance(steps, TextPreprocessing) and not steps.pad_to_max:
            raw = _checked_texts(steps, library)
            feeds = list(map(steps.feed, raw))
        elif isinstance(steps, ImagePreprocessing):
            images = trial_images("L" if steps.colour == "L" else "RGB")
            raw, feeds = list(map(Image.open, images)), list(map(steps.feed, images))
            if not _has_own_size(library, raw, feeds, steps):
                return None
        elif isinstance(steps, AudioPreprocessing):
            _check_features(library, steps)
            return None
        else:
            return None
        answers = [runner(None, feed) for feed in feeds]
        task = task_by_settings(files, signature, steps, runner)
        if (theirs := _library_answers(model, library, task, raw)) is None:
            return None
    name, expected = theirs
    tolerance = FP32_TOLERANCE if steps.takes_text else _IMAGE_TOLERANCE
    for wanted, feed, outputs in zip(expected, feeds, answers, strict=True):
        if not (error := _error(task, wanted, task.read(feed, outputs))) <= tolerance:
            raise OnnxsmithError(
                f"from raw input to {task.describe(signature)}, its export differs from {name} by "
                f"{error:.2g} (relative; at most {tolerance} is allowed). It has a setting that "
                "onnxsmith does not know."
            )
    return name


def _check_features(library: Library, steps: AudioPreprocessing) -> None:
    for sound in trial_sounds(steps.rate):
        [expected] = library.processor(sound.samples, sampling_rate=steps.rate)[steps.input]
        [actual] = steps.feed(sound)[steps.input]
        if not answer_error([np.ravel(expected)], [actual.ravel()]) <= FP32_TOLERANCE:
            raise OnnxsmithError(
                f"its {type(library.processor).__name__} gives other features than onnxsmith does. "
                "Export it from a copy of the folder without its preprocessor_config.json."
            )


def _checked_texts(steps: TextPreprocessing, library: Library) -> list[str]:
    """Texts to run, once their tokens are the library's."""
    long = " ".join(f"{number} boats" for number in range(steps.max_tokens))
    ids = next(each.name for each in steps.inputs if each.role == "ids")
    for text in (*_TEXTS, long):
        whole = steps.prompt + (text.lower() if steps.lowercase else text)
        expected = library.processor(whole, truncation=True, max_length=steps.max_tokens)
        if steps.feed(text)[ids][0].tolist() != expected["input_ids"]:
            raise OnnxsmithError(
                f"its {type(library.processor).__name__} gives other tokens than its "
                "tokenizer.json does. Export it from a copy of the folder without the tokenizer."
            )
    return [*_TEXTS, *[long] * (steps.max_tokens <= _LONGEST_RUN)]


def _has_own_size(
    library: Library, images: Sequence[Any], feeds: list[Feed], steps: ImagePreprocessing
) -> bool:
    """Rather than one that the user chose, to which the library has no answer."""
    if not hasattr(library.processor, "preprocess"):  # timm's transform is made for the size
        return True
    theirs = library.processor(images[0], return_tensors="pt")["pixel_values"]
    return bool(theirs.shape[1:] == shapes_of(feeds[0])[steps.input][1:])


def _library_answers(
    model: TorchModel, library: Library, task: Task, raw: Sequence[Any]
) -> tuple[str, list[Array]] | None:
    net, processor, is_text = model.module.model, library.processor, isinstance(raw[0], str)
    try:
        if hasattr(net, "pretrained_cfg"):
            outputs = net(torch.stack(list(map(processor, raw))))
            is_scored = isinstance(task, Classification) and task.classes == outputs.shape[1]
            if is_scored or isinstance(task, Embedding):
                return "timm", list((outputs.softmax(1) if is_scored else outputs).numpy())
        elif MODULES_NAME in library.files:
            # Without that list the library would not look at the pooling's folder.
            is_listed = library.folder and (library.folder / "modules.json").is_file()
            if is_listed and importlib.util.find_spec("sentence_transformers"):
                return "sentence-transformers", _sentence_vectors(library, raw)
        elif isinstance(task, Classification | MultiLabel | Regression):
            return "transformers", _class_scores(net, processor, raw)
        elif is_text and type(net).__name__.endswith("ForSequenceClassification"):
            return "transformers", _class_scores(net, processor, raw, function_to_apply="none")
        elif isinstance(task, Detection):
            return "transformers", [_box_scores(net, processor, image) for image in raw]
        elif isinstance(task, Embedding) and not is_text:
            name = model.signature().outputs[task.output].name
            inputs = (dict(processor(image, return_tensors="pt")) for image in raw)
            vectors = [model.module.call(net, each)[name] for each in inputs]
            return "transformers", [(v[:, 0] if task.pooling else v).numpy() for v in vectors]
    except Exception as error:  # the libraries raise many types
        library.warnings.append(
            f"Its library cannot answer raw inputs here, so only tensors are compared: "
            f"{type(error).__name__}: {one_line(error, 200)}"
        )
    return None


def _sentence_vectors(library: Library, texts: Sequence[str]) -> list[Array]:
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(
        str(library.folder),
        device="cpu",
        local_files_only=True,
        trust_remote_code=library.trust_remote_code,
        model_kwargs={"dtype": torch.float32},
    )
    return list(theirs.encode(list(texts), batch_size=1, show_progress_bar=False))


def _class_scores(net: Any, processor: Any, raw: Sequence[Any], **options: str) -> list[Array]:
    from transformers import pipeline

    if isinstance(raw[0], str):
        limit = min(processor.model_max_length, getattr(net.config, "max_position_embeddings", 1e9))
        pipe = pipeline("text-classification", net, tokenizer=processor, device="cpu")
        answers = pipe(list(raw), top_k=None, truncation=True, max_length=int(limit), **options)
    else:
        pipe = pipeline("image-classification", net, image_processor=processor, device="cpu")
        answers = pipe(list(raw), top_k=net.config.num_labels)
    # By rank, since two classes may share a name.
    return [np.array([each["score"] for each in answer]) for answer in answers]


def _box_scores(net: Any, processor: Any, image: Any) -> Array:
    """The surest first. The boxes themselves are arbitrary where an image shows nothing."""
    outputs = net(**processor(image, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
    return np.asarray(found["scores"].sort(descending=True).values)


def _error(task: Task, expected: Array, prediction: Outputs) -> float:
    [actual] = prediction
    if isinstance(task, Detection):
        count = min(len(expected), len(actual))
        return answer_error([expected[:count]], [actual[:count, SCORE]])
    if isinstance(task, Classification) and expected.size == 1:
        actual = actual[:, 1]
    if not isinstance(task, Embedding):
        expected, actual = np.sort(expected.ravel()), np.sort(actual.ravel())
    return answer_error([expected.ravel()], [actual.ravel()])

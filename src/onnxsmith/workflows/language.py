"""What `optimize` does differently for a causal language model, before the search."""

from dataclasses import replace
from pathlib import Path

from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.split import split_samples
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME, TextInput, TextPreprocessing
from onnxsmith.engines.catalogue import DECODER_ENGINE, ONNX_RUNTIME
from onnxsmith.errors import InputError
from onnxsmith.model.decoders import TEMPLATE_NAME, TOKENS, read_decoder_config
from onnxsmith.model.locate import ModelFiles
from onnxsmith.search.job import Job, Settings
from onnxsmith.search.source import Source
from onnxsmith.tasks.clues import TaskFlags
from onnxsmith.tasks.language.task import LanguageModel
from onnxsmith.workflows.options import DataOptions


def check_for_language(data: Path | None, settings: Settings, options: DataOptions) -> None:
    """Before the decoder is built, which takes a while."""
    if data is None:
        raise InputError("A language model is scored by its perplexity on text. Give --data.")
    if not settings.budget.relative:
        raise InputError("Perplexity has no points. Give the budget as a share, such as 2%.")
    if other := set(settings.engines) - {DECODER_ENGINE, ONNX_RUNTIME}:
        raise InputError(
            f"A language model runs on {DECODER_ENGINE}, on the CPU, and not on {min(other)}. "
            "Leave out --engine."
        )
    unused = {
        "--objective throughput": settings.objective == "throughput",
        "--shape": settings.shapes,
        "--target": settings.target,
        "--metric": options.metric,
        "the flags of other tasks": options.flags != TaskFlags() or any(options.functions),
        "the prompts and the columns": any(options.prompts) or options.rules.columns.all,
        "the flags of speech and text to text": options.decoding.given,
        "--ignore-output": options.ignored_outputs,
        "--reembed": options.reembed,
        "--tokenizer": options.tokenizer,
        "the image flags": options.image != ImageOptions(),
        "--task": options.task not in (None, "language"),
    }
    if flag := next((flag for flag, is_given in unused.items() if is_given), None):
        raise InputError(f"A language model has no use for {flag}. Leave that out.")


def language_job(source: Source, data: Path, settings: Settings) -> Job:
    model, progress = source.model, source.executor.progress
    if (tokenizer := model.sidecar(TOKENIZER_NAME)) is None:
        raise InputError(f"{model.origin}: has no {TOKENIZER_NAME}. Put it beside the weights.")
    task = _task(model)
    progress.say(f"Task: {task.describe(source.signature)}")
    inputs = (TextInput(TOKENS, "ids", "int64"),)
    steps = TextPreprocessing(str(tokenizer.absolute()), inputs, 1, task.context_length, False, 0)
    passages = task.read_samples(data, steps, progress)
    split = split_samples(passages, settings.seed, float("inf"), progress)
    # Without shapes, since nothing is to be compiled for the passages' one length.
    return Job(source, settings, steps, task, task.label_free_score(), replace(split, shapes=()))


def _task(model: ModelFiles) -> LanguageModel:
    settings, file = model.settings("tokenizer_config.json"), model.sidecar(TEMPLATE_NAME)
    template = file.read_text(encoding="utf-8") if file else settings.get("chat_template")
    return LanguageModel(
        read_decoder_config(model.graph).context_length,
        template if isinstance(template, str) else None,
        {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)},
    )

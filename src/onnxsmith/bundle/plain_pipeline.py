"""The pipeline of a plain ONNX file, from the settings that lie in it or beside it."""

import weakref
from contextlib import ExitStack
from pathlib import Path

from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.model.embedded import with_embedded_settings
from onnxsmith.model.locate import onnx_file
from onnxsmith.model.signature import Runner, Signature
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.catalogue import task_by_settings
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.pipeline import Pipeline


def plain_pipeline(path: Path, signature: Signature, runner: Runner) -> Pipeline:
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        model = with_embedded_settings(onnx_file(path), folder)
        steps = choose_preprocessing(model, signature, ImageOptions(), None, data_needs_it=False)
        if steps is None:
            return AnyOutputs().pipeline(None)
        task = task_by_settings(model, signature, steps, runner)
        pipeline = task.pipeline(task.adapted(steps))
        if any(Path(file).is_relative_to(folder) for file in steps.files.values()):
            weakref.finalize(pipeline, stack.pop_all().close)  # it reads the unpacked tokenizer
        return pipeline

"""From a raw input to an answer: preprocess, run the model's graphs, postprocess."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxsmith.data.image_files import ImageSource
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Sample, counted_rows
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Feed, Outputs, Runner

if TYPE_CHECKING:
    from onnxsmith.tasks.base import Task
    from onnxsmith.tasks.language.replies import Reply

MAIN = "model"  # the name of the graph of a model that has only one
Graphs = Mapping[str, Runner]


@dataclass
class Pipeline:
    """This one runs a single graph once. A task that needs more returns a subclass."""

    task: "Task"
    steps: Preprocessing | None

    def run(self, graphs: Graphs, sample: Sample) -> tuple[Feed, Outputs]:
        [feed] = sample.feeds()
        with naming(sample):
            return feed, graphs[MAIN](None, feed)

    def postprocess(
        self,
        feed: Feed,
        outputs: Outputs,
        sample: Sample,
        repeats: int,
        min_score: float,
        raw: ImageSource | None,
    ) -> Outputs:
        """What `Task.answer` takes. Raises `InputError` if the model gave none."""
        with np.errstate(all="ignore"):
            reading = read_answer(self.task, feed, outputs, sample, repeats)
        if not self.task.keeps_raw_outputs and any(np.isnan(each).any() for each in reading):
            raise InputError(
                f"{sample.name}: the model answers it with NaN. Look for a missing value."
            )
        return self.task.postprocess(reading, min_score, self.steps, raw)

    def timed_call(self, graphs: Graphs, feed: Feed) -> None:
        """The work that `bench` counts as one call."""
        graphs[MAIN](None, feed)

    def generate(self, graphs: Graphs, prompt: object, **options: Any) -> "Reply":
        raise InputError("This is no language model. Use `run`.")


@contextmanager
def naming(sample: Sample) -> Iterator[None]:
    """Say which sample the model has refused."""
    try:
        yield
    except BundleError:
        raise
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def read_answer(
    task: "Task", feed: Feed, outputs: Outputs, sample: Sample | None, repeats: int
) -> Outputs:
    inputs = dict(zip(feed, counted_rows(list(feed.values()), sample, repeats), strict=True))
    return task.read(inputs, counted_rows(outputs, sample, repeats))

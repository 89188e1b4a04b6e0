"""A recording goes through the model window by window, so that memory stays flat."""

from collections.abc import Generator, Iterable, Iterator
from itertools import groupby

import numpy as np

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.inputs import Prepared
from onnxsmith.data.recordings import Recording, open_recording
from onnxsmith.data.samples import Sample, counted_rows
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.pipeline import Graphs, Pipeline, Result, RunAll

# It yields each feed, is sent the model's outputs for it, and returns what it has made of them.
Stream = Generator[Feed, Outputs, Result]


class AudioPipeline(Pipeline):
    """This one gives the mean of the windows' outputs, as suits classes and vectors."""

    steps: AudioPreprocessing

    def results(
        self,
        graphs: Graphs,
        run_all: RunAll,
        samples: Iterable[Sample],
        keeps_outputs: bool = False,
    ) -> Iterator[Result]:
        for is_sound, alike in groupby(samples, lambda sample: hasattr(sample, "raw")):
            if is_sound:
                yield from (self._streamed(sample, run_all) for sample in alike)
            else:
                yield from super().results(graphs, run_all, alike, keeps_outputs)

    def stream(self, sample: Sample) -> Stream:
        with open_recording(getattr(sample, "raw"), self.steps.rate) as recording:  # noqa: B009
            return (yield from self._listen(sample, recording))

    def _listen(self, sample: Sample, recording: Recording) -> Stream:
        mean: Outputs = []
        for window in self.steps.windows(recording):
            outputs = yield (feed := self.steps.feed_for(window))
            if mean and (self.task.keeps_raw_outputs or any(np.ndim(each) > 2 for each in outputs)):
                raise InputError(
                    f"{sample.name}: is longer than {self.steps.window / self.steps.rate:g} s, and "
                    "this model's outputs for several windows cannot be joined. Split it."
                )
            share = len(window) / (recording.position + len(window))
            mean = [a + share * (b - a) for a, b in zip(mean, outputs, strict=False)] or outputs
        prediction = self.postprocess(
            self._checked(sample, Prepared([feed]), [mean]), Prepared([feed])
        )
        return Result(sample, sample.name, prediction, counted_rows(mean, None, self.steps.batch))

    def _streamed(self, sample: Sample, run_all: RunAll) -> Result:
        stream = self.stream(sample)
        try:
            feed = next(stream)
            while True:
                [(_, outputs)] = run_all([feed])
                if isinstance(outputs, InputError):
                    raise InputError(f"{sample.name}: {outputs}")
                feed = stream.send(outputs)
        except StopIteration as end:
            result: Result = end.value
            return result
        except BundleError:
            raise
        except InputError as error:
            return Result(sample, sample.name, [], [], error)
        finally:
            stream.close()

"""Read a model's outputs as the words of a recording."""

from collections.abc import Generator, Iterable
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.recordings import Recording
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.audio_pipeline import AudioPipeline, Stream
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.pipeline import Pipeline, Result
from onnxsmith.tasks.predictions import Prediction
from onnxsmith.tasks.rows import softmax
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.speech import whisper
from onnxsmith.tasks.speech.ctc import Alphabet, read_letters
from onnxsmith.tasks.speech.scores import WordAccuracy, WordAgreement, error_rate, word_errors
from onnxsmith.tasks.speech.transcripts import Segment, Transcript, as_srt, clock_time
from onnxsmith.tasks.texts import WritesText, Written, text_in


class SpeechRecognition(WritesText, frozen=True, tag="speech-recognition"):
    alphabet: Alphabet | None = None  # a CTC model's, which has no `start_token`

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        steps = clues.steps
        return isinstance(steps, AudioPreprocessing) and bool(steps.decoding or _alphabet(clues))

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not cls.recognises(clues):
            raise InputError(
                f"{clues.model.origin}: is neither Whisper, nor a CTC model with its vocab.json "
                "and preprocessor_config.json. Put those beside it."
            )
        assert isinstance(clues.steps, AudioPreprocessing)
        if decoding := clues.steps.decoding:
            return cls(decoding.generation.decoder_start_token_id)
        return cls(None, _alphabet(clues))

    def describe(self, signature: Signature) -> str:
        how = f"CTC over {len(self.alphabet.letters)} tokens" if self.alphabet else "Whisper"
        return f"{self.name()}, {how}"

    def adapted(self, steps: Preprocessing) -> Preprocessing:
        return replace(steps, transcribes=True)

    def pipeline(self, steps: Preprocessing | None) -> Pipeline:
        return _SpeechPipeline(self, steps)

    @property
    def scored_outputs(self) -> tuple[int, ...] | None:
        return (self.alphabet.output,) if self.alphabet else None

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        if not self.alphabet:
            return super().read(feed, outputs)
        table = softmax(outputs[self.alphabet.output][0].astype(np.float32))
        tokens = table.argmax(axis=1)
        return list(Written.of(self.alphabet.text(tokens), tokens, table.max(axis=1)))

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        return [Transcript(text_in(readings))]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return dict(prediction[0].document())

    def subtitles(self, prediction: Outputs) -> str:
        return as_srt(prediction[0].segments or ())

    def lines(self, answer: dict[str, Any]) -> list[str]:
        timed = [f"{clock_time(e['start'])}  {e['text']}" for e in answer.get("segments", ())]
        return timed or super().lines(answer) or ["(no speech)"]

    def label_free_score(self) -> Score:
        return WordAgreement()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        return None if samples.labels_from_folders else WordAccuracy()

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return error_rate(list(map(word_errors, map(text_in, candidate), map(text_in, source))))

    def text_likeness(self, first: str, second: str) -> float:
        return max(0, 1 - error_rate([word_errors(second, first)]))

    def scores_phrase(self, score: str, source: float, candidate: float) -> str:
        return f"{score.removeprefix('1 - ')} {1 - source:.2%} to {1 - candidate:.2%}"


class _SpeechPipeline(AudioPipeline):
    task: SpeechRecognition

    def _listen(self, sample: Sample, recording: Recording) -> Stream:
        if alphabet := self.task.alphabet:
            transcript = yield from self._by_frames(sample, recording, alphabet)
        else:
            transcript = yield from whisper.transcribe(recording, self.steps)
        return Result(sample, sample.name, [transcript], [])

    def _by_frames(
        self, sample: Sample, recording: Recording, alphabet: Alphabet
    ) -> Generator[Feed, Outputs, Transcript]:
        segments: list[Segment] = []
        for window in self.steps.windows(recording):
            # On past the window's end, to one length: an engine's memory grows with each new one.
            heard = recording.peek(self.steps.window)
            outputs = yield (feed := self.steps.feed_for(heard))
            [reading] = self._checked(sample, Prepared([feed]), [outputs])
            tokens, length = (
                Written(*reading).tokens,
                self.steps.window if self.steps.pads else len(heard),
            )
            if len(window) < len(heard):
                tokens, length = tokens[: round(len(tokens) * len(window) / length)], len(window)
            segments += alphabet.segments(tokens, recording.seconds, length / recording.rate)
        text = " ".join(each.text for each in segments)
        return Transcript(
            text, recording.seconds, None, segments if self.steps.timestamps else None
        )


def _alphabet(clues: Clues) -> Alphabet | None:
    for index, output in clues.floats().items():
        if output.ndim == 3 and (letters := read_letters(clues.model, output.shape[2])):
            return Alphabet(index, letters)
    return None

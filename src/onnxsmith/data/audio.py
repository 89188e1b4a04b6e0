"""Samples from recordings: files, a folder, or a table of their names."""

import math
import tempfile
import wave
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.columns import Row
from onnxsmith.data.delimited import RowRules
from onnxsmith.data.folders import folder_labels
from onnxsmith.data.input_files import InputFile, table_files
from onnxsmith.data.recordings import open_recording, stated_seconds
from onnxsmith.data.samples import Sample
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed

_MOST_WINDOWS = 600  # that are cut from long recordings
_LONGEST_LABELLED = 600  # seconds; a search holds all of a sample's windows at once


@dataclass(frozen=True)
class AudioSample(InputFile):
    noun, suffixes = "a recording", AudioPreprocessing.suffixes

    def feeds(self) -> list[Feed]:
        return self.prepare().feeds


def folder_recordings(
    folder: Path, paths: list[Path], steps: AudioPreprocessing, rules: RowRules, scratch: Path
) -> Iterator[Sample]:
    labels = folder_labels(folder, paths) if folder.is_dir() else [None]
    samples = (AudioSample(path, label, steps) for path, label in zip(paths, labels, strict=True))
    return samples if rules.every_row else _in_windows(list(samples), steps, scratch)


def table_recordings(
    table: Path, rows: Iterable[Row], steps: AudioPreprocessing, rules: RowRules, scratch: Path
) -> Iterator[Sample]:
    samples = table_files(table, rows, AudioSample, steps, rules, scratch)
    if rules.every_row:
        return samples
    files = [each for each in samples if isinstance(each, AudioSample)]
    if all(each.label is None for each in files):
        return _in_windows(files, steps, scratch)
    for each in files:
        if stated_seconds(each.path) > _LONGEST_LABELLED:
            raise InputError(
                f"{each.name}: is longer than the {_LONGEST_LABELLED // 60} minutes that a "
                "labelled sample may be. Split it with its label, or give the recordings alone."
            )
    return iter(files)


def _in_windows(
    samples: list[AudioSample], steps: AudioPreprocessing, scratch: Path
) -> Iterator[Sample]:
    """A long recording gives evenly spaced windows, saved where worker processes can read them."""
    counts = [stated_seconds(each.path) * steps.rate / steps.window for each in samples]
    step = math.ceil(sum(count for count in counts if count > 1) / _MOST_WINDOWS)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for number, (sample, count) in enumerate(zip(samples, counts, strict=True)):
        if 0 < count <= 1:
            yield sample
            continue
        with open_recording(sample.path, steps.rate) as recording:
            for window in islice(steps.windows(recording), 0, None, step or 1):
                _save(path := folder / f"{number}-{recording.position}.wav", window, steps.rate)
                name = f"{sample.name}, from {recording.seconds:.0f} s"
                yield AudioSample(path, sample.label, steps, shown_as=name)


def _save(path: Path, samples: Array, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 4, rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * np.float64(2**31 - 1)).astype("<i4").tobytes())

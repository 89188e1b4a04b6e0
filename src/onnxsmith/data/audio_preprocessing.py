"""From a recording to a model's inputs, in windows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from onnxsmith.data.decoding import Decoding, DecodingOptions
from onnxsmith.data.image_settings import CONFIG_NAME, PROCESSOR_NAME
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.log_mel import LogMel
from onnxsmith.data.recordings import (
    AUDIO_SUFFIXES,
    LEAST_RATE,
    MOST_RATE,
    Recording,
    Sound,
    open_recording,
)
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME, whole_tokenizer
from onnxsmith.data.video import VIDEO_SUFFIXES
from onnxsmith.errors import InputError, UnimplementedError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Feed, Shapes, Signature

_WINDOW_SECONDS = 30
_SHORTEST_SECONDS = 0.05  # less than this may not fill a model's first frame
_PAUSE_SECONDS, _LOOKED_AT = 0.2, 0.25  # a window ends in the best such pause of its last quarter
_WAVEFORM, _LOG_MEL = "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"
_Size = Annotated[int, Meta(ge=1, le=4096)]


class AudioPreprocessing(Preprocessing, frozen=True, tag="audio"):
    input: str
    rate: int
    window: int  # the most samples in a feed
    pads: bool  # each feed is filled up to that with silence
    log_mel: LogMel | None = None  # None: the model takes the samples themselves
    normalizes: bool = False  # to a mean of 0 and a variance of 1
    mask: tuple[str, str] | None = None  # the name and the type of an input that hides the padding
    batch: int = 1
    transcribes: bool = False  # else a search scores only a recording's first window
    timestamps: bool = False
    tokenizer: str | None = None  # Whisper's, as is the next
    decoding: Decoding | None = None

    noun = "audio"
    takes_audio = True
    suffixes = (*AUDIO_SUFFIXES, *VIDEO_SUFFIXES)

    @property
    def files(self) -> dict[str, str]:
        return {TOKENIZER_NAME: self.tokenizer} if self.tokenizer else {}

    def with_files(self, files: dict[str, str]) -> Self:
        return replace(self, tokenizer=files.get(TOKENIZER_NAME))

    @property
    def encoding(self) -> object:
        return self.rate, self.log_mel, self.normalizes, self.decoding and self.decoding.generation

    def describe(self) -> str:
        form = f"{self.log_mel.bands} log-mel bands" if self.log_mel else "samples"
        words = f"mono at {self.rate:,} Hz, as {'normalised ' * self.normalizes}{form}"
        words += f", in windows of {self.window / self.rate:g} s"
        return f"{words}; {self.decoding.describe()}" if self.decoding else words

    def usual_shapes(self) -> Shapes:
        return self._shapes(self.window // 6)

    def largest_shapes(self) -> Shapes:
        return self._shapes(self.window)

    def _shapes(self, samples: int) -> Shapes:
        names = () if self.pads else (self.input, *(self.mask or ())[:1])
        return dict.fromkeys(names, (self.batch, samples))

    def warm_up(self) -> None:
        if self.tokenizer:
            self.text_of([])

    def text_of(self, tokens: list[int]) -> str:
        return str(whole_tokenizer(Path(self.tokenizer or "")).decode(tokens))

    def with_decoding(self, options: DecodingOptions) -> Self:
        own = self if options.timestamps is None else replace(self, timestamps=options.timestamps)
        if self.decoding is None:
            options.refuse_all_but(*["timestamps"] * self.transcribes)
            return own
        decoding = self.decoding.with_options(options)
        if options.prompt is not None:
            tokenizer, text = whole_tokenizer(Path(self.tokenizer or "")), options.prompt.strip()
            tokens = tokenizer.encode(f" {text}" * bool(text), add_special_tokens=False).ids
            # A special token in the text would command the decoder.
            end = decoding.generation.eos_token_id[0]
            decoding = replace(decoding, context=tuple(each for each in tokens if each < end))
        return replace(own, decoding=decoding)

    def feed(self, *raw: Any, **_: Any) -> Feed:
        return self.prepare(*raw).feeds[0]

    def prepare(self, *raw: Sound) -> Prepared:
        """All its feeds at once, as a search needs them. A pipeline takes them one by one."""
        with open_recording(raw[0], self.rate) as recording:
            windows = self.windows(recording)
            return Prepared(
                list(map(self.feed_for, windows if self.transcribes else [next(windows)]))
            )

    def windows(self, recording: Recording) -> Iterator[Array]:
        """For speech each ends where it is quietest, so that a word is seldom cut in two."""
        while len(samples := recording.peek(self.window + 1)):
            if len(samples) > self.window:
                samples = samples[: self._quietest(samples[:-1]) if self.transcribes else -1]
            yield samples
            recording.skip(len(samples))

    def feed_for(self, samples: Array) -> Feed:
        """Of one window."""
        length = self.window if self.pads else max(len(samples), int(_SHORTEST_SECONDS * self.rate))
        if self.normalizes:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        if self.log_mel:
            rows = {self.input: self.log_mel(samples, length, self.rate)}
        else:
            rows = {self.input: np.pad(samples, (0, length - len(samples)))}
        if self.mask:
            real = len(samples) if self.pads else length
            rows[self.mask[0]] = (np.arange(length) < real).astype(self.mask[1])
        feed = {name: np.stack([row] * self.batch) for name, row in rows.items()}
        return feed | self.decoding.feed(self.timestamps) if self.decoding else feed

    def _quietest(self, samples: Array) -> int:
        last = samples[-max(2, int(_LOOKED_AT * len(samples))) :]
        span = max(1, min(int(_PAUSE_SECONDS * self.rate), len(last) // 2))
        energy = np.cumsum(np.square(last, dtype=float))
        return len(samples) - len(last) + int(np.argmin(energy[span:] - energy[:-span])) + span // 2


class _Extractor(Struct):
    """transformers' settings, with its defaults."""

    sampling_rate: Annotated[int, Meta(ge=LEAST_RATE, le=MOST_RATE)]
    feature_extractor_type: str | None = None
    feature_size: _Size = 1
    do_normalize: bool | None = None
    n_fft: _Size = 400
    hop_length: _Size = 160
    chunk_length: Annotated[int, Meta(ge=1, le=600)] = _WINDOW_SECONDS


def audio_preprocessing(
    model: ModelFiles, signature: Signature, decoding: Decoding | None
) -> AudioPreprocessing | None:
    """None unless its files have the settings of a feature extractor for sound."""
    inner = model.settings(PROCESSOR_NAME).get("feature_extractor")
    settings = inner if isinstance(inner, dict) else model.settings(CONFIG_NAME)
    floats = [spec for spec in signature.inputs if spec.type == "tensor(float)"]
    masks = [spec for spec in signature.inputs if "mask" in spec.name and spec not in floats]
    if (
        "sampling_rate" not in settings
        or len(floats) != 1
        or len(signature.inputs) > 1 + len(masks)
    ):
        return None
    try:
        own, [spec] = msgspec.convert(settings, _Extractor), floats
    except msgspec.ValidationError as error:
        raise InputError(f"{model.origin}: its {CONFIG_NAME} is not valid ({error}).") from error
    kind = own.feature_extractor_type or (_WAVEFORM if own.feature_size == 1 else "an unnamed one")
    if (kind, len(spec.shape), len(masks)) not in (
        (_WAVEFORM, 2, 0),
        (_WAVEFORM, 2, 1),
        (_LOG_MEL, 3, 0),
    ):
        raise UnimplementedError(
            f"{model.origin}: its feature extractor is {kind}, and onnxsmith implements only those "
            "of wav2vec2 and of Whisper. Give arrays that you have prepared."
        )
    is_mel, tokenizer = kind == _LOG_MEL, decoding and model.sidecar(TOKENIZER_NAME)
    fixed = own.chunk_length * own.sampling_rate if is_mel else spec.fixed_size(1)
    return AudioPreprocessing(
        input=spec.name,
        rate=own.sampling_rate,
        window=fixed or _WINDOW_SECONDS * own.sampling_rate,
        pads=bool(fixed),
        log_mel=LogMel(own.feature_size, own.n_fft, own.hop_length) if is_mel else None,
        normalizes=not is_mel and own.do_normalize is not False,
        mask=(masks[0].name, str(masks[0].dtype)) if masks else None,
        batch=spec.fixed_size(0) or 1,
        transcribes=bool(decoding),
        tokenizer=str(tokenizer.absolute()) if tokenizer else None,
        decoding=decoding,
    )

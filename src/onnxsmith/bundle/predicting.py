"""The methods of a session that go from raw inputs to answers."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array

if TYPE_CHECKING:  # a plain file's start would wait for these imports
    from onnxsmith.data.decoding import DecodingOptions
    from onnxsmith.data.samples import Sample
    from onnxsmith.tasks.pipeline import Pipeline, Result

USUAL_MIN_SCORE = 0.4


class PredictionMethods:
    if TYPE_CHECKING:

        @property
        def pipeline(self) -> Pipeline: ...

        @property
        def text_tower(self) -> Self | None: ...

        def results(self, pipeline: Pipeline, samples: Iterable[Sample]) -> Iterator[Result]: ...

        def answer(self, result: Result) -> dict[str, Any]: ...

    def predict(
        self,
        inputs: Any,
        *,
        min_score: float = USUAL_MIN_SCORE,
        bgr: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
        language: str | None = None,
        translate: bool | None = None,
        timestamps: bool | None = None,
        beams: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Any:
        """The answer to one input, or a list of answers to several, as `run --json` has them.

        Args:
            inputs: A text, or a pair as a tuple of two. An image as a path, a file's bytes, a
                Pillow image, or a uint8 array of height, width and channels. A recording as a
                path, a file's bytes, an array of samples at the model's rate, or a dict of an
                "array" and its "sampling_rate". Or any iterable of these.
            min_score: Leaves out a detector's weaker boxes.
            bgr: The arrays have blue first, as OpenCV reads them.
            prompt_name: One of the model's prompts, in place of its default.
            prompt: A text to put before each input. For Whisper, one that the speech follows on.
            language: Whisper's, as a code or an English name, or "auto" to detect it.
            translate: Whisper writes English, whatever is spoken.
            timestamps: A transcript gets its `segments`, with their times.
            beams: How many texts an encoder-decoder follows at once; 1 is greedy.
            max_tokens: The most that it writes, for a text or for one window of a recording.
            temperature: Above 0, it draws its tokens by chance.

        Raises:
            InputError: For the first input that cannot be answered, which it names.
        """
        from onnxsmith.data.decoding import DecodingOptions

        decoding, is_one = DecodingOptions.among(locals()), self._is_one(inputs)
        inputs = [inputs] if is_one else inputs
        found = self._predictions(inputs, min_score, bgr, prompt_name, decoding)
        answers = [session.answer(result) for session, result in found]
        return answers[0] if is_one else answers

    def encode(
        self,
        inputs: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        bgr: bool = False,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        convert_to_numpy: Literal[True] = True,
    ) -> Array:
        """An embedding model's vectors, as `SentenceTransformer.encode` gives them.

        Args:
            inputs: As for `predict`. One gives a vector, and several a row for each.
            prompt_name: One of the model's prompts, in place of its default.
            prompt: A text to put before each input, in place of any other.
            normalize_embeddings: Gives each vector the length 1, even if the model does not.
            truncate_dim: Keeps only the first so many values, before any such normalizing.
            bgr: As for `predict`.
            batch_size: Has no effect, since the session measures the size that pays.
            show_progress_bar: Has no effect.
            convert_to_numpy: Is always so.
        """
        from onnxsmith.data.decoding import DecodingOptions
        from onnxsmith.tasks.embedding.sentence_modules import Normalize

        self._require("encode", "gives_vectors", "embedding")
        if truncate_dim is not None and truncate_dim < 1:
            raise InputError(f"truncate_dim is {truncate_dim}. Give 1 or more.")
        inputs = [inputs] if (is_one := self._is_one(inputs)) else inputs
        found = self._predictions(inputs, 0, bgr, prompt_name, DecodingOptions(prompt=prompt))
        rows = (result.prediction[0][0, :truncate_dim] for _, result in found)
        if normalize_embeddings:
            rows = (Normalize()(row[np.newaxis])[0] for row in rows)
        if (first := next(rows, None)) is None:
            return np.empty((0, 0), np.float32)
        count = len(inputs) if isinstance(inputs, Sized) else -1
        vectors = np.fromiter(chain([first], rows), (np.float32, first.shape), count)
        return np.asarray(vectors[0] if is_one else vectors)

    def rank(
        self,
        query: Any,
        documents: Iterable[Any],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, the best first, as `CrossEncoder.rank` has it.

        An embedding model ranks by cosine, with its prompts for queries and documents.

        Args:
            query: A text. For an embedding model, anything that `encode` takes.
            documents: Likewise.
            top_k: Keeps only the best so many.
            return_documents: Adds each document as its `text`.
            batch_size: As for `encode`.
            show_progress_bar: As for `encode`.
        """
        if top_k is not None and top_k < 0:
            raise InputError(f"top_k is {top_k}. Give 0 or more.")
        if self._is_one(documents) and not isinstance(documents, tuple):
            raise InputError("The documents are one input. Give a list.")
        documents = list(documents)
        if self.pipeline.task.gives_vectors:
            scores = self._cosines(query, documents)
        else:
            self._require("rank", "ranks_pairs", "reranking")
            scores = [each["score"] for each in self.predict([(query, own) for own in documents])]
        return [
            {"corpus_id": at, "score": scores[at]}
            | ({"text": documents[at]} if return_documents else {})
            for at in sorted(range(len(scores)), key=lambda at: -scores[at])[:top_k]
        ]

    def _cosines(self, query: Any, documents: list[Any]) -> list[float]:
        steps = self._takes_raw_inputs().steps
        prompts = (getattr(own, "prompt", None) for own in steps.for_retrieval()) if steps else ()
        first, second = (
            self.encode(inputs, prompt=prompt, normalize_embeddings=True)
            for inputs, prompt in zip(([query], documents), prompts, strict=True)
        )
        return list((second @ first[0]).tolist()) if documents else []

    def _is_one(self, inputs: Any) -> bool:
        from onnxsmith.data.given_inputs import is_one_input

        return is_one_input(inputs, self._takes_raw_inputs().task.takes_pairs)

    def _takes_raw_inputs(self) -> "Pipeline":
        if (pipeline := self.pipeline).steps is None:
            raise InputError(
                "The model has no preprocessing for text, images or audio. Give tensors to `run`, "
                "or optimize it with samples of its raw inputs."
            )
        return pipeline

    def _require(self, method: str, ability: str, task: str) -> None:
        if not getattr(own := self._takes_raw_inputs().task, ability):
            raise InputError(
                f"`{method}` is for the task {task}, and this model's is {own.name()}. Use "
                f"`predict`, or optimize it with --task {task}."
            )

    def _predictions(
        self,
        inputs: Iterable[Any],
        min_score: float,
        bgr: bool,
        prompt_name: str | None,
        decoding: "DecodingOptions",
    ) -> Iterator[tuple["PredictionMethods", "Result"]]:
        from onnxsmith.data.given_inputs import as_sample, is_text

        takes_images = bool(self.pipeline.steps and self.pipeline.steps.takes_images)

        def tower(numbered: tuple[int, Any]) -> "PredictionMethods":
            return (self.text_tower if takes_images and is_text(numbered[1]) else None) or self

        for session, numbered in groupby(enumerate(inputs), tower):
            pipeline = session._takes_raw_inputs().with_options(min_score, prompt_name, decoding)
            steps = pipeline.steps
            assert steps is not None
            samples = (as_sample(given, f"Input {at}", steps, bgr) for at, given in numbered)
            for result in session.results(pipeline, samples):
                if result.error:
                    raise result.error
                yield session, result

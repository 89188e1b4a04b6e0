"""Pool an embedding model's outputs into vectors, as sentence-transformers does."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any, Self, get_args

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import SENTENCE_CONFIG_NAME
from onnxsmith.data.texts import Text, texts_of
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.display import SHOWN_LINES, Difference, Shown, glimpse, shortened
from onnxsmith.tasks.embedding.recognition import (
    TOKEN_OUTPUTS,
    has_class_token,
    looks_like_embedding,
    vector_names,
    vector_outputs,
)
from onnxsmith.tasks.embedding.scores import (
    Cosine,
    RetrievalNdcg,
    Spearman,
    cosine_distances,
    cosines,
    pair_score,
    unit_vectors,
)
from onnxsmith.tasks.embedding.sentence_modules import (
    Layer,
    Pooling,
    SentenceModules,
    has_modules,
    module_files,
    read_modules,
)
from onnxsmith.tasks.heads import Head
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.ranking import grade_of
from onnxsmith.tasks.rows import as_rows, mean_or_zero, paired_rows
from onnxsmith.tasks.scores import Score

POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
_NEIGHBOURS = 10
_MAX_NEIGHBOUR_POOL = 2000


class Embedding(OneOutputTask, frozen=True, tag="embedding"):
    pooling: Pooling | None  # None where the model returns one vector a row
    mask_input: str | None = None
    more_poolings: tuple[Pooling, ...] = ()  # joined to the first, end to end
    layers: tuple[Layer, ...] = ()  # after the pooling
    dimensions: int | None = None  # that are kept, from the first
    prompt_tokens: int | None = None  # that the pooling leaves out; None if it pools prompts too

    joins_pairs = takes_pairs = False
    gives_vectors = True
    not_interchangeable = "one model's vectors cannot be compared with another's"
    distance_name = "1 minus the cosine between the two vectors"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return bool(clues.flags.pooling) or looks_like_embedding(clues)

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        outputs = vector_outputs(clues)
        if clues.flags.pooling:
            outputs = {index: output for index, output in outputs.items() if output.ndim == 3}
        if not outputs:
            each = "token" if clues.flags.pooling else "sample or token"
            raise clues.unfit("embedding", f"a vector for each {each}")
        index = clues.choose((*vector_names(clues), *TOKEN_OUTPUTS), outputs)
        dimensions = clues.model.settings(SENTENCE_CONFIG_NAME).get("truncate_dim")
        if outputs[index].ndim != 3:  # the graph has pooled already, and holds any further layers
            return cls(index, None, dimensions=dimensions)
        name = clues.signature.outputs[index].name
        if name.lower() in CLASS_OUTPUTS and not clues.flags.pooling:
            raise InputError(
                f"{clues.model.origin}: its output {name!r} has a score for each token and class, "
                "and no vectors. Give `optimize` the PyTorch weights, or export the encoder "
                "without its head; --pooling pools the scores anyway."
            )
        modules = SentenceModules(("cls" if has_class_token(clues) else "mean",))
        if has_modules(clues.model):
            modules = read_modules(clues.model)
        pooling, *more = (clues.flags.pooling,) if clues.flags.pooling else modules.poolings
        skipped = None if modules.pools_prompt else 0
        task = cls(
            index, pooling, clues.mask_input, tuple(more), modules.layers, dimensions, skipped
        )
        try:
            task.read({}, clues.answers[0])
        except ValueError as error:
            raise InputError(
                f"{clues.model.origin}: its layers after the pooling do not fit the vectors of "
                f"{name!r}. Leave out --pooling, or check its modules."
            ) from error
        return task

    def describe(self, signature: Signature) -> str:
        poolings = " and ".join(filter(None, (self.pooling, *self.more_poolings)))
        steps = [
            f"{poolings} pooling of " * bool(poolings) + repr(signature.outputs[self.output].name)
        ]
        steps += [type(layer).__name__ for layer in self.layers]
        steps += [f"the first {self.dimensions} values"] * bool(self.dimensions)
        return f"embedding ({', then '.join(steps)})"

    def after(self, steps: Preprocessing | None) -> Self:
        if steps is None or self.prompt_tokens is None:
            return self
        return replace(self, prompt_tokens=steps.prompt_tokens)

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        output = np.asarray(outputs[self.output], np.float32)
        vectors = self._pooled(feed, output) if self.pooling else as_rows(output)
        for layer in self.layers:
            vectors = layer(vectors)
        return [vectors[:, : self.dimensions]]

    def _pooled(self, feed: Feed, output: Array) -> Array:
        poolings = (self.pooling, *self.more_poolings)
        if not output.size:
            return np.zeros((len(output), len(poolings) * output.shape[-1]), np.float32)
        mask = feed.get(self.mask_input or "")
        is_masked = mask is not None and mask.shape == output.shape[:2] and not mask.all()
        rows = []
        for place, tokens in enumerate(output):
            if is_masked and (real := np.asarray(mask)[place] != 0).any():
                tokens = tokens[real]
            skipped = min(self.prompt_tokens or 0, len(tokens) - 1)
            rows.append(np.concatenate([_pool(how, tokens, skipped) for how in poolings]))
        return np.array(rows)

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return mean_or_zero(cosine_distances(*paired_rows(source, candidate, np.zeros_like)))

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        [vectors] = prediction
        return {"embedding": (vectors[0] if len(vectors) == 1 else vectors).tolist()}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        if is_text and self.pooling:  # token vectors mean little without their tokens
            outputs = {name: outputs[name] for at, name in enumerate(outputs) if at != self.output}
        if self.pooling or self.dimensions:
            outputs.setdefault("embeddings", prediction[0])
        return outputs

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return self.distance(source, candidate)  # 1 - cosine is a square already

    def lines(self, answer: dict[str, Any]) -> list[str]:
        return [glimpse("embedding", np.array(answer["embedding"]))]

    def python_use(self, signature: Signature, steps: Preprocessing | None) -> str:
        if steps and steps.takes_text:
            return 'vectors = session.encode(["Hello there.", "Goodbye."])'
        return super().python_use(signature, steps)

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        if samples.kind != "text pairs":
            return super().arranged(samples, progress)
        return samples.select([s.with_retrieval_prompts() for s in samples if isinstance(s, Text)])

    def head(self, answer: Outputs) -> Head | None:
        width = np.shape(answer[self.output])[-1]
        poolings = (self.pooling or "cls", *self.more_poolings)
        files = module_files(
            SentenceModules(poolings, self.prompt_tokens is None, self.layers), width
        )
        if self.dimensions:
            files[SENTENCE_CONFIG_NAME] = json.dumps({"truncate_dim": self.dimensions}).encode()
        names, config = (
            {self.output: "last_hidden_state"},
            {"hidden_size": width, "num_attention_heads": 1},
        )
        return Head("BertModel", names, config, files, self.pooling is None, takes_prompts=True)

    def label_free_score(self) -> Score:
        return Cosine()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        if samples.kind != "text pairs":
            return None
        is_retrieval = isinstance(first := samples.items[0], Text) and first.has_query
        for sample in samples:
            (grade_of if is_retrieval else pair_score)(sample)
        return RetrievalNdcg() if is_retrieval else Spearman()

    def shows_neighbours(self, samples: Samples) -> bool:
        return samples.kind != "text pairs"

    def show_answers(self, difference: Difference) -> list[Shown]:
        """A vector says nothing to a reader; what it is near to does."""
        if not self.shows_neighbours(difference.samples):
            pairs = (
                cosines(first[:1], second[:1])[0] for [first], [second] in difference.predictions
            )
            return [Shown([("cosine of the pair", f"{cosine:.4f}")]) for cosine in pairs]
        sides = zip(difference.first_feeds, difference.all_predictions, strict=True)
        return [_nearest(own[:1], everyone, difference) for [own], everyone in sides]

    def remarks(self, source: Predictions, candidate: Predictions) -> dict[str, float]:
        first, second = (islice(side, _MAX_NEIGHBOUR_POOL) for side in (source, candidate))
        expected, actual = (
            unit_vectors(side[:_MAX_NEIGHBOUR_POOL])
            for side in paired_rows(first, second, np.zeros_like)
        )
        remarks = {"mean cosine": 1 - mean_or_zero(cosine_distances(expected, actual))}
        # A text that comes twice would be its own neighbour.
        distinct = np.unique(expected, axis=0, return_index=True)[1]
        if (count := min(_NEIGHBOURS, len(distinct) // 4)) > 0:
            wanted, found = (_neighbours(side[distinct], count) for side in (expected, actual))
            kept = (wanted[:, :, np.newaxis] == found[:, np.newaxis, :]).any(axis=2)
            remarks[f"neighbour recall@{count}"] = float(kept.mean())
        return remarks


def _pool(how: Pooling | None, tokens: Array, skipped: int) -> Any:
    kept = tokens[skipped:]
    match how:
        case "cls" | "last":
            return kept[0 if how == "cls" else -1]
        case "max":
            return kept.max(axis=0)
        case "mean-sqrt":
            return kept.sum(axis=0) / len(kept) ** 0.5
        case "weighted-mean":
            return np.average(kept, 0, np.arange(skipped, len(tokens), dtype=np.float32) + 1)
    return kept.sum(axis=0) / len(kept)  # quicker than `mean`


def _neighbours(vectors: Array, count: int) -> Array:
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argpartition(-similarity, count, axis=1)[:, :count]


def _nearest(vector: Array, everyone: Predictions, difference: Difference) -> Shown:
    pool = np.concatenate([each[0][0][:1] for each in islice(everyone, _MAX_NEIGHBOUR_POOL)])
    near = cosines(np.broadcast_to(vector, pool.shape), pool)
    nearest = (at for at in np.argsort(-near, kind="stable") if at != difference.place)
    lines = []
    for at in islice(nearest, SHOWN_LINES):
        other = difference.samples.items[at]
        what = shortened(texts[0]) if (texts := texts_of(other)) else difference.name_of(other)
        lines.append((what, f"{near[at]:.3f}"))
    return Shown(lines)

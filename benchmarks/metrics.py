"""Scores for `--metric`, and the tables that they are read from."""

import csv
import json
from functools import cache

import numpy as np

_TAGS = ("O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC")
_WITHIN_A_WORD = "-"


def average_precision(outputs, labels):
    """Of all pairs in one ranking, since a metric is not told which query a pair has."""
    relevant = labels[np.argsort(-outputs[0].ravel(), kind="stable")]
    precisions = np.cumsum(relevant) / np.arange(1, len(relevant) + 1)
    return precisions @ relevant / max(relevant.sum(), 1)


def entity_f1(outputs, labels):
    """A word has the tag of its first token. The data has no MISC, so that counts as O."""
    found = (logits.argmax(axis=-1).astype(np.uint8).tobytes() for logits in outputs[0])
    right, predicted, wanted = np.sum(list(map(_entity_counts, found, labels.tolist())), axis=0)
    return 2 * right / max(predicted + wanted, 1)


@cache
def _entity_counts(classes, label):
    pairs = zip(classes, label.split(), strict=True)
    words = [(_TAGS[number], tag) for number, tag in pairs if tag != _WITHIN_A_WORD]
    predicted, wanted = map(_entities, zip(*words, strict=True))
    return len(predicted & wanted), len(predicted), len(wanted)


def _entities(tags):
    spans = []
    for place, tag in enumerate(tags):
        edge, _, kind = tag.partition("-")
        if edge == "I" and spans and spans[-1][1:] == (place, kind):
            spans[-1] = (spans[-1][0], place + 1, kind)
        elif kind not in ("", "MISC"):
            spans.append((place, place + 1, kind))
    return set(spans)


def write_tagged_texts(source, checkpoint, target):
    """Each sentence with a tag for each of its tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer
    with target.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for line in map(json.loads, source.read_text(encoding="utf-8").splitlines()):
            words = tokenizer.encode(line["tokens"], is_pretokenized=True).word_ids
            tags = (
                _WITHIN_A_WORD if word in (None, before) else line["ner_tags"][word]
                for before, word in zip([None, *words], words, strict=False)
            )
            table.writerow([" ".join(line["tokens"]), " ".join(tags)])

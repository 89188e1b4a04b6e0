"""The file in which a user labels the unlabelled samples whose class has changed."""

import csv
import hashlib
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from onnxsmith.data.delimited import column_named, read_lines
from onnxsmith.data.samples import Sample, Samples, feed_digest
from onnxsmith.data.texts import texts_of
from onnxsmith.errors import InputError
from onnxsmith.files import write_whole
from onnxsmith.model.signature import Feed
from onnxsmith.search.job import Job
from onnxsmith.tasks.class_labels import plain_name
from onnxsmith.tasks.predictions import Predictions

_KEY, _LABEL = "key", "label"
_COLUMNS = (_KEY, "input", "one answer", "other answer", _LABEL)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LONGEST_CELL = 32_000  # that a spreadsheet keeps


@dataclass(frozen=True)
class _Relabelled:
    """Its label is a class's number, or None."""

    sample: Sample
    label: int | None

    @property
    def name(self) -> str:
        return self.sample.name

    def feeds(self) -> list[Feed]:
        return self.sample.feeds()


def check_label_file(path: Path, has_samples: bool) -> None:
    """Before the search, so that a mistake in it costs no time."""
    if not has_samples:
        raise InputError("--to-label lists samples of --unlabelled. Give those too.")
    if path.suffix.lower() != ".csv" or path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"{path}: give --to-label a file that ends in .csv, in a folder that exists."
        )
    _read(path)


def with_given_labels(samples: Samples, job: Job) -> Samples:
    """Only for scoring. Any labels that they came with are dropped."""
    given: dict[str, int | None] = {}
    if path := job.settings.to_label:
        if not job.score or not job.score.numbering or not job.reader.class_scores:
            raise InputError(
                "--to-label is for a classifier that is scored by labels. Leave it out."
            )
        names = _class_names(job)
        numbers = {str(number): number for number in range(len(names))}
        numbers |= {plain_name(name): number for number, name in enumerate(names)}
        numbers |= {plain_name(label): number for label, number in job.score.numbering.items()}
        for where, key, label in _read(path)[1]:
            if label and (number := numbers.get(plain_name(label))) is None:
                raise InputError(
                    f"{where}: the label {label[:40]!r} is none of the model's classes. Give one "
                    f"such as {names[0]!r}, or leave it empty."
                )
            if label and given.setdefault(key, number) != number:
                raise InputError(f"{where}: an earlier row gives this sample another label.")
        if strays := given and given.keys() - set(map(_key, job.split.unlabelled)):
            job.source.executor.progress.warn(
                f"{path}: {len(strays):,} labelled rows match no sample, as those are prepared now."
            )
    return samples.select([_Relabelled(s, given.get(_key(s)) if given else None) for s in samples])


def offer_changed_samples(path: Path, job: Job, sides: tuple[Predictions, Predictions]) -> int:
    """Add those that it does not list yet, and keep all its rows. Returns how many are new."""
    (rows, entries), names, new = _read(path), _class_names(job), 0
    listed = {key for _, key, _ in entries}
    spelled = ([plain_name(name) for name in row] for row in rows)
    header = next(row for row in spelled if _KEY in row)
    for [[first]], [[second]], sample in zip(*sides, job.split.unlabelled, strict=False):
        classes = {int(table[0].argmax()) for table in (first, second)} if len(first) == 1 else ()
        if len(classes) == 2 and (key := _key(sample)) not in listed:
            # In the classes' order, so that nobody is drawn to the source's answer.
            cells = (
                key,
                " | ".join(texts_of(sample)) or sample.name,
                *(names[n] for n in sorted(classes)),
            )
            own = dict(zip(_COLUMNS, cells, strict=False))
            rows.append([own.get(name, "")[:_LONGEST_CELL] for name in header])
            new += 1
    if new or not path.exists():
        csv.writer(text := io.StringIO()).writerows(map(_as_text, row) for row in rows)
        write_whole(path, text.getvalue().encode("utf-8-sig", errors="replace"))
    return new


def _read(path: Path) -> tuple[list[list[str]], list[tuple[str, str, str]]]:
    """Its rows, with any titles above the header; and each entry's place, key and label."""
    lines = (
        [line for line in read_lines(path, _known)[1] if not line.is_blank] if path.exists() else []
    )
    titles = takewhile(lambda line: _KEY not in map(plain_name, line.fields), lines)
    # The file is written with commas, so a line that names another separator must go.
    rows = [line.fields for line in lines if not line.fields[0].lower().startswith("sep=")]
    if (count := len(list(titles))) < len(lines):  # as a spreadsheet's user may put above it
        lines = lines[count:]
    if not lines:
        return [list(_COLUMNS)], []
    header = lines[0].fields
    places = [column_named(name, header, path) or 0 for name in (_KEY, _LABEL)]

    def entries() -> Iterator[tuple[str, str, str]]:
        for line in lines[1:]:
            if len(line.filled) > len(header):
                raise InputError(
                    f"{line.where}: has more cells than the header. Save it as CSV again."
                )
            key, label = ([*line.fields, *[""] * len(header)][at].strip() for at in places)
            yield line.where, key.lower(), label.removeprefix("'")

    return rows, list(entries())


def _known(fields: list[str]) -> int:
    return sum(plain_name(field) in _COLUMNS for field in fields)


def _key(sample: Sample) -> str:
    """It starts with a letter, or a spreadsheet could take it for a number."""
    return "s" + hashlib.sha256(b"".join(map(feed_digest, sample.feeds()))).hexdigest()[:12]


def _class_names(job: Job) -> list[str]:
    """The model's own, or else those of --data. One that two classes share gets its number."""
    assert job.score and job.score.numbering
    written = {number: label for label, number in job.score.numbering.items()}
    numbers = range(job.task.class_count or 0)
    own = [job.task.class_name(number) for number in numbers]
    names = own if own != list(map(str, numbers)) else [written.get(n, str(n)) for n in numbers]
    counts = Counter(map(plain_name, names))
    return [name + f" ({n})" * (counts[plain_name(name)] > 1) for n, name in enumerate(names)]


def _as_text(cell: str) -> str:
    return "'" * cell.lstrip(" ").startswith(_FORMULA_STARTS) + cell

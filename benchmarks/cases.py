"""The benchmark's models and data, and a run of `onnxsmith optimize` as a user would start it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.progress import Progress
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.search.job import Settings
from onnxsmith.search.source import open_source
from onnxsmith.workflows.export import as_onnx, find_model
from onnxsmith.workflows.options import data_options
from onnxsmith.workflows.preparation import prepare_job

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build/benchmarks"
DATA = Path(os.environ.get("ONNXSMITH_TEST_DATA", ROOT.parent / "shared")) / "data"
IMAGES, BOXES = DATA / "imagenet/labels.csv", DATA / "coco/instances.json"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BUDGET = Budget.parse("1%")
os.environ["ONNXSMITH_CACHE"] = str(RESULTS / "cache")  # not the user's own


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    data: Path
    calls_a_round: int
    minutes: int = 10  # that a search may take, ours or a peer's
    is_pytorch: bool = True
    image_size: int | None = None
    checkpoint: str | None = None  # of a text model, for CTranslate2

    @property
    def folder(self):
        (RESULTS / self.name).mkdir(parents=True, exist_ok=True)
        return RESULTS / self.name

    @property
    def onnx(self):
        """Exported once, so that everyone starts from the same file."""
        if not self.is_pytorch:
            return self.model
        if not (path := self.folder / f"{self.name}.onnx").exists():
            onnxsmith.export(self.model, path, image_size=self.image_size)
        return str(path)


def text_case(name, checkpoint, data, calls_a_round, **fields):
    fields = {"model": f"hf:{checkpoint}", "checkpoint": checkpoint, **fields}
    return Case(name, data=DATA / data, calls_a_round=calls_a_round, **fields)


MINILM = {"model": "hf:Xenova/all-MiniLM-L6-v2", "is_pytorch": False}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FEMTO = str(DATA.parent / "models/deimv2_femto.onnx")
CASES = {
    case.name: case
    for case in (
        text_case(
            "minilm", "sentence-transformers/all-MiniLM-L6-v2", "stsb/dev.tsv", 100, **MINILM
        ),
        text_case("distilbert", DISTILBERT, "sst2/dev.tsv", 30),
        text_case("reranker", RERANKER, "rerank/dev.tsv", 40),
        text_case("bert-ner", "dslim/bert-base-NER", "ner/dev.jsonl", 20),
        text_case("mpnet", "sentence-transformers/all-mpnet-base-v2", "stsb/dev.tsv", 20),
        Case("resnet-50", "hf:microsoft/resnet-50", IMAGES, 8),
        Case("resnet-18", "hf:timm/resnet18.a1_in1k", IMAGES, 20),
        Case("mobilenet-v3", "hf:timm/mobilenetv3_large_100.ra_in1k", IMAGES, 30),
        Case("dinov2", "hf:facebook/dinov2-small", IMAGES, 4),
        Case("deimv2-femto", FEMTO, BOXES, 10, is_pytorch=False),
        Case("vit", "hf:google/vit-base-patch16-224", IMAGES, 2, minutes=20),
        Case("detr", "hf:facebook/detr-resnet-50", BOXES, 1, minutes=20, image_size=640),
    )
}


def parse_arguments(parser):
    """The chosen cases, and the parser's own arguments."""
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"no such model: {', '.join(unknown)}")
    return [CASES[name] for name in arguments.models or CASES], arguments


@contextmanager
def open_job(case, data=None):
    """The source, the task, the score and the split, just as `optimize` arrives at them."""
    with open_executor(Clock(3600), Progress()) as executor:
        model = as_onnx(find_model(case.onnx, ExportOptions(), executor), ExportOptions(), executor)
        source = open_source(model, None, executor)
        job = prepare_job(source, data or case.data, Settings(BUDGET), data_options())
        source.process.unload()
        yield job


def some_samples(data, folder, is_kept):
    """A copy of the data with the rows, queries or images whose numbers are kept."""
    path = shutil.copytree(data.parent, folder / data.parent.name) / data.name
    if data.suffix == ".json":
        document = json.loads(data.read_text(encoding="utf-8"))
        images = [image for number, image in enumerate(document["images"]) if is_kept(number)]
        kept = {image["id"] for image in images}
        boxes = [box for box in document["annotations"] if box["image_id"] in kept]
        text = json.dumps({**document, "images": images, "annotations": boxes})
    else:
        rows = data.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        header = [] if data.suffix == ".jsonl" else [rows.pop(0)]
        is_by_query = header[:1] and header[0].startswith("query")
        keys = [row.split("\t")[0] if is_by_query else at for at, row in enumerate(rows)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        kept = (row for row, key in zip(rows, keys, strict=True) if is_kept(numbers[key]))
        text = "\n".join([*header, *kept])
    path.chmod(0o600)
    path.write_text(text, encoding="utf-8")
    return path


def optimize(model, data, bundle, *flags):
    """The summary, the seconds, and the peak of the memory of all its processes together."""
    command = [sys.executable, "-m", "onnxsmith", "optimize", model, "--json"]
    command += ["--data", data, "-o", bundle, *flags]
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {"ONNXSMITH_CACHE": empty_cache}
        process = psutil.Popen(command, stdout=output, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return json.load(output), time.monotonic() - started, peak


def with_interval(drop):
    return f"{drop.value:.2%} ({drop.low:.2%} to {drop.high:.2%})" if drop else "none"


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)

"""`manifest.json`: what a bundle holds, and the evidence for it."""

from pathlib import Path, PureWindowsPath
from typing import Literal

import msgspec
from msgspec import Struct, field

from onnxsmith.data.user_functions import UserFunction
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import BundleError
from onnxsmith.evaluation.domain import Domain
from onnxsmith.files import leaves_its_folder
from onnxsmith.host import Host
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.verdict import Drop
from onnxsmith.model.signature import Signature
from onnxsmith.tasks.catalogue import AnyPreprocessing, AnyTask

MANIFEST_NAME = "manifest.json"
REPORT_NAME = "report.html"  # for people: nothing reads it, and it has no checksum
FORMAT = "onnxsmith-bundle"
FORMAT_VERSION = 2

Outcome = Literal[
    "winner",
    "fallback",
    "slower",
    "larger",
    "over budget",
    "too risky",
    "too far",
    "not proven",
    "unchecked",
    "failed",
]
Objective = Literal["latency", "throughput", "memory", "size"]
Stop = Literal["time limit", "interrupt", "error"]


class SlowPath(Struct, frozen=True):
    """Of a cascade: the calls that its cheaper graph is unsure of."""

    share: float  # of the held-out samples
    speedup: float  # over the source, on those


class TrialRecord(Struct, frozen=True):
    """A recipe's figures, or why it has none."""

    recipe: Recipe
    outcome: Outcome
    reason: str = ""
    milliseconds: float | None = None  # a sample
    speedup: float | None = None  # over the source, timed in turn with it
    size: int | None = None  # bytes
    memory: int | None = None  # bytes; measured for that objective only
    forecast: float | None = None  # the relative drop that the calibration samples let one expect
    distance: float | None = None  # from the source's answers on the calibration samples
    tuning_drop: Drop | None = None  # on samples that it was calibrated on: no evidence
    drop: Drop | None = None  # on the held-out samples; finalists only
    cpu_share: float | None = None  # of the nodes, which an execution provider left to the CPU
    expected_drop: float | None = None  # the forecast, for the score and in the budget's unit
    first_token_milliseconds: float | None = None  # a decoder's; its `milliseconds` are a token's
    slow_path: SlowPath | None = None


class RegionResult(Struct, frozen=True):
    """Layers that are INT8 or float together, and what INT8 does to them. For a decoder, INT4."""

    layers: tuple[str, ...]
    weights: int
    repairs: tuple[str, ...]
    sensitivity: float = field(name="harm")  # its share of what all the regions lose
    milliseconds_saved: float
    is_estimated: bool = False  # the saving is the whole's, shared out by multiplications

    @property
    def name(self) -> str:
        return self.layers[0]


class Probes(Struct, frozen=True):
    """In `file`, probe N's input or output at position P is the array `N_input_P`, `N_output_P`."""

    file: str
    tolerances: tuple[float, ...]  # for each probe, the relative error that is still right
    from_samples: bool
    allowances: tuple[float, ...] = ()  # for each output, on top of a tolerance


class Variant(Struct, frozen=True):
    graph: str
    files: tuple[str, ...]
    recipe: Recipe
    settings: dict[str, str]  # the engine's own options
    host: Host
    probes: Probes | None
    speedup: float | None
    drop: Drop | None  # None for the source, and where there was no data
    hardware: str | None = None  # the device that it was measured on, unless that is the CPU
    domain: Domain | None = None  # None for the source and a decoder; in format 1, found at load
    target: str | None = None  # the GPU that it was emulated for, and has never run on


class FileRecord(Struct, frozen=True):
    size: int
    sha256: str


class Search(Struct, frozen=True):
    """What the search was asked, and what it had to go on."""

    budget: Budget
    objective: Objective
    require_proof: bool
    keep_float: tuple[str, ...]
    shapes: tuple[str, ...]
    seed: int
    sample_kind: str
    tuning_samples: int
    checking_samples: int
    finalists: int
    max_finalists: int  # with the source's structure
    seconds: float
    stopped_by: Stop | None
    warnings: tuple[str, ...]
    tuning_digests: str = ""  # with spaces between; they tell which samples it has seen
    keep_structure: bool = False
    around_milliseconds: float | None = None  # to prepare a raw input, and to read its answer


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    created: str
    model: str
    signature: Signature
    preprocessing: AnyPreprocessing | None
    task: AnyTask
    search: Search
    trials: tuple[TrialRecord, ...]
    regions: tuple[RegionResult, ...]  # empty unless INT8 throughout lost too much
    variants: tuple[Variant, ...]  # best first; the last is the source model
    files: dict[str, FileRecord]
    text_tower: "Manifest | None" = None  # of a model such as CLIP; its files are among these too
    # Earlier searches for the same model, the latest first. Their files are among these too.
    other_hardware: "tuple[Manifest, ...]" = ()
    report: str | None = None  # the file of such a one's page

    @property
    def searches(self) -> "tuple[Manifest, ...]":
        return (self, *self.other_hardware)

    @property
    def used_files(self) -> list[str]:
        """By this search and its text tower."""
        used = [name for variant in self.variants for name in (variant.graph, *variant.files)]
        used += [variant.probes.file for variant in self.variants if variant.probes]
        used += self.preprocessing.files.values() if self.preprocessing else ()
        used += self.text_tower.used_files if self.text_tower else ()
        return [*used, self.report] if self.report else used

    @property
    def has_winner(self) -> bool:
        """False if the search verified nothing, and so left the source model alone."""
        return any(trial.outcome == "winner" for trial in self.trials)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self, enc_hook=_function_name)) + b"\n"


def _function_name(function: UserFunction) -> tuple[str, str]:
    return function.flag, function.name


def _named_function(kind: type, written: object) -> UserFunction:
    return UserFunction(*msgspec.convert(written, tuple[Literal["preprocess", "postprocess"], str]))


class _Header(Struct):
    format: str
    format_version: int


def holds_bundle(folder: Path) -> bool:
    """Also true of a bundle that is damaged or newer, as long as it says what it is."""
    path = folder / MANIFEST_NAME
    return path.is_file() and f'"{FORMAT}"'.encode() in path.read_bytes()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not folder.exists():
        raise BundleError(f"{folder}: no such bundle. Make one with `onnxsmith optimize`.")
    if not holds_bundle(folder):
        raise BundleError(
            f"{folder}: is not a bundle, since it has no {MANIFEST_NAME} that onnxsmith wrote. "
            "Give the folder that `onnxsmith optimize` made."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise BundleError(
                f"{folder}: has bundle format {version}, and this onnxsmith reads up to "
                f"{FORMAT_VERSION}. Upgrade onnxsmith."
            )
        manifest = msgspec.json.decode(text, type=Manifest, dec_hook=_named_function)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"{path}: is damaged ({error}). Copy the bundle again.") from error
    if fault := _fault(manifest):
        raise BundleError(f"{path}: is damaged ({fault}). Copy the bundle again.")
    return manifest


def _fault(manifest: Manifest) -> str | None:
    if not manifest.variants:
        return "it lists no variant"
    if not manifest.trials or (len(manifest.variants) > 1 and not manifest.has_winner):
        return "it names no winner"
    inputs = {spec.name for spec in manifest.signature.inputs}
    for domain in (variant.domain for variant in manifest.variants if variant.domain):
        if not domain.inputs <= inputs:
            return "a domain names an input that the model lacks"
    for name in manifest.files:
        if leaves_its_folder(name) or len(PureWindowsPath(name).parts) < 2:
            return f"{name!r} lies outside the bundle's parts"
    for part in filter(None, (manifest.text_tower, *manifest.other_hardware)):
        if not part.files.items() <= manifest.files.items():
            return "a file of its text tower, or for other hardware, has no checksum"
        if fault := _fault(part):
            return fault
    if missing := manifest.task.missing_from(manifest.preprocessing):
        return f"it names no {missing}"
    unknown = (name for name in manifest.used_files if name not in manifest.files)
    return next((f"{name!r} has no checksum" for name in unknown), None)

"""Which engines and devices work here. Each is asked in a worker, since asking can crash."""

import tempfile
from pathlib import Path

import numpy as np
from msgspec import Struct

from onnxsmith.engines.base import Device, NothingTakenError
from onnxsmith.engines.catalogue import (
    ENGINES,
    how_to_install,
    is_installed,
    parse_device,
    place_name,
)
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.errors import EngineError, OnnxsmithError, one_line
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.worker import WorkerError

_TINY_MODEL = """<ir_version: 8, opset_import: ["": 17]>
g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) <float[1, 1, 1, 1] w = {2}> {
    doubled = Conv(x, w)
    y = Relu(doubled)
}"""


class EngineStatus(Struct, frozen=True):
    name: str  # with its device, as after --engine
    available: bool
    version: str | None = None
    hardware: str = ""
    precisions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    is_accelerator: bool = False
    problem: str | None = None  # one that is available can have one too


def probe(place: str, executor: Executor) -> EngineStatus:
    return _probe(place, executor, with_others=False)[0]


def probe_all(executor: Executor, only_accelerators: bool = False) -> list[EngineStatus]:
    """Each engine on its default device, and then on its others, or just its accelerators."""
    statuses = []
    for name in ENGINES:
        if only_accelerators and ENGINES[name].is_decoder:
            continue
        own, others = _probe(name, executor, with_others=True)
        statuses.append(own)
        for device in others:
            place = place_name(name, device.name)
            if device.problem and not only_accelerators:
                statuses.append(EngineStatus(place, available=False, problem=device.problem))
            elif not device.problem and (device.is_accelerator or not only_accelerators):
                statuses.append(probe(place, executor))
    return statuses


def _probe(place: str, executor: Executor, with_others: bool) -> tuple[EngineStatus, list[Device]]:
    if not is_installed(name := parse_device(place)[0]):
        problem = f"{name} is not installed; {how_to_install(name)}"
        return EngineStatus(place, available=False, problem=problem), []
    with executor.brief_worker() as worker:
        try:
            status = worker.call(executor.max_timeout, engine_status, place)
        except WorkerError as error:
            problem = f"{place} does not start: {error}"
            return EngineStatus(place, available=False, problem=problem), []
        if not with_others or not status.available:
            return status, []
        try:
            return status, worker.call(executor.max_timeout, _other_devices, name)
        except WorkerError as error:
            executor.progress.warn(f"{name} cannot list its accelerators: {error}.")
            return status, []


def _other_devices(name: str) -> list[Device]:
    return get_engine(name).other_devices()


def engine_status(place: str) -> EngineStatus:
    name, device_name = parse_device(place)
    version = None
    try:
        engine = get_engine(name)
        version, device = engine.version(), engine.device(device_name)
        if device_name != "cpu":
            _run_tiny_model(place)
    except OnnxsmithError as error:
        return EngineStatus(place, False, version, problem=one_line(error))
    return EngineStatus(
        name=place,
        available=True,
        version=version,
        hardware=device.hardware,
        precisions=device.precisions,
        kernels=device.kernels,
        is_accelerator=device.is_accelerator,
        problem=ENGINES[name].installation_fault() if place == name else None,
    )


def _run_tiny_model(place: str) -> None:
    """A device is listed long before its libraries are loaded or its driver is asked."""
    import onnx

    from onnxsmith.model.graph_files import signature_of

    model = onnx.parser.parse_model(_TINY_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, graph := Path(folder) / "tiny.onnx")
        try:
            runner = load_runner(graph, recipe_on(place, "fp32"), signature_of(model))
            runner(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
        except NothingTakenError:
            return  # as from an NPU that takes only INT8
        except EngineError as error:
            if error.__cause__ is None:  # our own message, which says what to install
                raise
            raise EngineError(f"it fails on a tiny model ({one_line(error, 200)})") from error

"""A version's worker on Ray Serve: several replicas, where a lone server has one process.

Each replica runs that same process on its node. Ray Serve places them, shares the calls out among
them and replaces those that are lost. Requests still come in at the server, which so sees them all.
"""

import asyncio
import logging
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve.exceptions import RayServeException, RequestCancelledError

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cluster.connection import NAMESPACE, NODE_ID
from onnxsmith.cluster.payloads import Mirror, Payload, Sender, node_folder
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.signature import Feed
from onnxsmith.release import code_digest
from onnxsmith.serve.failures import FaultError, LateError, NoAnswerError
from onnxsmith.serve.worker.process import Process
from onnxsmith.serve.worker.running import Description, Done

Result = TypeVar("Result")
_PREFIX = "onnxsmith-"
_RAYS_ERRORS = (ray.exceptions.RayError, RayServeException, RequestCancelledError)
_LOST = "a replica was lost"
_CALLS_A_REPLICA = 16  # above any worker's concurrency: the server's queue holds calls back

_POLL_SECONDS = 0.25
_CONTROL = ThreadPoolExecutor(1, "onnxsmith-ray")


async def _in_turn(work: Callable[..., Result], *arguments: Any) -> Result:
    """Ray Serve's own functions block, and deadlock if two threads call them."""
    return await asyncio.get_running_loop().run_in_executor(_CONTROL, work, *arguments)


class _Keeper:
    """Holds each version's payload for the replicas to come. It ends with the server."""

    def __init__(self) -> None:
        self._payloads: dict[str, Payload] = {}
        self._faults: dict[str, str] = {}  # Ray Serve does not say why a replica did not start

    def keep(self, name: str, payload: Payload | None) -> None:
        self._payloads.pop(name, None)
        self._payloads |= {name: payload} if payload else {}

    def payload(self, name: str) -> Payload:
        return self._payloads[name]

    def note_fault(self, name: str, fault: str) -> None:
        self._faults[name] = fault

    def take_fault(self, name: str) -> str | None:
        return self._faults.pop(name, None)


class Replica:
    async def __init__(self, server: str, name: str, code: str) -> None:  # type: ignore[misc]
        self._folder = ExitStack()
        payload = await (keeper := ray.get_actor(server, NAMESPACE)).payload.remote(name)
        root = self._folder.enter_context(node_folder())
        mirror = await asyncio.to_thread(Mirror, root, payload)
        make, order, _ = mirror.value
        try:
            if code != code_digest():
                raise OnnxsmithError("a node has another version of onnxsmith")
            self._process = await Process.spawn()
            self._description: Description = await self._process.start(make, order)
        except OnnxsmithError as error:
            await keeper.note_fault.remote(name, mirror.in_senders_terms(str(error)))
            raise
        self._watch = asyncio.create_task(self._end_with_the_process())

    async def describe(self) -> Description:
        return self._description

    async def answer(self, timeout: float, feeds: list[Feed], left: float, is_busy: bool) -> Any:
        return await self._process.call(feeds, time.monotonic() + left, is_busy, timeout=timeout)

    async def stream(self, *arguments: Any) -> AsyncGenerator[Any, None]:
        """An error is passed on as an item, since Ray would wrap it."""
        try:
            async with aclosing(self._process.stream(*arguments)) as items:
                async for item in items:
                    yield item
        except OnnxsmithError as error:
            yield error

    def __del__(self) -> None:
        self._folder.close()

    async def _end_with_the_process(self) -> None:
        """Ray Serve then routes around it at once, and starts another."""
        await self._process.end()
        self._folder.close()
        os._exit(1)


class Fleet:
    """What the versions of one server share."""

    def __init__(self, replicas: int, max_queue: int) -> None:
        self.replicas, self.max_queue, self._numbers = replicas, max_queue, count(1)
        self.name = _PREFIX + uuid.uuid4().hex[:12]
        logging.getLogger("ray.serve").disabled = True
        # No proxy, and so no further port: every request has passed the server's own checks.
        serve.start(proxy_location="Disabled", http_options={"host": "127.0.0.1"})
        here = {NODE_ID: ray.get_runtime_context().get_node_id()}
        options = {"name": self.name, "namespace": NAMESPACE, "label_selector": here}
        self.keeper = ray.remote(_Keeper).options(**options, num_cpus=0).remote()
        for application in serve.status().applications:
            if application.startswith(_PREFIX) and not _is_kept(application):
                serve.delete(application)  # its server was killed

    async def spawn(self, timeout: float, on_loss: Callable[[str], None]) -> "Replicas":
        return Replicas(self, f"{self.name}.{next(self._numbers)}", timeout, on_loss)


def _is_kept(application: str) -> bool:
    with suppress(ValueError):
        return bool(ray.get_actor(application.partition(".")[0], NAMESPACE))
    return False


class Replicas:
    pid, memory = None, 0  # neither is this machine's

    def __init__(
        self, fleet: Fleet, name: str, timeout: float, on_loss: Callable[[str], None]
    ) -> None:
        self._fleet, self._name, self._timeout, self._on_loss = fleet, name, timeout, on_loss
        self._calls: set[asyncio.Task[None]] = set()
        self._is_stopped, self._second_tries = asyncio.Event(), asyncio.Lock()

    async def start(self, make: Callable[..., object], order: tuple[Any, ...]) -> Description:
        """Once every replica is warm. The order begins with the bundle's path."""
        self._handle, manifest = await _in_turn(self._deploy, make, order)
        while (state := await _in_turn(self._state)) in ("NOT_STARTED", "DEPLOYING"):
            await asyncio.sleep(_POLL_SECONDS)
        if state != "RUNNING":
            fault = await self._fleet.keeper.take_fault.remote(self._name)
            raise OnnxsmithError(fault or f"its replicas have not started; Ray Serve says {state}")
        one: Description = await self._handle.describe.remote()
        # One call more for each, so that none waits for the network.
        concurrency, busy_concurrency = (
            self._fleet.replicas * (each + (not one.task.generates))
            for each in (one.concurrency, one.busy_concurrency)
        )
        # With this machine's paths to the tokenizers. A plain file's lie on the replica.
        steps, tower_steps = (
            own and bundled_preprocessing(order[0], own)
            for own in (manifest, manifest and manifest.text_tower)
        )
        return replace(
            one,
            concurrency=concurrency,
            busy_concurrency=busy_concurrency,
            preprocessing=one.preprocessing and steps,
            text_tower=one.text_tower and replace(one.text_tower, preprocessing=tower_steps),
        )

    def send(self, arguments: tuple[Any, ...], on_reply: Callable[[Any], None]) -> None:
        async def call() -> None:
            on_reply(await self._answer(*arguments))

        self._calls.add(task := asyncio.create_task(call()))
        task.add_done_callback(self._calls.discard)

    async def stream(self, timeout: float, *arguments: Any) -> AsyncGenerator[Any, None]:
        for is_last_try in (False, True):
            items = self._handle.options(stream=True).stream.remote(timeout, *arguments)
            try:
                async for item in items:
                    if isinstance(item, OnnxsmithError):
                        raise item
                    is_last_try = True
                    yield item
                return
            except _RAYS_ERRORS as error:
                self._on_loss(_LOST)
                if is_last_try:
                    raise OnnxsmithError(_LOST) from error
            finally:
                items.cancel()

    def kill(self, reason: str = "it was stopped") -> None:
        self._is_stopped.set()

    async def end(self) -> str:
        await self._is_stopped.wait()
        for task in self._calls:
            task.cancel()
        await _in_turn(self._delete)
        return "its replicas were stopped"

    async def _answer(
        self, feeds: list[Feed], deadline: float, is_busy: bool, is_first_try: bool = True
    ) -> Done:
        """Those of a lost replica get one more try, each alone, so that only a culprit fails."""
        left = deadline - time.monotonic()  # a node's clock is its own
        response = self._handle.answer.remote(self._timeout, feeds, left, is_busy)
        try:
            async with asyncio.timeout(left):
                done: Done = await response
            return done._replace(started=time.monotonic() - done.seconds)
        except TimeoutError:
            response.cancel()
            return _failed(feeds, LateError())
        except _RAYS_ERRORS:
            self._on_loss(_LOST)
            if not is_first_try:
                return _failed(feeds, FaultError(_LOST))
        async with self._second_tries:
            alone = [await self._answer([feed], deadline, is_busy, False) for feed in feeds]
        answers, have_nan, started, seconds, executions, _ = zip(*alone, strict=True)
        flat = ([each for [each] in column] for column in (answers, have_nan))
        return Done(next(flat), next(flat), min(started), max(seconds), sum(executions), None)

    def _deploy(self, make: Callable[..., object], order: tuple[Any, ...]) -> tuple[Any, Any]:
        fleet, path = self._fleet, order[0]
        manifest = read_manifest(path) if path.is_dir() else None
        beside = [] if manifest else _weights_of(path)
        payload = Sender().pack((make, order, beside))
        ray.get(fleet.keeper.keep.remote(self._name, payload))
        nodes = sum(node["Alive"] for node in ray.nodes())
        deployment = serve.deployment(
            num_replicas=fleet.replicas,
            max_replicas_per_node=math.ceil(fleet.replicas / nodes),  # each uses all its cores
            # Or a canary and a standby could wait for ever for the cores that the live one holds.
            ray_actor_options={"num_cpus": 0},
            max_ongoing_requests=_CALLS_A_REPLICA,
            max_queued_requests=fleet.max_queue + _CALLS_A_REPLICA * fleet.replicas,
            max_constructor_retry_count=1,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
        )(Replica)
        application = deployment.bind(fleet.name, self._name, code_digest())
        target = serve.RunTarget(application, self._name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        return handle, manifest

    def _state(self) -> str:
        application = serve.status().applications.get(self._name)
        return str(application.status.value) if application else "DELETED"

    def _delete(self) -> None:
        with suppress(*_RAYS_ERRORS):  # the cluster may be gone
            serve.delete(self._name)
            self._fleet.keeper.keep.remote(self._name, None)


def _weights_of(graph: Path) -> list[Path]:
    from onnxsmith.model.graph_files import weight_files  # a bundle's server needs no `onnx`

    return [graph.parent / name for name in weight_files(graph)]


def _failed(feeds: list[Feed], error: NoAnswerError) -> Done:
    return Done([error] * len(feeds), [False] * len(feeds), time.monotonic(), 0, 0, None)

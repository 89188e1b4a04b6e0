"""A server's life: listen, warm up, follow the registry, watch, and drain."""

import asyncio
import gc
import logging
import signal
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from onnxsmith.errors import BundleError
from onnxsmith.registry.registry import Registry
from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.following import Follower
from onnxsmith.serve.front.listening import Listeners
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.service import Service
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.version import Version
from onnxsmith.serve.watch.conditions import conditions

_FOLLOW_SECONDS, _WATCH_SECONDS = 0.25, 0.5
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_log = logging.getLogger("onnxsmith.serve")


async def run_server(
    source: dict[str, Path] | Registry,
    names: Collection[str],
    settings: Settings,
    on_ready: Callable[[Document], None],
) -> None:
    """Serves bundles by their names, or those `names` of a registry; none means all."""
    service = Service(settings)
    listeners = Listeners(service)
    follower = None
    if isinstance(source, Registry):
        await (follower := Follower(source, names, service)).step()
    else:
        for name, path in source.items():
            version = Version(name, 1, path, None, settings)
            service.endpoints[name] = Endpoint(name, version, {1: version})

    async def announce() -> None:
        await _warm_up(service, must_all_load=follower is None)
        models = sorted(service.endpoints)
        on_ready({"http": listeners.http_url, "grpc": listeners.grpc_address, "models": models})
        await asyncio.Future()  # a task that ends, ends the server

    stopping = _on_a_signal()
    await listeners.start()
    works = [announce(), service.alerts.deliver(), _watch(service, follower)]
    works += [_follow(follower)] if follower else []
    tasks = list(map(asyncio.create_task, works))
    try:
        ended, _ = await asyncio.wait([stopping, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for each in ended:
            each.result()
        service.is_draining = True
        _log.info("Draining. A second signal ends it at once.")
        await asyncio.sleep(settings.drain_delay)
    finally:
        await listeners.drain()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if follower:
            await follower.close()
        else:
            await asyncio.gather(*(version.stop() for version in service.versions()))


def _on_a_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()

    def stop() -> None:
        for number in _SIGNALS:
            if sys.platform != "win32":
                loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)  # the workers end with this process
        stopping.set_result(None)

    for number in _SIGNALS:
        if sys.platform == "win32":  # whose event loop takes no handlers
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        else:
            loop.add_signal_handler(number, stop)
    return stopping


async def _warm_up(service: Service, must_all_load: bool) -> None:
    """A registry's model that cannot load is an alert: the next promotion may mend it."""
    endpoints = service.endpoints
    while True:
        for version in service.versions():
            if must_all_load and version.state == "failed":
                raise BundleError(f"{version.model!r} cannot be served: {version.problem}")
        if all(endpoint.live.state != "loading" for endpoint in endpoints.values()):
            break
        await asyncio.sleep(0.02)
    gc.freeze()  # or every full collection walks all that was imported, while requests wait
    service.is_warm = True


async def _follow(follower: Follower) -> None:
    while True:
        await asyncio.sleep(_FOLLOW_SECONDS)
        await follower.step()


async def _watch(service: Service, follower: Follower | None) -> None:
    while True:
        now = time.monotonic()
        for endpoint in service.endpoints.values():
            for version in endpoint.versions.values():
                version.tick(now)
                version.replay.switch(endpoint.share(version) > 0)
            if endpoint.trial:
                endpoint.trial.tick(now)
        service.alerts.update(conditions(service, follower, now), now)
        await asyncio.sleep(_WATCH_SECONDS)

"""Keep what is served in step with the registry, and write the canaries' verdicts back to it."""

import asyncio
import logging
import socket
import time
from collections.abc import Collection
from typing import NamedTuple

from onnxsmith.cache.locks import Lease
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.registry.ledger import now
from onnxsmith.registry.records import Model, Rollout
from onnxsmith.registry.registry import Registry, Why
from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.decision import Decision
from onnxsmith.serve.rollout.trial import Trial
from onnxsmith.serve.service import Service
from onnxsmith.serve.version import Version

_log = logging.getLogger("onnxsmith.serve")
_Key = tuple[str, int, str]  # with the digest, since a registry may be made anew


class Rollback(NamedTuple):
    step: int
    when: float
    finding: str


class Follower:
    """A version takes traffic only once it is warm, and is stopped only once it is idle."""

    def __init__(self, registry: Registry, names: Collection[str], service: Service) -> None:
        self.problem: str | None = None  # with the registry; serving goes on as it was
        self.rollbacks: dict[tuple[str, int], Rollback] = {}  # the last of each model's version
        self._registry, self._names = registry, names
        self._endpoints, self._settings = service.endpoints, service.settings
        self._loaded: dict[_Key, tuple[Version, Lease]] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    async def step(self) -> None:
        try:
            models = await asyncio.to_thread(self._registry.models)
            for model in models:
                if model.live and (not self._names or model.name in self._names):
                    self._follow(model)
            for model in models:
                if model.rollout and (decision := self._verdict(model.name, model.rollout)):
                    await self._conclude(model.name, model.rollout, decision)
            gone = self._endpoints.keys() - {model.name for model in models}
            self.problem = f"it no longer holds {min(gone)!r}" if gone else None
        except (OnnxsmithError, OSError) as error:
            self.problem = one_line(error)

    async def close(self) -> None:
        for key in list(self._loaded):
            self._unload(key)
        await asyncio.gather(*self._leaving)

    def _follow(self, model: Model) -> None:
        assert model.live is not None
        wanted = self._load(model, model.live.number)
        endpoint = self._endpoints.setdefault(model.name, Endpoint(model.name, wanted, {}))
        endpoint.heirs = {
            number: model.heir(number)
            for number, version in model.versions.items()
            if version.state == "retired"
        }
        former = model.former[: self._settings.standby]
        others = [*former, *filter(None, endpoint.heirs.values())]
        others += [model.rollout.version] if model.rollout else []
        if wanted.state == "loading":  # it has the cores to itself
            others = [number for number in others if _key(model, number) in self._loaded]
        versions = {number: self._load(model, number) for number in others}
        self._choose_live(endpoint, wanted, [versions[n] for n in former if n in versions])
        endpoint.versions = versions | {each.number: each for each in (wanted, endpoint.live)}
        rival = versions.get(model.rollout.version) if model.rollout else None
        self._choose_trial(endpoint, model.rollout, rival if endpoint.live is wanted else None)
        for key, (version, _) in list(self._loaded.items()):
            if key[0] == model.name and version not in (wanted, *endpoint.versions.values()):
                self._unload(key)

    def _choose_live(self, endpoint: Endpoint, wanted: Version, former: list[Version]) -> None:
        current = endpoint.live
        if wanted.state == "ready":
            chosen = wanted
        else:  # whatever still works, rather than nothing
            chosen = next((each for each in (current, *former) if each.can_answer), wanted)
        if chosen is not current:
            endpoint.live, endpoint.breaker = chosen, Breaker()
            _log.info("%s takes over from version %d.", chosen, current.number)

    def _choose_trial(
        self, endpoint: Endpoint, rollout: Rollout | None, rival: Version | None
    ) -> None:
        trial, live = endpoint.trial, endpoint.live
        if not rollout or not rival or not rival.has_started or not live.has_started:
            endpoint.trial = None
        elif not trial or (trial.rollout, trial.live, trial.rival) != (rollout, live, rival):
            endpoint.trial = Trial(rollout, live, rival, self._settings.timeout)
            _log.info("%s is a %s at %g%%.", rival, rollout.mode, 100 * rollout.share)

    def _verdict(self, name: str, rollout: Rollout) -> Decision | None:
        if (endpoint := self._endpoints.get(name)) is None or rollout.mode != "canary":
            return None
        if (canary := endpoint.versions.get(rollout.version)) and canary.state == "failed":
            return Decision("rollback", f"it cannot load: {canary.problem}")
        trial = endpoint.trial
        return trial.decision if trial and trial.decision.action != "hold" else None

    async def _conclude(self, name: str, rollout: Rollout, decision: Decision) -> None:
        why = Why(f"the server on {socket.gethostname()}", decision.reason)
        advance = decision.action == "advance"
        last = self.rollbacks.get(key := (name, rollout.version))
        if not advance and (last is None or last.step != rollout.step):  # or it is tried again
            finding = f"was rolled back at {now()}, since {decision.reason}"
            self.rollbacks[key] = Rollback(rollout.step, time.monotonic(), finding)
        conclude = self._registry.conclude
        if event := await asyncio.to_thread(conclude, name, rollout.step, advance=advance, why=why):
            _log.info("%r: %s: %s.", name, event.change, event.reason)

    def _load(self, model: Model, number: int) -> Version:
        if (key := _key(model, number)) not in self._loaded:
            shelf, digest = self._registry.shelf, key[2]
            version = Version(model.name, number, shelf.path(digest), digest, self._settings)
            self._loaded[key] = (version, shelf.lease(digest))
        return self._loaded[key][0]

    def _unload(self, key: _Key) -> None:
        async def stop(version: Version, lease: Lease) -> None:
            with lease:
                await version.stop()

        self._leaving.add(task := asyncio.create_task(stop(*self._loaded.pop(key))))
        task.add_done_callback(self._leaving.discard)


def _key(model: Model, number: int) -> _Key:
    return model.name, number, model.versions[number].digest

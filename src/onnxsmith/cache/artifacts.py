"""Get one recipe running: from the cache, from a remote, or by compiling it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from onnxsmith.cache.digests import Content
from onnxsmith.cache.judging import CheckFailedError, engine_verdict, judge, objection
from onnxsmith.cache.keys import Key, make_key
from onnxsmith.cache.location import timings_folder
from onnxsmith.cache.locks import Lease, only_builder
from onnxsmith.cache.records import DamagedError, Record, new_record, sync_files
from onnxsmith.cache.remote import Remote
from onnxsmith.cache.sources import Source
from onnxsmith.cache.store import Store
from onnxsmith.engines.base import Compatibility
from onnxsmith.engines.loading import engine_of, load_compiled_runner, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.model.signature import Runner

CacheUse = Literal["hit", "miss", "off"]
Policy = Literal["optimal", "supported"]
_ACCEPTED: dict[Policy, tuple[Compatibility, ...]] = {
    "optimal": ("optimal",),
    "supported": ("optimal", "prefers recompilation"),
}
_log = logging.getLogger("onnxsmith")


@dataclass(frozen=True)
class Caching:
    store: Store | None
    warn: Callable[[str], None]
    policy: Policy = "optimal"
    remote: Remote | None = None


@dataclass(frozen=True)
class Opened:
    runner: Runner
    cache: CacheUse
    reason: str | None = None  # for anything but a plain hit
    record: Record | None = None  # None: it is in no cache
    lease: Lease | None = None
    wants_recompiling: bool = False


class _NothingToKeepError(Exception):
    pass


class ArtifactLoader:
    """Nothing that goes wrong with the cache or the remote keeps the graph from running."""

    def __init__(self, source: Source, recipe: Recipe, caching: Caching) -> None:
        self.recipe = recipe
        self.source = source
        self._caching = caching
        self._reserved: Lease | None = None
        self._objections: dict[str, str] = {}  # to artifacts, by their folders' names
        self._broken: set[str] = set()

    def reserve(self) -> bool:
        """Whether `open` will find it compiled. If so, it is kept from eviction until then."""
        if (store := self._caching.store) is None:
            return False
        for record in store.records(self._key.family):
            if record.key == self._key and judge(record, self._key, self.recipe) == "optimal":
                self.source.files.check()
                lease = store.lease(record)
                with suppress(DamagedError, OSError):
                    record.verify(store.root / record.folder)
                    self._reserved = lease
                    return True
        return False

    def open(self, policy: Policy | None = None) -> Opened:
        if (store := self._caching.store) is None:
            return self.open_uncached("the cache is not used")
        policy = policy or self._caching.policy
        if self._reserved:  # the bundle may have been replaced since it was checked
            opened = self._reuse(store, policy)
        else:
            with self.source.files.checked_meanwhile():
                opened = self._reuse(store, policy)
        if opened is None:
            with only_builder(store.root, self._key.name):
                opened = (
                    self._reuse(store, policy)  # from the process that we waited for
                    or self._download(store, policy)
                    or self._compile(store)
                )
        self._reserved = None
        return opened

    def open_uncached(self, reason: str, cache: CacheUse = "off") -> Opened:
        source = self.source
        source.files.check()
        runner = load_runner(source.graph, self.recipe, source.signature)
        source.probe(runner)
        return Opened(runner, cache, reason)

    def recall(self, topic: str, kind: type[Content]) -> Content | None:
        """What `keep` was given for this recipe on this platform."""
        store = self._caching.store
        return store.recall(*self._facts_name(topic), kind) if store else None

    def keep(self, topic: str, facts: object) -> None:
        if store := self._caching.store:
            store.keep(*self._facts_name(topic), facts)

    def _facts_name(self, topic: str) -> tuple[str, str]:
        return self.source.digests["graph"], f"{topic}-{self._key.name}"

    @cached_property
    def _key(self) -> Key:
        return make_key(self.source.digests, self.recipe)

    def _acceptable(
        self, records: Iterable[Record], policy: Policy
    ) -> Iterable[tuple[Record, Compatibility]]:
        """The optimal ones as they come, since each may cost a request, and then the others."""
        lesser = []
        for record in records:
            state = judge(record, self._key, self.recipe)
            if state == "optimal":
                yield record, state
            elif state in _ACCEPTED[policy]:
                lesser.append((record, state))
            else:
                self._objections.setdefault(record.folder, objection(record, self._key, state))
        yield from lesser

    def _reuse(self, store: Store, policy: Policy) -> Opened | None:
        records = sorted(store.records(self._key.family), key=lambda each: each.key != self._key)
        untried = (record for record in records if record.folder not in self._broken)
        for record, state in self._acceptable(untried, policy):
            lease, folder = store.lease(record), store.root / record.folder
            try:
                record.verify(folder)
                runner = load_compiled_runner(folder, self.recipe, self.source.signature)
                if record.key != self._key:  # else it passed them before it was published
                    self.source.probe(runner)
            except Exception as error:  # no fault of the cache's may keep the graph from running
                kind = "is damaged" if isinstance(error, DamagedError) else "does not work"
                self._objections[record.folder] = f"the cached artifact {kind}: {one_line(error)}"
                self._broken.add(record.folder)
                lease.release()
                continue
            reason = objection(record, self._key, state) or None
            return Opened(runner, "hit", reason, record, lease, state != "optimal")
        return None

    def _download(self, store: Store, policy: Policy) -> Opened | None:
        if (remote := self._caching.remote) is None or remote.has_failed:
            return None
        try:
            for offer, state in self._acceptable(remote.offers(self._key), policy):
                with store.new_folder(offer.key.name) as (folder, lease):
                    remote.download(offer, folder)
                    runner = load_compiled_runner(folder, self.recipe, self.source.signature)
                    self.source.probe(runner)
                    store.publish(record := replace(offer, folder=folder.name))
                reason = f"downloaded from {remote.name}"
                return Opened(runner, "hit", reason, record, lease, state != "optimal")
        except CheckFailedError:
            raise
        except OSError:
            pass  # the cache's fault and not the remote's: compiling meets it too, and warns
        except Exception as error:  # no fault of the cache's may keep the graph from running
            remote.has_failed = True  # or each variant would wait for it again
            self._caching.warn(
                f"is compiled here, since it cannot be had from {remote.name}: {_cause(error)}."
            )
        return None

    def _compile(self, store: Store) -> Opened:
        source, reason = self.source, self._why_missed(store)
        _log.info("%s: compiling %s, since %s", source.name, self.recipe, reason)
        source.files.check()
        try:
            with store.new_folder(self._key.name) as (folder, lease):
                engine = engine_of(self.recipe)
                strings = engine.compile(
                    source.graph, self.recipe, source.signature, folder, timings_folder()
                )
                if not (files := sync_files(folder)):
                    raise _NothingToKeepError
                self._refuse_if_unsupported(strings)
                # What is probed is the artifact, loaded as every later start will load it.
                runner = load_compiled_runner(folder, self.recipe, source.signature)
                source.probe(runner)
                source.files.check()  # or another model would be kept under this one's key
                record = new_record(
                    source.name, str(self.recipe), self._key, strings, folder, files
                )
                store.publish(record)
            return Opened(runner, "miss", reason, record, lease)
        except CheckFailedError:
            raise
        except _NothingToKeepError:
            return self.open_uncached("this device has no compiled form to keep")
        except Exception as error:  # no fault of the cache's may keep the graph from running
            cause = _cause(error)
        # If this raises too, the fault is the graph's and not the cache's.
        opened = self.open_uncached(f"{reason}; it cannot be cached ({cause})", "miss")
        self._caching.warn(
            f"{self.recipe} cannot be cached in {store.root} ({cause}), so each start compiles it."
        )
        return opened

    def _refuse_if_unsupported(self, strings: Sequence[str]) -> None:
        if engine_verdict(self.recipe, strings) == "unsupported":
            raise OnnxsmithError("the provider does not support what it has just compiled")

    def _why_missed(self, store: Store) -> str:
        if self._objections:
            return next(iter(self._objections.values()))
        key, name = self._key, self.source.name
        if (store.root / f"{key.name}.json").exists():
            return "the cached artifact's metadata is damaged or cannot be read"
        kin = (
            record.key
            for record in store.records()
            if record.model == name or record.key.subject.get("graph") == key.subject["graph"]
        )
        nearest = min(kin, key=lambda each: len(key.differences(each)), default=None)
        reason = key.changes_since(nearest) if nearest else "the cache has nothing for this model"
        if remote := self._caching.remote:
            reason += f"; the remote {'failed' if remote.has_failed else 'has nothing for it'}"
        return reason


def _cause(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else one_line(error, 240)

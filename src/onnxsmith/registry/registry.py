"""The changes that can be made to a registry, and their rules. Each is one transaction."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from onnxsmith.bundle.manifest import Manifest
from onnxsmith.errors import BundleError, InputError
from onnxsmith.quantities import format_share
from onnxsmith.registry.compatibility import misfits
from onnxsmith.registry.database import create, transaction
from onnxsmith.registry.ledger import Ledger, now
from onnxsmith.registry.records import (
    Event,
    Model,
    Policy,
    RefusedError,
    Rollout,
    Version,
    check_name,
)
from onnxsmith.registry.shelf import Shelf, digest_of

_JUST_NOW = timedelta(minutes=10)


@dataclass(frozen=True)
class Why:
    by: str
    reason: str

    def event(self, action: str, version: int, change: str) -> Event:
        by, reason = (text.encode(errors="replace").decode() for text in (self.by, self.reason))
        return Event(now(), action, version, change, by, reason)


def _usual_folder() -> Path:
    if chosen := os.environ.get("ONNXSMITH_REGISTRY"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("onnxsmith", appauthor=False) / "registry"


class Registry:
    """A change returns its entry in the history, or None if things were as asked already."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder = folder or _usual_folder()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: is a file, and a registry is a folder.")
        self.shelf = Shelf(folder)

    def models(self) -> list[Model]:
        with transaction(self.folder, writing=False) as ledger:
            return list(map(ledger.model, ledger.names()))

    def model(self, name: str, *, may_be_new: bool = False) -> Model:
        with transaction(self.folder, writing=False) as ledger:
            return (ledger.model if may_be_new else ledger.known_model)(check_name(name))

    def history(self, name: str) -> list[Event]:
        with transaction(self.folder, writing=False) as ledger:
            return ledger.history(ledger.known_model(check_name(name)).name)

    def publish(self, name: str, copy: Path, description: str, why: Why) -> tuple[int, bool]:
        """`copy` comes from the shelf's `arriving`. Returns its number, and whether that is new."""
        digest = digest_of(copy)
        is_damaged = self.shelf.path(digest).exists() and bool(self.shelf.fault(digest))
        create(self.folder)
        with transaction(self.folder, writing=True) as ledger:
            versions = ledger.model(check_name(name)).versions
            self.shelf.put(copy, digest, mend=is_damaged)
            for each in versions.values():
                if each.digest == digest and each.state != "retired":
                    return each.number, False
            number = len(versions) + 1
            ledger.add_version(name, Version(number, "candidate", digest, now(), description, None))
            ledger.record(name, why.event("publish", number, f"Published version {number}"))
            return number, True

    def promote(self, name: str, number: int, why: Why, *, new_ports: bool = False) -> Event | None:
        self._require_whole(name, number)
        with self._changing(name) as (ledger, model):
            if _usable(model, number).state == "live":
                if other := model.rollout:
                    raise RefusedError(
                        f"Version {number} of {name!r} is live already. To end the {other.mode}, "
                        f"version {other.version}, use `rollback`."
                    )
                return None
            if not new_ports:
                self._require_fit(model, number, "Give --new-ports if its clients are ready.")
            return _go_live(ledger, model, number, why)

    def roll_out(
        self,
        name: str,
        number: int,
        mode: Literal["canary", "shadow"],
        share: float,
        policy: Policy,
        why: Why,
    ) -> Event:
        self._require_whole(name, number)
        with self._changing(name) as (ledger, model):
            if _usable(model, number).state == "live" or model.live is None:
                raise RefusedError(
                    f"A {mode} is compared with another, live version, and {name!r} has none. "
                    f"Promote a version without --{mode} first."
                )
            if (other := model.rollout) and other.version != number:
                raise RefusedError(
                    f"Version {other.version} of {name!r} is a {other.mode} already. "
                    "Promote it or roll it back first."
                )
            self._require_fit(model, number, f"A {mode} must take the same requests.")
            return _set_share(ledger, name, Rollout(number, mode, share, policy, 0), why)

    def rollback(self, name: str, why: Why, leaving: int | None = None) -> Event | None:
        """Ends a canary or a shadow; without one, returns to the version that was live before.

        With `leaving`, only that version is taken out of service.
        """
        with self._changing(name) as (ledger, model):
            if model.rollout and leaving in (None, model.rollout.version):
                return _end_rollout(ledger, name, model.rollout, why)
            if leaving is not None and model.version(leaving).state != "live":
                return None
            if leaving is None and model.live:
                _refuse_a_second_rollback(ledger.history(name)[-1], model.live)
            if not (live := model.live) or not model.former:
                raise RefusedError(f"{name!r} has no earlier live version to return to.")
            earlier = model.former[0]
            self._manifest(model, earlier)  # its files are checked by whoever loads it: be quick
            ledger.set_state(name, live.number, "candidate")
            ledger.set_state(name, earlier, "live")
            ledger.set_rollout(name, None)
            change = f"Version {earlier} is live again, in place of {live.number}"
            if model.rollout:
                change += f"; version {_ended(model.rollout)}"
            return ledger.record(name, why.event("rollback", earlier, change))

    def conclude(self, name: str, step: int, *, advance: bool, why: Why) -> Event | None:
        """A server's decision on a canary. It is void if anyone has changed that step since."""
        with self._changing(name) as (ledger, model):
            if not (rollout := model.rollout) or rollout.step != step:
                return None
            if not advance:
                return _end_rollout(ledger, name, rollout, why)
            if further := [share for share in rollout.policy.steps if share > rollout.share]:
                return _set_share(ledger, name, replace(rollout, share=min(further)), why)
            return _go_live(ledger, model, rollout.version, why)

    def retire(self, name: str, number: int, successor: int | None, why: Why) -> Event | None:
        with self._changing(name) as (ledger, model):
            state = model.version(number).state
            if state == "retired" and successor in (None, model.version(number).successor):
                return None
            if state == "live" or (model.rollout and model.rollout.version == number):
                raise RefusedError(
                    f"Version {number} of {name!r} is serving. Promote another one, or roll back."
                )
            if successor == number:
                raise InputError("A version cannot be its own successor.")
            heir = "the live version"
            if successor is not None:
                heir = f"version {_usable(model, successor).number}"
            ledger.set_state(name, number, "retired", successor)
            change = f"Retired version {number}; {heir} answers in its place"
            return ledger.record(name, why.event("retire", number, change))

    def prune(self) -> int:
        """Deletes the bundles that only retired versions refer to. Returns the bytes freed."""
        with transaction(self.folder, writing=True) as ledger:
            # Without a single version, the database may be what is missing: keep the bundles.
            if not ledger.names():
                return 0
            self.shelf.set_aside(ledger.wanted_digests())
        return self.shelf.discard()

    @contextmanager
    def _changing(self, name: str) -> Iterator[tuple[Ledger, Model]]:
        with transaction(self.folder, writing=True) as ledger:
            yield ledger, ledger.known_model(check_name(name))

    def _require_whole(self, name: str, number: int) -> None:
        """Before the transaction, since it reads every byte."""
        if fault := self.shelf.fault(_usable(self.model(name), number).digest):
            raise _damaged(name, number, fault)

    def _manifest(self, model: Model, number: int) -> Manifest:
        try:
            return self.shelf.manifest(model.version(number).digest)
        except BundleError as error:
            raise _damaged(model.name, number, str(error)) from error

    def _require_fit(self, model: Model, number: int, remedy: str) -> None:
        if live := model.live:
            old, new = (self._manifest(model, each) for each in (live.number, number))
            if found := misfits(old, new):
                raise RefusedError(
                    f"Version {number} does not suit the clients of the live version "
                    f"{live.number}: {'; '.join(found)}. {remedy}"
                )


def _usable(model: Model, number: int) -> Version:
    if (version := model.version(number)).state == "retired":
        raise RefusedError(
            f"Version {number} of {model.name!r} is retired. Publish its bundle again."
        )
    return version


def _damaged(name: str, number: int, fault: str) -> RefusedError:
    return RefusedError(
        f"Version {number} of {name!r} is damaged ({fault}). Publishing its bundle again mends it."
    )


def _refuse_a_second_rollback(last: Event, live: Version) -> None:
    """Whoever means to end a canary may come a moment after the server, or after a colleague."""
    is_recent = datetime.now(UTC) - datetime.fromisoformat(last.at) < _JUST_NOW
    if last.action == "rollback" and last.version != live.number and is_recent:
        raise RefusedError(
            f"Version {last.version} has just been rolled back, by {last.by}. To leave the live "
            f"version too, give --from {live.number}."
        )


def _go_live(ledger: Ledger, model: Model, number: int, why: Why) -> Event:
    change = f"Version {number} is live"
    if live := model.live:
        ledger.set_state(model.name, live.number, "candidate")
        ledger.add_former(model.name, live.number)
        change += f", in place of {live.number}"
    if model.rollout and model.rollout.version != number:
        change += f"; version {_ended(model.rollout)}"
    ledger.set_state(model.name, number, "live")
    ledger.set_rollout(model.name, None)
    return ledger.record(model.name, why.event("promote", number, change))


def _set_share(ledger: Ledger, name: str, rollout: Rollout, why: Why) -> Event:
    verb = "answers" if rollout.mode == "canary" else "gets a copy of"
    change = f"Version {rollout.version} {verb} {format_share(rollout.share)} of the requests"
    event = ledger.record(name, why.event(rollout.mode, rollout.version, change))
    ledger.set_rollout(name, rollout)
    return event


def _end_rollout(ledger: Ledger, name: str, rollout: Rollout, why: Why) -> Event:
    ledger.set_rollout(name, None)
    return ledger.record(name, why.event("rollback", rollout.version, f"Version {_ended(rollout)}"))


def _ended(rollout: Rollout) -> str:
    return f"{rollout.version} is no {rollout.mode} any more"

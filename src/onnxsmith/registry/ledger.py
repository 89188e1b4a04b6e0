"""The registry's tables, read and changed inside one transaction. It knows no rules."""

import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from onnxsmith.errors import InputError
from onnxsmith.registry.records import Event, Model, Policy, Rollout, State, Version


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Ledger:
    database: sqlite3.Connection

    def names(self) -> list[str]:
        rows = self.database.execute("SELECT DISTINCT model FROM versions ORDER BY model")
        return [name for (name,) in rows]

    def model(self, name: str) -> Model:
        """With no versions, if there is none of that name."""

        def rows(query: str) -> sqlite3.Cursor:
            return self.database.execute(query, (name,))

        versions = rows(
            "SELECT number, state, digest, published, description, successor FROM versions"
            " WHERE model = ? ORDER BY number"
        )
        former = rows("SELECT version FROM former WHERE model = ? ORDER BY position DESC")
        rollouts = [
            Rollout(version, mode, share, msgspec.json.decode(policy, type=Policy), step)
            for version, mode, share, policy, step in rows(
                "SELECT version, mode, share, policy, step FROM rollouts WHERE model = ?"
            )
        ]
        return Model(
            name,
            {row[0]: Version(*row) for row in versions},
            tuple(number for (number,) in former),
            next(iter(rollouts), None),
        )

    def known_model(self, name: str) -> Model:
        if not (model := self.model(name)).versions:
            others = ", ".join(map(repr, self.names()))
            remedy = f"It has {others}." if others else "It is empty: `publish` a bundle."
            raise InputError(f"The registry has no model {name!r}. {remedy}")
        return model

    def history(self, name: str) -> list[Event]:
        rows = self.database.execute(
            "SELECT at, action, version, change, actor, reason FROM history"
            " WHERE model = ? ORDER BY id",
            (name,),
        )
        return [Event(*row) for row in rows]

    def wanted_digests(self) -> set[str]:
        rows = self.database.execute("SELECT digest FROM versions WHERE state != 'retired'")
        return {digest for (digest,) in rows}

    def add_version(self, name: str, version: Version) -> None:
        row = (name, *msgspec.structs.astuple(version))
        self.database.execute("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def set_state(self, name: str, number: int, state: State, successor: int | None = None) -> None:
        self.database.execute(
            "UPDATE versions SET state = ?, successor = ? WHERE model = ? AND number = ?",
            (state, successor, name, number),
        )
        self.database.execute("DELETE FROM former WHERE model = ? AND version = ?", (name, number))

    def add_former(self, name: str, number: int) -> None:
        self.database.execute("INSERT INTO former (model, version) VALUES (?, ?)", (name, number))

    def set_rollout(self, name: str, rollout: Rollout | None) -> None:
        """Its step is the history's newest entry."""
        self.database.execute("DELETE FROM rollouts WHERE model = ?", (name,))
        if rollout:
            policy = msgspec.json.encode(rollout.policy).decode()
            self.database.execute(
                "INSERT INTO rollouts VALUES (?, ?, ?, ?, ?, (SELECT max(id) FROM history))",
                (name, rollout.version, rollout.mode, rollout.share, policy),
            )

    def record(self, name: str, event: Event) -> Event:
        row = (name, *msgspec.structs.astuple(event))
        self.database.execute("INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
        return event

"""The registry's SQLite file: its schema, and transactions on it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.registry.ledger import Ledger

FILE_NAME = "registry.sqlite"
_APPLICATION_ID = int.from_bytes(b"oxsr")
_TIMEOUT = 30  # seconds, for another process's transaction

# Entry N takes a registry from schema N to N + 1. Add to this; never change what is released.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE versions (
            model TEXT NOT NULL,
            number INTEGER NOT NULL,
            state TEXT NOT NULL CHECK (state IN ('candidate', 'live', 'retired')),
            digest TEXT NOT NULL,
            published TEXT NOT NULL,
            description TEXT NOT NULL,
            successor INTEGER,
            PRIMARY KEY (model, number),
            FOREIGN KEY (model, successor) REFERENCES versions
        )""",
        "CREATE UNIQUE INDEX one_live ON versions (model) WHERE state = 'live'",
        """CREATE TRIGGER immutable BEFORE UPDATE OF model, number, digest, published ON versions
            BEGIN SELECT RAISE(ABORT, 'a version is immutable'); END""",
        """CREATE TABLE former (
            position INTEGER PRIMARY KEY,
            model TEXT NOT NULL,
            version INTEGER NOT NULL,
            FOREIGN KEY (model, version) REFERENCES versions
        )""",
        """CREATE TABLE history (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            model TEXT NOT NULL,
            at TEXT NOT NULL,
            action TEXT NOT NULL,
            version INTEGER NOT NULL,
            change TEXT NOT NULL,
            actor TEXT NOT NULL,
            reason TEXT NOT NULL
        )""",
        """CREATE TABLE rollouts (
            model TEXT PRIMARY KEY,
            version INTEGER NOT NULL,
            mode TEXT NOT NULL CHECK (mode IN ('canary', 'shadow')),
            share REAL NOT NULL,
            policy TEXT NOT NULL,
            step INTEGER NOT NULL REFERENCES history,
            FOREIGN KEY (model, version) REFERENCES versions
        )""",
    ),
)


@contextmanager
def transaction(folder: Path, *, writing: bool) -> Iterator[Ledger]:
    """All or nothing. Writers take turns, and a reader sees one moment."""
    path = folder / FILE_NAME
    try:
        # A registry that does not exist yet is an empty one, which only `create` puts on disk.
        where = path if path.exists() else ":memory:"
        with closing(sqlite3.connect(where, timeout=_TIMEOUT, isolation_level=None)) as database:
            # With the default rollback journal, since WAL does not work on network disks.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA foreign_keys = ON")
            _migrate(database, path)
            database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield Ledger(database)
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise OnnxsmithError(f"{path}: {error}. Nothing was changed.") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: is damaged ({error}). Restore it from a backup.") from error


def create(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / FILE_NAME).exists():
        (folder / FILE_NAME).touch()


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    if _schema(database, path) == len(MIGRATIONS):
        return
    database.execute("BEGIN IMMEDIATE")
    for statements in MIGRATIONS[_schema(database, path) :]:  # another may have been quicker
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    database.execute("COMMIT")


def _schema(database: sqlite3.Connection, path: Path) -> int:
    owner, schema, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != _APPLICATION_ID and (tables or schema):
        raise InputError(f"{path}: is another program's database. Choose another folder.")
    if schema > len(MIGRATIONS):
        raise InputError(
            f"{path}: has registry format {schema}, and this onnxsmith reads up to "
            f"{len(MIGRATIONS)}. Upgrade onnxsmith."
        )
    return int(schema)

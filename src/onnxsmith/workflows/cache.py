"""`cache`: list, verify and prune what is kept on this machine."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from onnxsmith.cache.content import ContentStore
from onnxsmith.cache.location import cache_root, compiled_folder, search_folder, size_limit
from onnxsmith.cache.locks import Lease, in_use
from onnxsmith.cache.records import DamagedError, record_names
from onnxsmith.cache.store import Store
from onnxsmith.files import folder_bytes
from onnxsmith.quantities import parse_size


def list_cache() -> dict[str, Any]:
    store = _store()
    busy = in_use(store.root)
    entries = [
        {
            "name": record.key.name,
            "model": record.model,
            "recipe": record.recipe,
            "size": record.size,
            "created": record.created,
            "last_used": datetime.fromtimestamp(int(store.last_used(record)), UTC).isoformat(),
            "in_use": record.folder in busy,
            "key": record.key.parts,
        }
        for record in store.records()
    ]
    return {
        "folder": str(cache_root()),
        "limit": store.limit,
        "entries": entries,
        "search_size": folder_bytes(search_folder()),
    }


def verify_cache() -> dict[str, Any]:
    """A damaged entry is taken out, so that the next `load` or `compile` makes it anew."""
    store, whole, damaged = _store(), 0, []
    for name in record_names(store.root):
        try:
            record = store.read(name)
            with Lease(store.root, record.folder):
                if store.read(name) != record:  # replaced before it was leased
                    continue
                record.verify(store.root / record.folder)
            whole += 1
        except FileNotFoundError:
            continue  # evicted since it was listed
        except DamagedError as error:
            removed = False
            with suppress(OSError):
                store.withdraw(name)
                removed = True
            damaged.append({"name": name, "problem": str(error), "removed": removed})
    with suppress(OSError):
        store.sweep()
    return {"whole": whole, "damaged": damaged}


def prune_cache(max_size: str | None) -> dict[str, Any]:
    store = _store()
    limit = store.limit if max_size is None else parse_size(max_size, "--max-size")
    before = _size()
    evicted = store.prune(limit)
    ContentStore(limit=limit).evict()
    return {
        "removed": [record.key.name for record in evicted],
        "freed": max(0, before - _size()),
        "kept": len(store.records()),
    }


def _store() -> Store:
    return Store(compiled_folder(), size_limit())


def _size() -> int:
    return folder_bytes(compiled_folder()) + folder_bytes(search_folder())

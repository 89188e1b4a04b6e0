"""List, verify or prune the cache."""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.terminal import plain, show, show_json, show_table
from onnxsmith.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "verify", "prune"))
    parser.add_argument(
        "--max-size", metavar="SIZE", help="prune to this, such as 2GB or 0 (default: the limit)"
    )


def execute(arguments: Namespace) -> int:
    from onnxsmith.workflows import cache

    if arguments.action == "prune":
        result, describe = cache.prune_cache(arguments.max_size), _show_pruned
    elif arguments.max_size is not None:
        raise InputError("--max-size is for `cache prune`.")
    elif arguments.action == "verify":
        result, describe = cache.verify_cache(), _show_verified
    else:
        result, describe = cache.list_cache(), _show_list
    (show_json if arguments.json else describe)(result)
    return 1 if result.get("damaged") else 0


def _show_list(result: dict[str, Any]) -> None:
    entries = result["entries"]
    rows = (
        (
            entry["name"][:12],
            entry["model"],
            entry["recipe"],
            decimal(entry["size"]),
            "in use" if entry["in_use"] else entry["last_used"][:16].replace("T", " "),
        )
        for entry in entries
    )
    if entries:
        header = ("Name", "Model", "Recipe", "Size", "Last used (UTC)")
        show_table(header, ([plain(cell) for cell in row] for row in rows), right=[3])
        show()
    total = decimal(sum(entry["size"] for entry in entries))
    show(
        f"{result['folder']}: {len(entries)} compiled, {total}; searches' measurements, "
        f"{decimal(result['search_size'])}. The limit of each is {decimal(result['limit'])}."
    )


def _show_verified(result: dict[str, Any]) -> None:
    for entry in result["damaged"]:
        fate = "removed" if entry["removed"] else "it cannot be removed, and will not be loaded"
        show(f"{entry['name'][:12]}: {entry['problem']}; {fate}")
    show(f"{result['whole']} whole, {len(result['damaged'])} damaged.")


def _show_pruned(result: dict[str, Any]) -> None:
    removed, freed = len(result["removed"]), decimal(result["freed"])
    show(f"Freed {freed}. Compiled artifacts: {removed} removed, {result['kept']} kept.")
